"""`workbench check` fails a build if a run is worse than an earlier one."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from workbench.api.store import load
from workbench.commands.output import say
from workbench.commands.parameters import RunName, Store
from workbench.errors import WorkbenchError


class Format(enum.Enum):
    text = "text"
    markdown = "markdown"
    json = "json"


def check(
    baseline: Annotated[
        str, typer.Argument(metavar="BASELINE", help="The id, name or folder of a good run.")
    ],
    run: RunName,
    time_tolerance: Annotated[float, typer.Option(help="Percent more time that passes.")] = 10,
    memory_tolerance: Annotated[float, typer.Option(help="Percent more peak memory that passes.")] = 2,
    absolute_time: Annotated[
        bool,
        typer.Option("--absolute-time", help="Compare times, not ratios to each run's baseline backend."),
    ] = False,
    output_format: Annotated[Format, typer.Option("--format")] = Format.text,
    store: Store = None,
) -> None:
    """Exit with 1 if RUN has new breaks, recompiles or mismatches, or takes more memory or time."""
    from workbench.analysis import gate
    from workbench.analysis.gate.check import Limits
    from workbench.views import gate_text

    limits = Limits(time_tolerance / 100, memory_tolerance / 100, absolute_time)
    runs = load(baseline, store), load(run, store)
    if runs[0].path == runs[1].path:
        raise WorkbenchError(f"Both are the run {runs[0].id}. A name means the newest run that has it.")
    checks = gate.checks(*runs, limits)
    write = {"text": gate_text.as_text, "markdown": gate_text.as_markdown, "json": gate_text.as_json}
    say(write[output_format.value](*runs, checks))
    raise typer.Exit(0 if gate_text.has_passed(checks) else 1)
