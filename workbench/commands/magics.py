"""The IPython magics ``%workbench [options] EXPR``, ``%%workbench [options]`` and ``%workbench_tune``."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import (
    Magics,
    line_cell_magic,
    line_magic,
    magics_class,
    needs_local_scope,
    no_var_expand,
)
from IPython.display import display

from workbench.api import profiling, tuning
from workbench.api.run import Run
from workbench.backends import registry
from workbench.commands.run_magics import RunMagics, note_run, require_variable_name
from workbench.commands.tracebacks import as_usage_error, is_raised_under, show_as_users
from workbench.commands.typed_code import CellBody, Expression
from workbench.dynamo.step import Step
from workbench.errors import OptionError, unknown_name
from workbench.options import FLAGS, SPLITS, Flag, Options

_OUT = Flag("out", str, "Variable to bind the run to.")
_FLAGS = {flag.spelling: flag for flag in (*FLAGS.values(), _OUT)}
_TUNE_FLAGS = {
    flag.spelling: flag
    for flag in (
        Flag("goal", str, "time (the default) or memory."),
        Flag("memory_limit", str, "The most that the step's peak may be, such as 6GiB."),
        Flag("max_error", float, "The largest relative error, which allows autocast and TF32."),
        Flag("budget_s", float, "How many seconds the search may take. Default: 300."),
        *(FLAGS[name] for name in tuning.OPTIONS),
        _OUT,
    )
}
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
            options, expression = _parse(line, namespace, _FLAGS)
            variable = options.pop("out", None)
            if cell is None:
                registry.resolve(Options.from_keywords(options).backends)  # Fail before EXPR runs.
                call = Expression(self.shell, expression, namespace)
                run, callables = _measure(profiling.profile, call, options), call.callables(namespace)
            elif expression:
                raise OptionError(f"%%workbench takes only options on its first line, not {expression!r}.")
            else:
                body = CellBody(self.shell, cell)
                with profiling.capture(**options) as recording:
                    value = body.run()
                run, callables = recording.run, body.callables(self.shell.user_ns)
                if value is not None:
                    display(value)
        self._show(run, callables, variable)

    @no_var_expand
    @needs_local_scope
    @line_magic
    def workbench_tune(self, line: str, local_ns: dict[str, Any] | None = None) -> None:
        """Search for the settings under which a call is fastest, and show them as a recipe to copy.

            %workbench_tune --memory-limit 6GiB --budget-s 600 --out run model(tokens, labels=tokens)

        The options are those of wb.tune, spelled as flags. --out NAME binds the run.
        """
        namespace = {**self.shell.user_ns, **(local_ns or {})}
        with as_usage_error():
            options, expression = _parse(line, namespace, _TUNE_FLAGS)
            variable = options.pop("out", None)
            call = Expression(self.shell, expression, namespace)
            run = _measure(tuning.tune, call, options)
        self._show(run, call.callables(namespace), variable)

    def _show(self, run: Run, callables: list[str], variable: str | None) -> None:
        note_run(self.shell, callables, run)
        if variable is not None:
            self.shell.user_ns[variable] = run
        display(run)


def _measure(function: Callable[..., Run], expression: Expression, options: dict[str, Any]) -> Run:
    try:
        return expression.on_its_line(functools.partial(function, *expression.call(), **options))  # type: ignore[no-any-return]
    except Exception as error:
        # The dry run is the user's own call. A later error may be ours, so it keeps all its frames.
        if is_raised_under(error, Step.dry_run):
            show_as_users(error)
        raise


def _parse(line: str, namespace: Mapping[str, Any], flags: Mapping[str, Flag]) -> tuple[dict[str, Any], str]:
    """Returns the leading options, and the rest of the line exactly as it was typed."""
    options: dict[str, Any] = {}
    negations = {flag.negation: flag for flag in flags.values() if flag.type is bool}
    while spelled := _SPELLING.match(line):
        spelling, line = spelled[1].replace("_", "-"), line[spelled.end() :]
        flag = flags.get(spelling) or negations.get(spelling)
        if flag is None:
            raise unknown_name("option", spelled[1], [*flags, *negations])
        if flag.type is bool:
            options[flag.name] = spelling in flags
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
