"""Searches for the largest batch whose estimated peak is within a limit.

The memory in use at each event of a step is close to linear in the batch, and the peak is the highest of
those lines. So two estimates nearly give the answer, and two more confirm it. A third shows any
part that grows with the square of the batch, as a contrastive loss does.
"""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from workbench import units
from workbench.errors import OptionError, WorkbenchError, describe
from workbench.prediction.batch_arguments import Arguments, BatchArguments
from workbench.prediction.devices import CPU_ASSUMED
from workbench.prediction.estimator import Estimate
from workbench.record import places
from workbench.record.memory_history import History

_FIRST_BATCHES = (2, 1, 4, 8, 16)
"""A batch of 1 comes second, because BatchNorm may refuse it, and it often takes other kernels."""
_MOST_GROWTH = 256
_FLAT_GROWTH, _FLAT_BATCH = 64, 1024
"""A peak that is the same after such growth, to at least such a batch, has stopped growing."""
_LARGEST_BATCH = 2**48
_MOST_SLOW_STEPS = 3
_ADVICE_ONLY = ("math-attention",)


@dataclass(frozen=True)
class LargestBatch:
    batch: int
    warnings: list[str]


@dataclass(frozen=True)
class _Point:
    shapes: Hashable
    history: History
    levels_bytes: np.ndarray
    """The memory in use after each event."""
    warnings: list[str]

    @property
    def peak_bytes(self) -> int:
        return int(self.levels_bytes.max(initial=0))


class BatchSearch:
    def __init__(
        self, arguments: BatchArguments, estimate: Callable[[Arguments], Estimate], limit_bytes: int
    ) -> None:
        self._arguments, self._estimate, self._limit_bytes = arguments, estimate, limit_bytes
        self._points: dict[int, _Point] = {}
        self._errors: dict[int, Exception] = {}

    def run(self) -> LargestBatch:
        fitting, slow_steps = self._first_that_fits(), 0
        while True:
            too_large = min((n for n in (*self._points, *self._errors) if n > fitting), default=math.inf)
            if too_large == fitting + 1:
                return self._answer(fitting)
            if too_large == math.inf:
                batch = max(self._guess(fitting, _MOST_GROWTH * fitting), fitting + 1)
                batch = batch if slow_steps < _MOST_SLOW_STEPS else max(batch, 2 * fitting)
                slow_steps = slow_steps + 1 if batch < 2 * fitting else 0
            else:
                batch = max(self._guess(fitting, int(too_large) - 1), fitting + 1)
                if slow_steps >= _MOST_SLOW_STEPS or (too_large in self._errors and batch + 1 == too_large):
                    batch = (fitting + int(too_large)) // 2
                slow_steps = slow_steps + 1 if slow_steps < _MOST_SLOW_STEPS else 1
            if (point := self._try(batch)) and point.peak_bytes <= self._limit_bytes:
                is_flat = too_large == math.inf and point.peak_bytes <= self._points[fitting].peak_bytes
                if batch > _LARGEST_BATCH or (is_flat and batch >= max(_FLAT_GROWTH * fitting, _FLAT_BATCH)):
                    return self._all_the_rows(fitting, batch)
                fitting = batch

    def _try(self, batch: int) -> _Point | None:
        try:
            arguments = self._arguments.at(batch)
            shapes = arguments.shapes()
            known = next((point for point in self._points.values() if point.shapes == shapes), None)
            self._points[batch] = known or _point(shapes, self._estimate(arguments), arguments)
        except OptionError:
            raise
        except Exception as error:
            # Its frames would keep the arguments alive.
            self._errors[batch] = error.with_traceback(None) if self._points else error
        return self._points.get(batch)

    def _first_that_fits(self) -> int:
        first = next((batch for batch in _FIRST_BATCHES if self._try(batch)), None)
        if first is None:
            raise self._errors[_FIRST_BATCHES[0]]
        if first == 2 and self._points[first].peak_bytes > self._limit_bytes and self._try(1):
            first = 1
        if (point := self._points[first]).peak_bytes <= self._limit_bytes:
            return first
        smaller = f" A batch of 1 can't run ({describe(self._errors[1], limit=200)})." if first > 1 else ""
        raise WorkbenchError(
            f"A batch of {first} doesn't fit in {units.size(self._limit_bytes)}. Its estimated peak is "
            f"{units.size(point.peak_bytes)}: {_held_at_peak(point.history)}.{smaller}"
        )

    def _guess(self, fitting: int, most: int) -> int:
        """Returns the last batch within the limit, on the curves through the latest estimates."""
        if len(self._points) < 2:
            return min(2 * fitting, most)
        latest = list(self._points.items())[-3:]
        events = len(latest[-1][1].levels_bytes)
        known = {batch: point.levels_bytes for batch, point in latest if len(point.levels_bytes) == events}
        if len(known) < 2:
            # The peaks alone may lie where the batch hardly matters, as in the optimizer's step.
            known = {batch: np.array([point.peak_bytes], np.float64) for batch, point in latest[-2:]}
            most = min(most, _FLAT_GROWTH * fitting)

        def is_over(batch: int) -> bool:
            return bool(_interpolated(known, batch).max(initial=0) > self._limit_bytes + 0.5)

        return bisect.bisect_left(range(most + 1), True, fitting + 1, key=is_over) - 1

    def _answer(self, batch: int) -> LargestBatch:
        warnings = list(self._points[batch].warnings)
        if error := self._errors.get(batch + 1):
            warnings.append(
                f"A batch of {batch:,} fits, with an estimated peak of "
                f"{units.size(self._points[batch].peak_bytes)}. A larger one might, but {batch + 1:,} can't "
                f"be estimated ({describe(error)})."
            )
        return LargestBatch(batch, warnings)

    def _all_the_rows(self, fitting: int, larger: int) -> LargestBatch:
        """Handles a peak that has stopped growing. That is an answer if `make_args` has run out of rows."""
        point, first = self._points[fitting], min(self._points)
        if not self._points[first].shapes != point.shapes == self._points[larger].shapes:
            raise WorkbenchError(
                f"There is no largest batch, because the memory doesn't grow with it. The estimated peak is "
                f"{units.size(point.peak_bytes)} for a batch of {fitting:,}, and "
                f"{units.size(self._points[larger].peak_bytes)} for one of {larger:,}. Check that make_args "
                "uses its argument, and that the function reads the whole batch."
            )
        batch = bisect.bisect_left(
            range(fitting), True, first, key=lambda batch: self._arguments.at(batch).shapes() == point.shapes
        )
        message = (
            f"make_args gives no more rows beyond a batch of {batch:,}, whose estimated peak is "
            f"{units.size(point.peak_bytes)}. With more data, a larger batch might fit in "
            f"{units.size(self._limit_bytes)}."
        )
        return LargestBatch(batch, [*point.warnings, message])


