"""Shows what a long run is doing, and its results as they come.

A notebook gets a line that updates and the live widget. A terminal gets such a line, and a line for each
verdict. A log gets plain lines.
"""

from __future__ import annotations

import html
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.views.console import plain
from workbench.views.verdict_lines import verdict_lines

if TYPE_CHECKING:
    from workbench.session.run_recorder import Progress
    from workbench.views.live import LiveView

_QUIET_S = 2.0


def is_first_rank() -> bool:
    """Whether this process is rank 0 or runs alone, and so prints for the job. It doesn't import torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("RANK", "0") == "0"


def choose_progress() -> Progress:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython is not None else None
    return _NotebookProgress() if getattr(shell, "kernel", None) is not None else _TerminalProgress()


def _line(activity: str, done: int, total: int) -> str:
    return f"[{done + 1}/{total}] {activity}" if total else activity


class _NotebookProgress:
    def __init__(self) -> None:
        self._handle: Any = None
        self._live: LiveView | None = None

    def show(self, activity: str, done: int, total: int) -> None:
        line = _line(activity, done, total)
        bar = f'<progress value="{done}" max="{total}"></progress>' if total else "<progress></progress>"
        self._publish({"text/html": f"{bar} {html.escape(line)}", "text/plain": line})
        if self._live is None:
            from workbench.views.live import LiveView

            self._live = LiveView()

    def show_verdicts(self, title: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """The widget shows them."""

    def show_run(self, folder: Path) -> None:
        if self._live is not None:
            self._live.update(folder)

    def close(self, last_line: str | None, folder: Path | None) -> None:
        if self._live is not None:
            self._live.close(folder)
        if self._handle is not None or last_line:
            self._publish({"text/plain": last_line} if last_line else {"text/html": "", "text/plain": ""})

    def _publish(self, bundle: dict[str, str]) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


class _TerminalProgress:
    """Redraws only when the activity changes, because a spinner's thread would disturb the timed rounds."""

    def __init__(self) -> None:
        self._stream = sys.stderr
        self._start_s = time.perf_counter()
        self._drawn = False
        self._is_first_rank = is_first_rank()

    def show(self, activity: str, done: int, total: int) -> None:
        if not self._is_first_rank:
            return
        elapsed_s = time.perf_counter() - self._start_s
        line = f"workbench {elapsed_s:3.0f} s  {plain(_line(activity, done, total)).plain}"
        if self._stream.isatty():
            self._write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
            self._drawn = True
        elif elapsed_s >= _QUIET_S:
            self._write(f"{line}\n")

    def show_verdicts(self, title: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """A run that ends at once prints nothing."""
        elapsed_s = time.perf_counter() - self._start_s
        if self._is_first_rank and elapsed_s >= _QUIET_S:
            for line in verdict_lines(title, rows):
                erase = "\r\x1b[K" if self._drawn else ""
                self._write(f"{erase}workbench {elapsed_s:3.0f} s  {plain(line).plain}\n")

    def show_run(self, folder: Path) -> None:
        """A terminal gets only the verdicts."""

    def close(self, last_line: str | None, folder: Path | None) -> None:
        self._write(("\r\x1b[K" if self._drawn else "") + (f"{last_line}\n" if last_line else ""))

    def _write(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()
