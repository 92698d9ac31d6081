"""`workbench check` fails a build if a run is worse than an earlier one."""

from __future__ import annotations

import enum
from typing import Annotated

import typer

from workbench.commands.output import say
from workbench.commands.parameters import Store
from workbench.errors import WorkbenchError
from workbench.options import bytes_in


class Format(enum.Enum):
    text = "text"
    markdown = "markdown"
    json = "json"


def check(
    baseline: Annotated[
        str,
        typer.Argument(metavar="BASELINE", help="The id, name or folder of a good run, or a compile log."),
    ],
    run: Annotated[
        str | None,
        typer.Argument(metavar="RUN", help="The run to check. With --max-peak, one run is enough."),
    ] = None,
    time_tolerance: Annotated[float, typer.Option(help="Percent more time that passes.")] = 10,
    memory_tolerance: Annotated[float, typer.Option(help="Percent more peak memory that passes.")] = 2,
    absolute_time: Annotated[
        bool,
        typer.Option("--absolute-time", help="Compare times, not ratios to each run's baseline backend."),
    ] = False,
    require: Annotated[str, typer.Option(help="memory, time or both: fail if that can't be checked.")] = "",
    max_peak: Annotated[str | None, typer.Option(help="Fail above this peak memory, as in 8GiB.")] = None,
    output_format: Annotated[Format, typer.Option("--format")] = Format.text,
    store: Store = None,
) -> None:
    """Exit with 1 if RUN has new breaks, recompiles or mismatches, or takes more memory or time."""
    from workbench.analysis import gate
    from workbench.analysis.gate.check import Limits
    from workbench.api.diffs import find
    from workbench.views import gate_text

    required = require.replace(",", " ").split()
    most_peak_bytes = None if max_peak is None else bytes_in("--max-peak", max_peak)
    limits = Limits(time_tolerance / 100, memory_tolerance / 100, absolute_time, required, most_peak_bytes)
    if run is None and max_peak is None:
        raise WorkbenchError(
            "Name two runs, a baseline and the one to check. With --max-peak, one is enough."
        )
    before = None if run is None else find(baseline, store)
    after = find(baseline if run is None else run, store)
    if before is not None and before.path == after.path:
        raise WorkbenchError(f"Both are the run {before.id}. A name means the newest run that has it.")
    checks = gate.checks(before, after, limits)
    write = {"text": gate_text.as_text, "markdown": gate_text.as_markdown, "json": gate_text.as_json}
    say(write[output_format.value](before, after, checks))
    raise typer.Exit(0 if gate_text.has_passed(checks) else 1)
