"""Makes an error inside a magic look as it would without the magic."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from IPython.core.error import UsageError
from IPython.core.getipython import get_ipython

from workbench.errors import OptionError, WorkbenchError

STAND_IN = "__workbench_stand_in__"
"""A global of the frame that stands for the magic's line, when the expression has no frame of its own."""
_SHELL = ("IPython", "ipykernel", "decorator")
_ENTRY_POINTS = ("run_line_magic", "run_cell_magic")
# Watching a call puts frames of these modules next to the workbench's own.
_INTERCEPTING = ("contextlib", "torch._ops", "torch._compile", "torch._dynamo.eval_frame", "torch.overrides")


class OptionUsageError(UsageError, OptionError):
    """A mistake in a magic's line, which is shown as one line."""

    def _render_traceback_(self) -> list[str]:
        return [f"UsageError: {self}"]


class MagicSyntaxError(UsageError):
    """Stands for a SyntaxError, above which IPython would list every frame of the magic."""

    def __init__(self, error: SyntaxError) -> None:
        super().__init__(error)

    def _render_traceback_(self) -> list[str]:
        error = self.args[0]
        return list(_shell().SyntaxTB.structured_traceback(type(error), error, []))


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    """Shows the workbench's own errors, and an interrupt, without its frames."""
    try:
        yield
    except OptionError as error:
        raise OptionUsageError(str(error)) from None
    except (WorkbenchError, KeyboardInterrupt) as error:
        show_as_users(error)
        raise


def show_as_users(error: BaseException) -> None:
    """Has IPython leave its own frames and the workbench's out when it shows `error`.

    The error keeps its type and its whole traceback, so ``except`` and ``%debug`` work as before.
    """
    vars(error).setdefault("_render_traceback_", functools.partial(_render, error))


def is_raised_under(error: BaseException, function: object) -> bool:
    code = getattr(function, "__code__", None)
    return any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__))


def _shell() -> Any:
    return get_ipython()


def _render(error: BaseException) -> list[str]:
    whole: dict[BaseException, TracebackType | None] = {}
    link: BaseException | None = error
    while link is not None and link not in whole:
        whole[link] = link.__traceback__
        link = link.__cause__ or link.__context__
    formatter = _shell().InteractiveTB
    try:
        for link, entries in whole.items():
            link.__traceback__ = _users_part(entries)
        if error.__traceback__ is None:
            return list(formatter.get_exception_only(type(error), error))
        return list(formatter.structured_traceback(type(error), error, error.__traceback__, tb_offset=0))
    finally:
        for link, entries in whole.items():
            link.__traceback__ = entries


def _users_part(entry: TracebackType | None) -> TracebackType | None:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    frames = [entry.tb_frame for entry in entries]
    hidden = {n for n, frame in enumerate(frames) if _is_ours(frame)}
    for step, order in ((-1, range(len(frames))), (1, reversed(range(len(frames))))):
        for n in order:
            if n + step in hidden and _module_of(frames[n]).startswith(_INTERCEPTING):
                hidden.add(n)
    for n, frame in enumerate(frames):
        if _module_of(frame).partition(".")[0] in _SHELL:
            # The line that IPython made of the magic is left out too, as the next frame shows what was typed.
            hidden.update((n - 1, n) if frame.f_code.co_name in _ENTRY_POINTS else (n,))
    kept = None
    for n, entry in reversed(list(enumerate(entries))):
        is_repeated = kept is not None and kept.tb_frame.f_code.co_filename == frames[n].f_code.co_filename
        if n not in hidden and not (is_repeated and STAND_IN in frames[n].f_globals):
            kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    return _module_of(frame).startswith("workbench.") and _module_of(frame) != "workbench.demo"