def _interpolated(known: Mapping[int, np.ndarray], batch: int) -> np.ndarray:
    """Evaluates the lines through two points, or the parabolas through three, by Lagrange's formula."""
    weights = [math.prod((batch - other) / (own - other) for other in known if other != own) for own in known]
    levels = np.stack(list(known.values()))
    return levels[0] + np.array(weights) @ (levels - levels[0])  # type: ignore[no-any-return]


def _point(shapes: Hashable, found: Estimate, arguments: Arguments) -> _Point:
    warnings = []
    for finding in dict.fromkeys(found.findings):
        is_about_stand_ins = finding == CPU_ASSUMED and arguments.has_stand_ins
        if finding.severity == "warning" and finding.code not in _ADVICE_ONLY and not is_about_stand_ins:
            where = f" at {places.written(finding.file, finding.line, parts=None)}" if finding.file else ""
            advice = f" {finding.fix}" if finding.fix else ""
            warnings.append(f"The batch may be wrong ({finding.code}{where}). {finding.message}{advice}")
    history = found.histories["eager"]
    return _Point(shapes, history, history.levels()[2].cumsum(), warnings)


def _held_at_peak(history: History) -> str:
    _, numbers, sizes = history.levels()
    events = int(sizes.cumsum().argmax()) + 1
    held: collections.Counter[str | None] = collections.Counter()
    for number, size_bytes in zip(numbers[:events], sizes[:events], strict=True):
        held[history.blocks[number].category] += int(size_bytes)
    return ", ".join(f"{units.size(size)} of {category}" for category, size in held.most_common() if size)
