"""Finds the fastest schedule under a memory limit.

It uses the dynamic program of Beaumont et al., "Optimal checkpointing for heterogeneous chains" (2019). The
first stage of a subproblem either saves for backward, or starts a checkpoint that ends before some later
stage.

Two things are added here: the gradients of weights accumulate during the backward pass, and shared values
stay allocated.
"""

from __future__ import annotations

import math

import numpy as np

from workbench.planning.chain import Chain, Checkpoint, Schedule


class Solution:
    """The best schedules for every budget up to `budget_bytes`.

    The budget is divided into `slots`, and each size is rounded up to whole slots. `room` is a number of free
    slots. Without `nests`, a recomputation has no checkpoints of its own.
    """

    def __init__(self, chain: Chain, budget_bytes: int, slots: int, *, nests: bool = True) -> None:
        self._chain, self._budget_bytes, self.slots = chain, max(budget_bytes, 1), slots
        count, self._room = chain.end + 1, np.arange(slots + 1)
        self._before_us = np.cumsum([0, *(stage.forward_us for stage in chain.stages)])
        # The least recomputation time, indexed by first stage, last stage and room.
        self._best = np.full((count, count, slots + 1), np.inf)
        for last in range(count):
            # For each stage that could follow a checkpoint: the forward time before it, plus the best time
            # from it on while its input is held.
            onward = np.full((count, slots + 1), np.inf)
            for first in range(last, -1, -1):
                best = self._if_saving(first, last)
                if first < last and (nests or last == chain.end):
                    best = np.minimum(
                        best, self._if_checkpointing(first, last, onward[first + 1 : last + 1]).min(0)
                    )
                self._best[first, last] = best
                onward[first] = self._from(first, last)

    def _slots(self, size_bytes: int) -> int:
        return min(-(-size_bytes * self.slots // self._budget_bytes), self.slots + 1)

    def _holding(self, times: np.ndarray, size_bytes: int) -> np.ndarray:
        held = self._slots(size_bytes)
        return np.concatenate([np.full(held, np.inf), times[: len(times) - held]])

    def _from(self, stage: int, last: int) -> np.ndarray:
        held_bytes = self._chain.stages[stage - 1].output_bytes
        return self._before_us[stage] + self._holding(self._best[stage, last], held_bytes)  # type: ignore[no-any-return]

    def _if_saving(self, first: int, last: int) -> np.ndarray:
        chain = self._chain
        times = np.zeros(self.slots + 1)
        if first < last:
            times = self._holding(self._best[first + 1, last], chain.kept(first, last))
        times[: self._slots(chain.peak_when_saving(first, last))] = np.inf
        return times

    def _if_checkpointing(self, first: int, last: int, onward: np.ndarray) -> np.ndarray:
        """Returns the times if `first` starts a checkpoint, indexed by its last stage and by room."""
        times = onward + self._best[first, first:last] - self._before_us[first]
        needs = np.array([self._slots(need) for need in self._chain.peaks_without_saving(first, last)])
        times[:, : needs[-1]][self._room[: needs[-1]] < needs[:, None]] = np.inf
        return times  # type: ignore[no-any-return]

    def fits(self, room: int) -> bool:
        return math.isfinite(self._best[0, -1, room])

    def schedule(self, room: int) -> Schedule | None:
        return self._trace(0, self._chain.end, room) if self.fits(room) else None

    def _trace(self, first: int, last: int, room: int) -> Schedule:
        chain, entries = self._chain, list[int | Checkpoint]()
        while first <= last:
            if self._if_saving(first, last)[room] <= self._best[first, last, room] * (1 + 1e-9):
                entries.append(first)
                first, room = first + 1, room - self._slots(chain.kept(first, last))
                continue
            onward = np.array([self._from(stage, last) for stage in range(first + 1, last + 1)])
            end = first + int(self._if_checkpointing(first, last, onward)[:, room].argmin())
            entries.append(Checkpoint(self._trace(first, end, room)))
            first, room = end + 1, room - self._slots(chain.stages[end].output_bytes)
        return tuple(entries)


def smallest(chain: Chain, *, nests: bool = True) -> Schedule:
    """Returns a schedule with the lowest possible peak, computed in exact bytes instead of slots."""
    count = chain.end + 1
    peak, choice = np.zeros((count, count), np.int64), np.full((count, count), -1)
    outputs = np.array([stage.output_bytes for stage in chain.stages])
    for last in range(count):
        peak[last, last] = chain.peak_when_saving(last, last)
        for first in range(last - 1, -1, -1):
            saving = max(chain.peak_when_saving(first, last), chain.kept(first, last) + peak[first + 1, last])
            onward = outputs[first:last] + peak[first + 1 : last + 1, last]
            needs = np.maximum(
                chain.peaks_without_saving(first, last), np.maximum(onward, peak[first, first:last])
            )
            peak[first, last] = saving
            if needs.min() < saving and (nests or last == chain.end):
                peak[first, last], choice[first, last] = needs.min(), first + needs.argmin()

    def trace(first: int, last: int) -> Schedule:
        if first > last:
            return ()
        end = int(choice[first, last])
        return (
            (first, *trace(first + 1, last))
            if end < 0
            else (Checkpoint(trace(first, end)), *trace(end + 1, last))
        )

    return trace(0, chain.end)
