"""The IPython magics ``%workbench [options] EXPR`` and ``%%workbench [options]``."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from workbench.api import profiling
from workbench.backends import registry
from workbench.commands.run_magics import RunMagics, as_usage_error, require_variable_name
from workbench.compat.dynamo.tracing import is_compiled
from workbench.errors import OptionError, unknown_name
from workbench.options import FLAGS, SPLITS, Flag, Options

_FLAGS = {flag.spelling: flag for flag in (*FLAGS.values(), Flag("out", str, "Variable to bind the run to."))}
_NEGATIONS = {flag.negation: flag for flag in _FLAGS.values() if flag.type is bool}
_SPELLING = re.compile(r"\s*(--[\w-]+)")
_VALUE = re.compile(r"""(?:=|\s+)(?:"([^"]*)"|'([^']*)'|(?!--)(\S+))""")


def register(shell: InteractiveShell) -> None:
    shell.register_magics(WorkbenchMagics, RunMagics)


@magics_class
class WorkbenchMagics(Magics):
    shell: InteractiveShell

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def workbench(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> None:
        """Profile an expression, which is called many times, or a cell, which runs once.

            %workbench --backends eager,inductor --out run model(x)

            %%workbench --split module --name base
            model(x).sum().backward()

        The options are those of wb.profile, spelled as on the command line. --out NAME binds the run.
        --backends, --split and --loss also take the name of a variable.
        """
        namespace = {**self.shell.user_ns, **(local_ns or {})}
        with as_usage_error():
            options, expression = _parse(line, namespace)
            variable = options.pop("out", None)
            if cell is None:
                registry.resolve(Options.from_keywords(options).backends)  # Fail before EXPR runs.
                run = profiling.profile(*self._call_in(expression, namespace), **options)
            elif expression:
                raise OptionError(f"%%workbench takes only options on its first line, not {expression!r}.")
            else:
                with profiling.capture(**options) as recording:
                    value = self._run_cell(cell)
                run = recording.run
                if value is not None:
                    display(value)
        if variable is not None:
            self.shell.user_ns[variable] = run
        display(run)

    def _run_cell(self, cell: str) -> object:
        """Runs the cell in the user's namespace, and gives the value that it would have shown."""
        source = self.shell.transform_cell(cell)
        # The blank line replaces the magic's own line, so that line numbers match the notebook.
        file, tree = self._parse_code("\n" + source, "exec")
        shows_value = tree.body and isinstance(tree.body[-1], ast.Expr) and not source.rstrip().endswith(";")
        last = ast.Expression(tree.body.pop().value) if shows_value else None
        namespaces = self.shell.user_global_ns, self.shell.user_ns
        exec(compile(tree, file, "exec", dont_inherit=True), *namespaces)
        return None if last is None else eval(compile(last, file, "eval"), *namespaces)

    def _call_in(
        self, expression: str, namespace: dict[str, Any]
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """Returns the function to profile and its arguments.

        ``model(x)`` profiles `model` on arguments that are evaluated once. An expression that does more, such
        as ``loss_fn(model(x), y)``, is profiled as a whole, as a function of the variables in it.
        """
        if not expression:
            raise OptionError("%workbench needs an expression, such as model(x).")
        file, tree = self._parse_code(expression, "eval")

        def evaluate(node: ast.expr) -> Any:
            return eval(compile(ast.fix_missing_locations(ast.Expression(node)), file, "eval"), namespace)

        call = tree.body
        if isinstance(call, ast.Call) and _is_plain_call(call, evaluate):
            collect = ast.parse("lambda *args, **kwargs: (args, kwargs)", mode="eval").body
            return evaluate(call.func), *evaluate(ast.Call(collect, call.args, call.keywords))
        names = dict.fromkeys(node.id for node in ast.walk(call) if isinstance(node, ast.Name))
        data = {name: namespace[name] for name in names if name in namespace and _is_data(namespace[name])}
        function = ast.parse(f"lambda {', '.join(data)}: None", mode="eval").body
        function.body = call  # type: ignore[attr-defined]
        fn = evaluate(function)
        fn.__name__ = expression
        return fn, (), data

    def _parse_code(self, source: str, mode: str) -> tuple[str, Any]:
        """Parses the source and registers it with IPython, so that tracebacks and graphs can show it."""
        file = self.shell.compile.cache(source, self.shell.execution_count)
        return file, ast.parse(source, file, mode)


def _is_plain_call(call: ast.Call, evaluate: Callable[[ast.expr], Any]) -> bool:
    """Whether the work to profile is all in the outermost call, and none in its callee or arguments."""

    def calls_in(node: ast.AST) -> list[ast.Call]:
        return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)]

    def names_a_model(callee: ast.expr) -> bool:
        try:
            return not calls_in(callee) and _is_model(evaluate(callee))
        except NameError:  # a comprehension's variable
            return False

    if calls_in(call.func):
        return False
    inner = calls_in(call)[1:]
    return not inner or (names_a_model(call.func) and not any(names_a_model(other.func) for other in inner))


def _is_model(value: object) -> bool:
    return isinstance(getattr(value, "__self__", value), torch.nn.Module) or is_compiled(value)


def _is_data(value: object) -> bool:
    return not callable(value) and not inspect.ismodule(value)


def _parse(line: str, namespace: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """Returns the leading options, and the rest of the line exactly as it was typed."""
    options: dict[str, Any] = {}
    while spelled := _SPELLING.match(line):
        spelling, line = spelled[1].replace("_", "-"), line[spelled.end() :]
        flag = _FLAGS.get(spelling) or _NEGATIONS.get(spelling)
        if flag is None:
            raise unknown_name("option", spelled[1], [*_FLAGS, *_NEGATIONS])
        if flag.type is bool:
            options[flag.name] = spelling in _FLAGS
            continue
        value = _VALUE.match(line)
        if value is None:
            raise OptionError(f"{spelling} needs a value. {flag.help}")
        text, line = next(group for group in value.groups() if group is not None), line[value.end() :]
        options[flag.name] = _convert(flag, text, namespace)
    rest = line.strip()
    return options, "" if rest.startswith("#") else rest


def _convert(flag: Flag, text: str, namespace: Mapping[str, Any]) -> Any:
    variable = namespace.get(text)
    if flag.name == "out":
        require_variable_name(text)
    if flag.name == "backends" and isinstance(variable, dict | list | tuple):
        return variable
    if flag.name in ("loss", "split") and callable(variable) and text not in SPLITS:
        return variable
    try:
        return flag.type(text)
    except ValueError:
        raise OptionError(f"{flag.spelling} needs a number, not {text!r}.") from None
