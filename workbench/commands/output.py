"""How the subcommands print a run."""

from __future__ import annotations

from pathlib import Path

from workbench.api.run import Run
from workbench.views.console import console, plain


def present_once(run: Run, html: Path | None) -> None:
    """Under torchrun, the lowest rank speaks for all."""
    if run.rank().meta.get("rank_id", 0) == min(run.meta.get("ranks", [0])):
        present(run, html)


def present(run: Run, html: Path | None) -> None:
    from workbench.views import terminal

    terminal.print_run(console(), run)
    terminal.print_how_to_show_a_rank(console(), run)
    if html is not None:
        say(f"Report: {run.to_html(html)}")


def say(text: str, *, stderr: bool = False) -> None:
    console(stderr=stderr).print(plain(text), soft_wrap=True)
