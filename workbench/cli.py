"""The `workbench` command. Torch is imported only by the commands that profile."""

from __future__ import annotations

import enum
import functools
import inspect
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Optional

import typer

from workbench.errors import WorkbenchError
from workbench.options import FLAGS
from workbench.record import store as run_store
from workbench.views.console import console, plain, print_listing

if TYPE_CHECKING:
    from workbench.record.run import Run

app = typer.Typer(
    help="What did torch.compile do to my model, and what does each piece cost under each backend?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Store = Annotated[Path | None, typer.Option(help=FLAGS["store"].help)]
Html = Annotated[Path | None, typer.Option(help="Also write a report here.")]
Rank = Annotated[int | None, typer.Option(help="Only this rank of a distributed run.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, name or folder.")]


def _with_profiling_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options of `profile` to a command, which gets those that were given as `options`."""
    flags = [flag for flag in FLAGS.values() if flag.name != "loss"]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {flag.name: value for flag in flags if (value := arguments.pop(flag.name)) is not None}
        command(options=given, **arguments)

    own = [p for p in inspect.signature(command, eval_str=True).parameters.values() if p.name != "options"]
    added = [
        inspect.Parameter(
            flag.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[Optional[flag.type], typer.Option(help=flag.help)],  # noqa: UP045
        )
        for flag in flags
    ]
    run.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *added]}
    return run


@app.command()
@_with_profiling_options
def demo(
    options: dict[str, Any],
    html: Annotated[Path, typer.Option(help="Where to write the report.")] = Path("workbench-demo.html"),
) -> None:
    """Profile a training step of a small GPT, print the comparison and write a report."""
    from workbench.demo import profile_demo

    _present_once(profile_demo(**options), html)


@app.command("run")
@_with_profiling_options
def run_script(
    options: dict[str, Any],
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own arguments, after --.")
    ] = None,
    html: Html = None,
) -> None:
    """Run a script once, and profile the compiled callables and outermost modules that it calls."""
    from workbench.api import capture

    recording = capture(**{"name": script.stem, **options})
    html = html and html.absolute()  # the script may change directory
    sys.argv = [str(script), *(arguments or ())]
    sys.path.insert(0, str(script.resolve().parent))
    with recording:
        try:
            runpy.run_path(str(script.absolute()), run_name="__main__")
        except SystemExit as exit:
            if exit.code not in (None, 0):
                raise
    _present_once(recording.run, html)


@app.command("import")
def import_path(
    path: Annotated[Path, typer.Argument(help="A trace, a folder with one for each rank, or a snapshot.")],
    name: Annotated[str | None, typer.Option(help=FLAGS["name"].help)] = None,
    html: Html = None,
    store: Store = None,
) -> None:
    """Store a PyTorch profiler trace, or a CUDA memory snapshot, as a run."""
    from workbench.diffing import import_file

    _present(import_file(path, name=name, store=store), html)


@app.command("diff")
def diff_runs(
    a: Annotated[str, typer.Argument(help="A run, or a trace to import.")],
    b: Annotated[str | None, typer.Argument(help="Another. Without it, two backends of the first.")] = None,
    backends: Annotated[str | None, typer.Option(help="One for both sides, or two with a comma.")] = None,
    html: Html = None,
    source: Annotated[bool, typer.Option(help="Include code and paths in the report.")] = True,
    store: Store = None,
) -> None:
    """Print what changed from A to B."""
    from workbench.diffing import diff
    from workbench.views import terminal

    found = diff(a, b, backends=backends or (), store=store)
    terminal.print_diff(console(), found)
    if html is not None:
        _say(f"Report: {found.to_html(html, source=source)}")


@app.command("list")
def list_runs(store: Store = None) -> None:
    """List the stored runs, newest first."""
    runs, errors = run_store.scan(store)
    if runs:
        print_listing(console(), runs)
    else:
        _say(f"No runs in {run_store.locate(store)}.")
    for error in errors:
        _say(str(error), stderr=True)


@app.command()
def show(run: RunName, store: Store = None, rank: Rank = None) -> None:
    """Print a run's summary, comparison and findings."""
    _present(_load(run, store, rank), None)


@app.command()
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
    from workbench.diffing import compare
    from workbench.views.report import default_file_name

    loaded = [_load(run, store, rank) for run in runs]
    subject = compare(loaded) if len(loaded) > 1 else loaded[0]
    _say(f"Report: {subject.to_html(output or default_file_name(subject), source=source)}")


class Format(enum.Enum):
    text = "text"
    markdown = "markdown"
    json = "json"


@app.command()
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
    runs = run_store.load(baseline, store), run_store.load(run, store)
    if runs[0].path == runs[1].path:
        raise WorkbenchError(f"Both are the run {runs[0].id}. A name means the newest run that has it.")
    checks = gate.checks(*runs, limits)
    write = {"text": gate_text.as_text, "markdown": gate_text.as_markdown, "json": gate_text.as_json}
    _say(write[output_format.value](*runs, checks))
    raise typer.Exit(0 if gate_text.has_passed(checks) else 1)


@app.command()
def doctor(
    backends: Annotated[str | None, typer.Option(help="Only these, and exit with 1 unless all work.")] = None,
) -> None:
    """Try each backend, and say what those that don't work here lack."""
    from workbench.doctor import examine
    from workbench.views import terminal

    meta, rows = examine(backends)
    terminal.print_examination(console(), meta, rows)
    raise typer.Exit(int(bool(backends) and any(row["status"] != "ok" for row in rows)))


def _load(name: str, store: Path | None, rank_id: int | None) -> Run:
    run = run_store.load(name, store)
    return run if rank_id is None else run.rank(rank_id)


def _present_once(run: Run, html: Path | None) -> None:
    """Under torchrun, the lowest rank speaks for all."""
    if run.rank().meta.get("rank_id", 0) == min(run.meta.get("ranks", [0])):
        _present(run, html)


def _present(run: Run, html: Path | None) -> None:
    from workbench.views import terminal

    terminal.print_run(console(), run)
    if html is not None:
        _say(f"Report: {run.to_html(html)}")


def _say(text: str, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(plain(text), soft_wrap=True)


def main() -> None:
    try:
        app(prog_name="workbench")
    except WorkbenchError as error:
        _say(f"Error: {error}", stderr=True)
        sys.exit(2)
