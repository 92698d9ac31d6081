"""`workbench doctor` says what works on this machine."""

from __future__ import annotations

from collections import defaultdict
from typing import Annotated

import typer

from workbench.commands.output import say
from workbench.compat import assumptions
from workbench.errors import WorkbenchError, describe
from workbench.views.console import console


def doctor(
    backends: Annotated[str | None, typer.Option(help="Only these, and exit with 1 unless all work.")] = None,
) -> None:
    """Check the private torch API that the workbench uses, try each backend, and say what doesn't work."""
    # The assumptions come first: if one is false, the backend trials may not get as far as printing.
    _report_assumptions()
    all_work = _report_backends(backends)
    raise typer.Exit(1 if backends and not all_work else 0)


def _report_assumptions() -> None:
    try:
        outcomes = [assumption.run() for assumption in assumptions.load()]
    except Exception as error:
        say(f"The assumptions about private API couldn't be checked: {describe(error)}")
        return
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    skipped = [outcome for outcome in outcomes if outcome.status == "skipped"]
    counts = [f"{len(outcomes) - len(failed) - len(skipped)} passed"]
    if failed:
        counts.append(f"{len(failed)} failed")
    if skipped:
        counts.append(f"{len(skipped)} skipped")
    say(f"Assumptions about private API: {', '.join(counts)}.")
    for outcome in failed:
        say(f"  Failed: {outcome.assumption.name}")
        say(f"    Feature lost: {outcome.assumption.feature}")
        say(f"    Reason: {outcome.reason}")
    names_by_reason = defaultdict(list)
    for outcome in skipped:
        names_by_reason[outcome.reason].append(outcome.assumption.name)
    for reason, names in names_by_reason.items():
        say(f"  Skipped, because {reason}: {', '.join(names)}")
    say("")


def _report_backends(backends: str | None) -> bool:
    """Prints the status of each backend, and returns whether all of them work."""
    try:
        from workbench.commands.backend_trials import try_backends
        from workbench.views import terminal

        meta, rows = try_backends(backends)
    except WorkbenchError:
        raise  # Bad input, such as an unknown backend, exits with 2 as in every command.
    except Exception as error:
        say(f"The backends couldn't be tried: {describe(error)}")
        return False
    terminal.print_doctor_report(console(), meta, rows)
    return all(row["status"] == "ok" for row in rows)
