"""The subcommands that import, list, show, diff and report stored runs. They need no torch."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from workbench.api.run import Run
from workbench.api.store import load
from workbench.commands.output import present, say
from workbench.commands.parameters import Html, Rank, RunName, Store
from workbench.errors import WorkbenchError
from workbench.options import FLAGS
from workbench.record import store as run_store
from workbench.record.run import StoredRun
from workbench.views.console import console, print_listing


def import_path(
    path: Annotated[Path, typer.Argument(help="A file, a folder or an archive.")],
    name: Annotated[str | None, typer.Option(help=FLAGS["name"].help)] = None,
    html: Html = None,
    store: Store = None,
) -> None:
    """Store profiler traces, compile logs, Nsight exports and memory snapshots as runs."""
    from workbench.api.importing import import_all
    from workbench.views.report import default_file_name

    results = list(import_all(path, name, store))
    runs = [result for result in results if isinstance(result, Run)]
    for run in runs:
        suffix = f"-{Path(default_file_name(run, source=True)).stem}" if len(runs) > 1 else ""
        present(run, html and html.with_stem(html.stem + suffix))
    for result in results:
        if not isinstance(result, Run):
            say(str(result), stderr=True)
    if any(isinstance(result, WorkbenchError) for result in results):
        raise typer.Exit(1)


def diff_runs(
    a: Annotated[str, typer.Argument(help="A run, or a trace to import.")],
    b: Annotated[str | None, typer.Argument(help="Another. Without it, two backends of the first.")] = None,
    backends: Annotated[str | None, typer.Option(help="One for both sides, or two with a comma.")] = None,
    html: Html = None,
    source: Annotated[bool, typer.Option(help="Include code and paths in the report.")] = True,
    store: Store = None,
) -> None:
    """Print what changed from A to B."""
    from workbench.api.diffs import diff
    from workbench.views import terminal

    found = diff(a, b, backends=backends or (), store=store)
    terminal.print_diff(console(), found)
    if html is not None:
        say(f"Report: {found.to_html(html, source=source)}")


def list_runs(store: Store = None) -> None:
    """List the stored runs, newest first."""
    runs, errors = run_store.scan(store, StoredRun)
    if runs:
        print_listing(console(), runs)
    else:
        say(f"No runs in {run_store.locate(store)}.")
    for error in errors:
        say(str(error), stderr=True)


def show(run: RunName, store: Store = None, rank: Rank = None) -> None:
    """Print a run's summary, comparison and findings."""
    present(_load(run, store, rank), None)


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="A run's id, name or folder.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Default: the run's name, as .html.")
    ] = None,
    source: Annotated[bool, typer.Option(help="Include code and paths.")] = True,
    store: Store = None,
    rank: Rank = None,
) -> None:
    """Write a run, or a comparison of several, as one HTML file that works offline."""
    from workbench.api.diffs import compare
    from workbench.views.report import default_file_name

    loaded = [_load(run, store, rank) for run in runs]
    subject = compare(loaded) if len(loaded) > 1 else loaded[0]
    say(f"Report: {subject.to_html(output or default_file_name(subject, source=source), source=source)}")


def _load(name: str, store: Path | None, rank_id: int | None) -> Run:
    run = load(name, store)
    return run if rank_id is None else run.rank(rank_id)
