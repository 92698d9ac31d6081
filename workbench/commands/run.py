"""`workbench run` profiles a script."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.commands.output import present_once
from workbench.commands.parameters import Html, with_profiling_options


@with_profiling_options
def run_script(
    options: dict[str, Any],
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(help="The script's own arguments, after --.")
    ] = None,
    html: Html = None,
) -> None:
    """Run a script once, and profile the compiled callables and outermost modules that it calls."""
    from workbench.api.profiling import capture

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
    present_once(recording.run, html)
