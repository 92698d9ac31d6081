"""Makes Ctrl-C end a run with `KeyboardInterrupt`, but never in the middle of putting things back.

Python raises the interrupt wherever the main thread happens to be. Torch and the backends may swallow it
there, or turn it into an error of their own. So each interrupt is remembered, and raised again by `check`.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class _Thread(threading.local):
    handler: _Handler | None = None
    depth = 0
    """The number of `deferred` blocks that the thread is in."""


_thread = _Thread()


class _Handler:
    def __init__(self) -> None:
        self.has_interrupted = self.is_pending = False
        self._previous: Any = None
        self._earlier_error = sys.exc_info()[1]

    def install(self) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and _thread.handler is None and callable(previous := signal.getsignal(signal.SIGINT)):
            self._previous, _thread.handler = previous, self
            signal.signal(signal.SIGINT, self)

    def uninstall(self) -> None:
        if _thread.handler is self:
            _thread.handler = None
            previous = self._previous
            if signal.getsignal(signal.SIGINT) is self:  # The user's code may have installed its own.
                signal.signal(signal.SIGINT, previous)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, KeyboardInterrupt) and error is not self._earlier_error:
            return  # An earlier interrupt is on its way out, and things are being put back.
        self.is_pending = bool(_thread.depth)
        if not self.is_pending:
            try:
                self._previous(number, frame)
            except KeyboardInterrupt:
                self.has_interrupted = True
                raise


@contextlib.contextmanager
def handling() -> Iterator[Callable[[], None]]:
    """Gives a function from whose call on interrupts are handled. Until then they are the user's affair."""
    handler = _Handler()
    try:
        with surfacing():
            yield handler.install
    finally:
        handler.uninstall()


@contextlib.contextmanager
def surfacing() -> Iterator[None]:
    """Ends with `KeyboardInterrupt` if there has been one, whatever became of it."""
    try:
        yield
    except Exception:
        check()
        raise
    check()


def check() -> None:
    if (handler := _thread.handler) is not None and handler.has_interrupted and not _thread.depth:
        raise KeyboardInterrupt from None


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """An interrupt waits until the block has ended."""
    depth = _thread.depth
    try:
        _thread.depth = depth + 1
        yield
    finally:
        _thread.depth = depth
        if not depth and (handler := _thread.handler) is not None and handler.is_pending:
            handler.is_pending = False
            handler(signal.SIGINT, None)


class ExitStack(contextlib.ExitStack):
    """An interrupt can't split the entering of a context, or the leaving of all of them."""

    def enter_context(self, context: Any) -> Any:
        with deferred():
            return super().enter_context(context)

    def __exit__(self, *details: Any) -> Any:
        with deferred():
            return super().__exit__(*details)
