"""A chain of stages with their costs, the schedules that run it, and what a schedule costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Union


@dataclass(frozen=True)
class Stage:
    """The costs of one stage. The sizes exclude its input, which is counted where it is kept."""

    forward_us: float
    backward_us: float
    output_bytes: int
    """The outputs that only the next stage reads."""
    kept_bytes: int
    """The memory that is still allocated after a forward that saves for backward, including outputs."""
    forward_peak_bytes: int
    bare_peak_bytes: int
    """The peak of a forward that saves nothing for backward."""
    backward_peak_bytes: int
    """The peak of the backward, including what was saved, the incoming gradient and the new gradients."""
    gradient_bytes: int = 0
    """The gradients of weights and shared values that its backward leaves, minus those that it consumes."""
    shared_bytes: int = 0
    """The outputs that stay for the rest of the step: the model's own, and those that skip a stage."""
    incoming_bytes: int = 0
    """The gradient of the outputs that it passes to the next stage."""


class Checkpoint(NamedTuple):
    """Runs its stages without saving anything, and recomputes them later with the schedule `inner`."""

    inner: Schedule


Schedule = tuple[Union[int, Checkpoint], ...]  # noqa: UP007
"""The entries run in order.

A number is a stage that saves for backward, and the last entry is always a number.
"""


def stages_in(entry: int | Checkpoint) -> list[int]:
    return [entry] if isinstance(entry, int) else [stage for each in entry.inner for stage in stages_in(each)]


def is_nested(schedule: Schedule) -> bool:
    inner = (each for entry in schedule if isinstance(entry, Checkpoint) for each in entry.inner)
    return any(isinstance(each, Checkpoint) for each in inner)


class Cost(NamedTuple):
    time_us: float
    peak_bytes: int
    recomputed_us: float


class Chain:
    """A sequence of stages, of which the last is the loss.

    The stages `first` to `last` form a subproblem: to run them forward and backward, given their input. If
    `last` is the loss, that is the step's own forward pass. Otherwise it is a recomputation.
    """

    def __init__(self, stages: Sequence[Stage], resident_bytes: int = 0) -> None:
        self.stages, self.resident_bytes, self.end = list(stages), resident_bytes, len(stages) - 1
        self._shared = [0, *itertools.accumulate(stage.shared_bytes for stage in stages)]
        self._gradients = [0, *itertools.accumulate(stage.gradient_bytes for stage in stages[::-1])][::-1]

    def around_forward(self, stage: int, last: int) -> int:
        """Returns what else is in memory during the stage's forward, besides what the schedule keeps."""
        if last == self.end:
            return self._shared[stage]
        return self._shared[-1] + self._gradients[last + 1] + self.stages[last].incoming_bytes

    def kept(self, stage: int, last: int) -> int:
        """Returns the bytes that the stage keeps for backward.

        Shared outputs are counted separately, except in a recomputation, which makes second copies of them.
        """
        return self.stages[stage].kept_bytes - self.stages[stage].shared_bytes * (last == self.end)

    def peak_when_saving(self, stage: int, last: int) -> int:
        own = self.stages[stage]
        around_backward = (
            self._shared[-1] + self._gradients[stage + 1] - own.shared_bytes * (last == self.end)
        )
        return max(
            self.around_forward(stage, last) + own.forward_peak_bytes,
            around_backward + own.backward_peak_bytes,
        )

    def peaks_without_saving(self, first: int, last: int) -> list[int]:
        """Returns, for each stage before `last`, the peak of a run from `first` to it that saves nothing."""
        needs = (
            self.around_forward(n, last)
            + self.stages[n].bare_peak_bytes
            + self.stages[n - 1].output_bytes * (n > first)
            for n in range(first, last)
        )
        return list(itertools.accumulate(needs, max))

    def cost(self, schedule: Schedule) -> Cost:
        again_us = sum(self.stages[stage].forward_us for stage in recomputed(schedule))
        once_us = sum(stage.forward_us + stage.backward_us for stage in self.stages)
        return Cost(once_us + again_us, self.resident_bytes + self._peak(schedule), again_us)

    def _peak(self, schedule: Schedule) -> int:
        last, held, peak = stages_in(schedule[-1])[-1], 0, 0
        for entry in schedule:
            if isinstance(entry, int):
                peak = max(peak, held + self.peak_when_saving(entry, last))
                held += self.kept(entry, last)
            else:
                inside = stages_in(entry)
                passing = self.peaks_without_saving(inside[0], last)[len(inside) - 1]
                peak = max(peak, held + passing, held + self._peak(entry.inner))
                held += self.stages[inside[-1]].output_bytes
        return peak

    def plain(self) -> Schedule:
        return tuple(range(self.end + 1))

    def in_segments(self, starts: Sequence[int]) -> Schedule:
        """Makes a checkpoint from each of `starts` to the next. Stages after the last one save as usual."""
        segments = (Checkpoint(tuple(range(*bounds))) for bounds in itertools.pairwise(starts))
        return (*segments, *range(starts[-1], self.end + 1))

    def square_root(self, starts: Sequence[int]) -> Schedule:
        """Applies Chen's rule to the layers that begin at `starts`: about √n segments of equal length."""
        count = max(round(math.sqrt(len(starts))), 1)
        return self.in_segments([starts[n * len(starts) // count] for n in range(count)])


def recomputed(schedule: Schedule) -> Iterator[int]:
    """Yields each stage once for each time that it is recomputed."""
    for entry in schedule:
        if isinstance(entry, Checkpoint):
            yield from stages_in(entry)
            yield from recomputed(entry.inner)
