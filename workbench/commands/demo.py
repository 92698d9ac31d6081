"""`workbench demo` profiles a small GPT."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from workbench.commands.output import present_once
from workbench.commands.parameters import with_profiling_options


@with_profiling_options
def demo(
    options: dict[str, Any],
    html: Annotated[Path, typer.Option(help="Where to write the report.")] = Path("workbench-demo.html"),
) -> None:
    """Profile a training step of a small GPT, print the comparison and write a report."""
    from workbench.demo import profile_demo

    present_once(profile_demo(**options), html)
