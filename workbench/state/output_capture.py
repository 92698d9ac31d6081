"""Collects what libraries print, log and warn, so that it is kept but doesn't appear on the screen."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from workbench.state import interrupts

OWN_THREADS = "workbench"
"""The names of the workbench's own threads start with this."""
_MOST_LINES = 2000


class OutputCapture:
    """Collects output while `diverted`, but not that of the user's other threads. A line is kept once."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}

    def add(self, text: str) -> None:
        for line in text.splitlines():
            if line.strip() and len(self._lines) < _MOST_LINES:
                self._lines[line] = None

    def text(self) -> str:
        return "\n".join(self._lines)

    @contextlib.contextmanager
    def diverted(self) -> Iterator[None]:
        thread, show_warning = threading.current_thread(), warnings.showwarning

        def is_ours() -> bool:
            current = threading.current_thread()
            # Autograd's threads for GPUs weren't started by Python, which calls them dummies.
            return current is thread or current.name.startswith((OWN_THREADS, "Dummy-"))

        def keep_warning(message: Warning | str, *where: Any, **more: Any) -> None:
            if is_ours():
                self.add(f"warning: {message}")
            else:
                show_warning(message, *where, **more)

        def keep_record(record: logging.LogRecord) -> bool:
            # Debug records are there only because someone asked for them, as TORCH_LOGS does.
            if record.levelno < logging.INFO or not is_ours():
                return True
            self.add(f"{record.name}: {record.getMessage()}")
            return False

        with interrupts.ExitStack() as stack:
            with interrupts.deferred():
                for handler in _log_handlers():
                    handler.addFilter(keep_record)
                    stack.callback(handler.removeFilter, keep_record)
                stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("default")
                warnings.showwarning = keep_warning
                for name in ("stdout", "stderr"):
                    diverted = _DivertedStream(getattr(sys, name), self, is_ours)
                    setattr(sys, name, diverted)
                    stack.callback(setattr, sys, name, diverted.stream)
                    stack.callback(diverted.release)
            yield


class _DivertedStream(io.TextIOBase):
    """Replaces stdout or stderr. After `release` it forwards text, because a library may have kept it."""

    def __init__(self, stream: TextIO, output_capture: OutputCapture, is_ours: Callable[[], bool]) -> None:
        self.stream, self._is_ours = stream, is_ours
        self._output_capture: OutputCapture | None = output_capture
        self._unfinished_line = ""

    def write(self, text: str) -> int:
        if self._output_capture is None or not self._is_ours():
            return self.stream.write(text)
        lines, _, self._unfinished_line = (self._unfinished_line + text).rpartition("\n")
        self._output_capture.add(lines)
        return len(text)

    def flush(self) -> None:
        if self._output_capture is None or not self._is_ours():
            self.stream.flush()

    def fileno(self) -> int:
        return self.stream.fileno()

    def release(self) -> None:
        self.write("\n")
        self._output_capture = None

    @property
    def encoding(self) -> Any:  # type: ignore[override]
        return getattr(self.stream, "encoding", "utf-8")


def _log_handlers() -> set[logging.Handler]:
    loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    return handlers | ({logging.lastResort} if logging.lastResort else set())
