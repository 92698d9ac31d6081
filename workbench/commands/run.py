"""`workbench run` profiles a script or a module."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any

import typer

from workbench.commands import program
from workbench.commands.output import present_once
from workbench.commands.parameters import Html, with_profiling_options
from workbench.errors import WorkbenchError
from workbench.options import Options


@with_profiling_options
def run_script(
    options: dict[str, Any],
    script: Annotated[str, typer.Argument(help="A Python script, or with -m the name of a module.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own arguments, after --.")
    ] = None,
    is_module: Annotated[
        bool, typer.Option("-m", "--module", help="Run a module, as python -m does.")
    ] = False,
    html: Html = None,
) -> None:
    """Watch a script's real steps, and then replay its graphs under each backend.

    With --steps, the script is stopped after the last of those steps.
    """
    job = program.Program(script, arguments or [], is_module=is_module)
    chosen = Options.from_keywords({"name": job.name, **options})
    from workbench.api.profiling import Recording

    recording = Recording(chosen, on_window_end=job.stop)
    html = html and html.absolute()  # the script may change directory
    with job.ending_as_under_python():
        try:
            with recording:
                job.run()
        except BaseException as error:
            if job.has_raised(error):
                # There is no run if it failed before its first step.
                with contextlib.suppress(WorkbenchError):
                    present_once(recording.run, html)
            raise
        present_once(recording.run, html)
