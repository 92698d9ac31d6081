"""Finds the best schedules whose checkpoints may cover only certain spans of stages, those of submodules.

The recurrence is that of `rotor`. With so few spans, each subproblem can keep its whole frontier of peak
against time in exact bytes, so one solution serves every limit.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from workbench.planning.chain import Chain, Checkpoint, Schedule

_MOST_POINTS = 400


class Span(NamedTuple):
    """The stages `first` to `last`, which are one call of the submodule `name`."""

    name: str
    first: int
    last: int
    may_be_nested: bool = True


class _Point(NamedTuple):
    peak_bytes: int
    recomputed_us: float
    names: tuple[str, ...]


def best_choices(chain: Chain, spans: Sequence[Span]) -> list[tuple[str, ...]]:
    """Returns the sets of submodules that are worth checkpointing, from the lowest peak to the fastest."""

    @functools.cache
    def frontier(first: int, last: int) -> list[_Point]:
        if first > last:
            return [_Point(0, 0, ())]
        own_bytes, kept_bytes = chain.peak_when_saving(first, last), chain.kept(first, last)
        points = [
            rest._replace(peak_bytes=max(own_bytes, kept_bytes + rest.peak_bytes))
            for rest in frontier(first + 1, last)
        ]
        for span in spans:
            if span.first == first and span.last < last and (last == chain.end or span.may_be_nested):
                passing_bytes = chain.peaks_without_saving(first, last)[span.last - first]
                again_us = sum(stage.forward_us for stage in chain.stages[first : span.last + 1])
                inner, onward = frontier(first, span.last), frontier(span.last + 1, last)
                points += [
                    _Point(max(passing_bytes, peak_bytes), again_us + time_us, (span.name, *names))
                    for peak_bytes, time_us, names in _both(
                        inner, onward, chain.stages[span.last].output_bytes
                    )
                ]
        return _undominated(points)

    return [tuple(dict.fromkeys(point.names)) for point in frontier(0, chain.end)]


def _both(inner: Sequence[_Point], onward: Sequence[_Point], held_bytes: int) -> Iterator[_Point]:
    """Combines the frontiers of two subproblems that run in turn, the second with `held_bytes` more."""
    i, o = len(inner) - 1, len(onward) - 1
    while i >= 0 and o >= 0:
        one, other = inner[i], onward[o]
        peak_bytes = max(one.peak_bytes, held_bytes + other.peak_bytes)
        yield _Point(peak_bytes, one.recomputed_us + other.recomputed_us, one.names + other.names)
        i, o = (i - 1, o) if one.peak_bytes == peak_bytes else (i, o - 1)


def _undominated(points: Sequence[_Point]) -> list[_Point]:
    kept: list[_Point] = []
    for point in sorted(points, key=lambda point: point[:2]):
        if not kept or point.recomputed_us < kept[-1].recomputed_us * (1 - 1e-9):
            kept.append(point)
    if len(kept) <= _MOST_POINTS:
        return kept
    return [kept[n * (len(kept) - 1) // (_MOST_POINTS - 1)] for n in range(_MOST_POINTS)]


def schedule_of(names: Collection[str], spans: Sequence[Span], first: int, last: int) -> Schedule:
    """Returns the schedule of the stages `first` to `last` if every call of `names` is a checkpoint."""
    chosen = [span for span in spans if span.name in names and first <= span.first and span.last < last]
    entries: list[int | Checkpoint] = []
    while first <= last:
        end = max((span.last for span in chosen if span.first == first), default=None)
        entries.append(first if end is None else Checkpoint(schedule_of(names, chosen, first, end)))
        first = 1 + (first if end is None else end)
    return tuple(entries)
