"""Decides where a job's steps end, and keeps a row for each step in the window.

A step may end after a model call, a backward pass or an optimizer's step, or where the user says. The best
kind of boundary that the job has shown is the one that counts. When a better kind first appears, all that
came before turns out to be part of step 0.

A step can hold several boundaries of that kind, as with two optimizers. It ends before any of them repeats,
or as soon as it has had the same ones as the step before.
"""

from __future__ import annotations

import array
import collections
import enum
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from workbench.options import Window
from workbench.record.schema import STEP_PHASES
from workbench.watch.phase_clock import Reading

_FIGURES = ("step", "peak_bytes", "end_bytes", "gc_us", "calls", "profiled")
_COLUMNS = (*_FIGURES, *(f"{phase}_us" for phase in STEP_PHASES))
_MOST_BOUNDARIES_IN_A_STEP = 1000


class Boundary(enum.IntEnum):
    """From the least certain to the most."""

    CALL = enum.auto()
    BACKWARD = enum.auto()
    OPTIMIZER = enum.auto()
    MANUAL = enum.auto()


@dataclass
class Stretch:
    """What happened between two boundaries."""

    counts: Counter[Any] = field(default_factory=Counter)
    """How often each thing happened, such as a call of a sample or a compile of a frame."""
    calls: int = 0
    gc_us: float = 0
    peak_bytes: int | None = None
    end_bytes: int | None = None
    profiled: bool = False
    has_compiled: bool = False

    def note_peak(self, peak_bytes: int | None) -> None:
        if peak_bytes is not None:
            self.peak_bytes = max(self.peak_bytes or 0, peak_bytes)

    def extend(self, later: Stretch) -> None:
        self.counts.update(later.counts)
        self.calls += later.calls
        self.gc_us += later.gc_us
        self.note_peak(later.peak_bytes)
        self.end_bytes = later.end_bytes
        self.profiled |= later.profiled
        self.has_compiled |= later.has_compiled


class StepLog:
    def __init__(self, window: Window, start: Reading) -> None:
        self.window = window
        self.kind = Boundary.CALL
        self.number = 0
        """The number of the step that is open, which is also how many have ended."""
        self.running = Stretch()
        """What has happened since the last boundary."""
        self.counts: Counter[Any] = Counter()
        """The counts of the steps in the window."""
        self.last_step = Stretch()
        self._ended, self._open = Stretch(), Stretch()
        self._keys: set[Hashable] = set()
        self._last_keys: set[Hashable] = set()
        self._block_start = self._first_start = self._start = self._end = start
        self._unresolved: collections.deque[tuple[int, Stretch, Reading, Reading]] = collections.deque()
        self._rows = array.array("d")

    @property
    def is_between_steps(self) -> bool:
        return not self._keys

    @property
    def may_be_in_window(self) -> bool:
        """After a boundary that hasn't ended a step yet, what runs may belong to this step or to the next."""
        return self.number in self.window or (bool(self._keys) and self.number + 1 in self.window)

    def has_had(self, key: Hashable) -> bool:
        return key in self._keys

    def is_ended_by_alone(self, key: Hashable) -> bool:
        """Whether this boundary would be a whole step, as it was in the step before."""
        return not self._keys and len(self._last_keys) == 1 and key in self._last_keys

    def begin(self, reading: Reading) -> None:
        """Step 0 starts with the job's first activity, and so leaves out imports and the making of models."""
        self._first_start = self._start = reading

    def upgrade(self, kind: Boundary) -> bool:
        """Says whether this kind of boundary is better than any so far, and if it is, starts again from 0."""
        if kind <= self.kind:
            return False
        for later in (self._open, self.running):
            self._ended.extend(later)
        self.kind, self.number, self.running = kind, 0, self._ended
        self._ended, self._open, self._keys, self._last_keys = Stretch(), Stretch(), set(), set()
        self._start = self._block_start if kind is Boundary.MANUAL else self._first_start
        self.counts.clear()
        self._unresolved.clear()
        del self._rows[:]
        return True

    def add_resident(self, size_bytes: int) -> None:
        """Raises the peaks of the open step by memory that turns out to have been there all along."""
        for stretch in (self._open, self.running):
            if stretch.peak_bytes is not None:
                stretch.peak_bytes += size_bytes

    def add_boundary(self, key: Hashable, reading: Reading, *, is_last: bool = False) -> None:
        """`key` tells the boundaries of one step apart: it stands for the optimizer, or for the model.

        Step 0 is known to be over only when a boundary repeats, unless `is_last` says so earlier.
        """
        if key in self._keys or len(self._keys) >= _MOST_BOUNDARIES_IN_A_STEP:
            self._end_step()
        self._open.extend(self.running)
        self.running, self._end = Stretch(), reading
        self._keys.add(key)
        if self.kind is Boundary.MANUAL or self._keys == self._last_keys or is_last:
            self._end_step()

    def finish(self) -> None:
        """What ran after the last boundary is no step, but its calls count if it lies in the window."""
        if self._keys:
            self._end_step()
        if self.number in self.window:
            self.counts.update(self.running.counts)

    def rows(self) -> Iterator[dict[str, Any]]:
        """The rows of `observed`. The clock must have finished."""
        self._resolve()
        for at in range(0, len(self._rows), len(_COLUMNS)):
            row: dict[str, Any] = dict(zip(_COLUMNS, self._rows[at : at + len(_COLUMNS)], strict=True))
            row.update(step=int(row["step"]), calls=int(row["calls"]), profiled=bool(row["profiled"]))
            row.update({name: None for name in ("peak_bytes", "end_bytes") if row[name] < 0})
            yield {**row, "wall_us": sum(row[f"{phase}_us"] for phase in STEP_PHASES)}

    def _end_step(self) -> None:
        if self.number in self.window:
            self.counts.update(self._open.counts)
            self._unresolved.append((self.number, self._open, self._start, self._end))
            self._resolve()
        self._ended.extend(self._open)
        self.last_step, self._open, self._start = self._open, Stretch(), self._end
        self._last_keys, self._keys = self._keys, set()
        self.number += 1

    def _resolve(self) -> None:
        while self._unresolved and self._unresolved[0][3]:
            number, step, start, end = self._unresolved.popleft()
            sizes = (-1 if size is None else size for size in (step.peak_bytes, step.end_bytes))
            self._rows.extend((number, *sizes, step.gc_us, step.calls, step.profiled))
            self._rows.extend(max(end[phase] - start[phase], 0) for phase in STEP_PHASES)
