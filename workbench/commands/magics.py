"""The IPython magics ``%workbench [options] EXPR`` and ``%%workbench [options]``."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from workbench.api import profiling
from workbench.api.run import Run
from workbench.backends import registry
from workbench.commands.run_magics import RunMagics, note_run, require_variable_name
from workbench.commands.tracebacks import as_usage_error, is_raised_under, show_as_users
from workbench.commands.typed_code import CellBody, Expression
from workbench.dynamo.step import Step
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
                call = Expression(self.shell, expression, namespace)
                run, callables = _profile(call, options), call.callables(namespace)
            elif expression:
                raise OptionError(f"%%workbench takes only options on its first line, not {expression!r}.")
            else:
                body = CellBody(self.shell, cell)
                with profiling.capture(**options) as recording:
                    value = body.run()
                run, callables = recording.run, body.callables(self.shell.user_ns)
                if value is not None:
                    display(value)
        note_run(self.shell, callables, run)
        if variable is not None:
            self.shell.user_ns[variable] = run
        display(run)


def _profile(expression: Expression, options: dict[str, Any]) -> Run:
    try:
        return expression.on_its_line(functools.partial(profiling.profile, *expression.call(), **options))  # type: ignore[no-any-return]
    except Exception as error:
        # The dry run is the user's own call. A later error may be ours, so it keeps all its frames.
        if is_raised_under(error, Step.dry_run):
            show_as_users(error)
        raise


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
