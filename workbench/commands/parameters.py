"""The arguments and options that several subcommands share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from workbench.options import FLAGS

Store = Annotated[Path | None, typer.Option(help=FLAGS["store"].help)]
Html = Annotated[Path | None, typer.Option(help="Also write a report here.")]
Rank = Annotated[int | None, typer.Option(help="Only this rank of a run with several.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, name or folder.")]


def with_profiling_options(command: Callable[..., None]) -> Callable[..., None]:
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
