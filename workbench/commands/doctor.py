"""`workbench doctor` says what works on this machine."""

from __future__ import annotations

from typing import Annotated

import typer

from workbench.views.console import console


def doctor(
    backends: Annotated[str | None, typer.Option(help="Only these, and exit with 1 unless all work.")] = None,
) -> None:
    """Try each backend, and say what those that don't work here lack."""
    from workbench.commands.backend_trials import try_backends
    from workbench.views import terminal

    meta, rows = try_backends(backends)
    terminal.print_examination(console(), meta, rows)
    raise typer.Exit(int(bool(backends) and any(row["status"] != "ok" for row in rows)))
