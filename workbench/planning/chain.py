"""A chain of stages with their costs, the schedules that run it, and what a schedule costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Union


@dataclass(frozen=True)
class Stage:
    """Bytes are beyond the stage's input, which whoever keeps it accounts for."""

    forward_us: float
    backward_us: float
    output_bytes: int
    """What it hands to the next stage alone."""
    kept_bytes: int
    """What is alive after a forward that saves for backward, outputs included."""
    forward_peak_bytes: int
    bare_peak_bytes: int
    """Of a forward that saves nothing."""
    backward_peak_bytes: int
    """With what it kept, the gradient that comes in, and those that it makes."""
    gradient_bytes: int = 0
    """The gradients of weights and shared values that it leaves, less those that it uses up."""
    shared_bytes: int = 0
    """The outputs that stay for the rest of the step: the model's own, and those that skip a stage."""
    incoming_bytes: int = 0
    """The gradient of what it hands on."""


class Checkpoint(NamedTuple):
    """Runs its stages without saving anything, and later again, as `inner` says."""

    inner: Schedule


Schedule = tuple[Union[int, Checkpoint], ...]  # noqa: UP007
"""In order. A number is a stage that saves for backward. The last entry is always one."""


def stages_in(entry: int | Checkpoint) -> list[int]:
    return [entry] if isinstance(entry, int) else [stage for each in entry.inner for stage in stages_in(each)]


class Cost(NamedTuple):
    time_us: float
    peak_bytes: int
    recomputed_us: float


class Chain:
    """The last stage is the loss. The stages `first` to `last` make a subproblem: run them forward and
    backward, given their input. It is the step's own forward if `last` is the loss, and else a recomputation.
    """

    def __init__(self, stages: Sequence[Stage], resident_bytes: int = 0) -> None:
        self.stages, self.resident_bytes, self.end = list(stages), resident_bytes, len(stages) - 1
        self._shared = [0, *itertools.accumulate(stage.shared_bytes for stage in stages)]
        self._gradients = [0, *itertools.accumulate(stage.gradient_bytes for stage in stages[::-1])][::-1]

    def around_forward(self, stage: int, last: int) -> int:
        """What else is alive while the stage runs forward, besides what the schedule keeps."""
        if last == self.end:
            return self._shared[stage]
        return self._shared[-1] + self._gradients[last + 1] + self.stages[last].incoming_bytes

    def kept(self, stage: int, last: int) -> int:
        """Shared outputs are counted apart. A recomputation makes second copies of them."""
        return self.stages[stage].kept_bytes - self.stages[stage].shared_bytes * (last == self.end)

    def need_to_save(self, stage: int, last: int) -> int:
        own = self.stages[stage]
        around_backward = (
            self._shared[-1] + self._gradients[stage + 1] - own.shared_bytes * (last == self.end)
        )
        return max(
            self.around_forward(stage, last) + own.forward_peak_bytes,
            around_backward + own.backward_peak_bytes,
        )

    def needs_to_pass(self, first: int, last: int) -> list[int]:
        """For each stage before `last`, the need of running from `first` through it, saving nothing."""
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
                peak = max(peak, held + self.need_to_save(entry, last))
                held += self.kept(entry, last)
            else:
                inside = stages_in(entry)
                passing = self.needs_to_pass(inside[0], last)[len(inside) - 1]
                peak = max(peak, held + passing, held + self._peak(entry.inner))
                held += self.stages[inside[-1]].output_bytes
        return peak

    def plain(self) -> Schedule:
        return tuple(range(self.end + 1))

    def in_segments(self, starts: Sequence[int]) -> Schedule:
        """A checkpoint from each of `starts` to the next. The stages from the last one on save."""
        segments = (Checkpoint(tuple(range(*bounds))) for bounds in itertools.pairwise(starts))
        return (*segments, *range(starts[-1], self.end + 1))

    def square_root(self, starts: Sequence[int]) -> Schedule:
        """Chen's rule for the layers that begin at `starts`: about √n segments of equal length."""
        count = max(round(math.sqrt(len(starts))), 1)
        return self.in_segments([starts[n * len(starts) // count] for n in range(count)])


def recomputed(schedule: Schedule) -> Iterator[int]:
    """Each stage once for each time that it runs again."""
    for entry in schedule:
        if isinstance(entry, Checkpoint):
            yield from stages_in(entry)
            yield from recomputed(entry.inner)
