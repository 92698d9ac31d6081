"""Names a set of a sweep's points in words, such as "from batch 32 on with length 128"."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workbench import units
from workbench.analysis.variants.results import Point, VariantResults

_Box = dict[str, list[Any]]
"""Stands for all combinations of some values of each name."""
_MOST_BOXES, _MOST_STRETCHES, _LONGEST_VALUE = 3, 4, 40
_FIRST_NAME = {
    "one": "at {name} {first}",
    "start": "up to {name} {last}",
    "end": "from {name} {first} on",
    "middle": "from {name} {first} to {last}",
}
_FURTHER_NAME = {
    "one": "{name} {first}",
    "start": "{name} up to {last}",
    "end": "{name} {first} or more",
    "middle": "{name} {first} to {last}",
}


def written(value: Any) -> str:
    if type(value) is float:
        return f"{value:.10g}"
    return units.shortened(str(value), _LONGEST_VALUE)


def point_name(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {written(value)}" for name, value in values.items())


def region(results: VariantResults, points: Sequence[Point], *, is_negated: bool = False) -> str:
    """Points that are too scattered for a short phrase are only counted."""
    count = len(results.points)
    if len(points) == count:
        if count == 1:
            return f"at {point_name(points[0].values)}"
        if is_negated:
            return f"at any {results.names[0] if len(results.names) == 1 else 'point'}"
        return f"at every {results.names[0]}" if len(results.names) == 1 else f"at all {count:,} points"
    boxes = list(_boxes(frozenset(tuple(point.values.values()) for point in points), results.names, results))
    phrases = [_phrase(box, results) for box in boxes]
    if len(phrases) > _MOST_BOXES or not all(phrases):
        return f"at {len(points):,} of {count:,} points"
    return units.joined(phrases)


def _boxes(
    points: frozenset[tuple[Any, ...]], names: Sequence[str], results: VariantResults
) -> Iterator[_Box]:
    """Groups the values of the last name at which the earlier names have the same values."""
    if not names:
        yield {}
        return
    groups: dict[frozenset[tuple[Any, ...]], list[Any]] = {}
    for value in results.values_of(names[-1]):
        if rest := frozenset(point[:-1] for point in points if point[-1] == value):
            groups.setdefault(rest, []).append(value)
    for rest, values in groups.items():
        yield from ({**box, names[-1]: values} for box in _boxes(rest, names[:-1], results))


def _phrase(box: _Box, results: VariantResults) -> str:
    """Gives an empty text if there is no short one."""
    limited = [name for name, values in box.items() if values != results.values_of(name)]
    parts = [
        _values(name, box[name], results, _FURTHER_NAME if position else _FIRST_NAME)
        for position, name in enumerate(limited)
    ]
    if not (parts and all(parts)):
        return ""
    return f"{parts[0]} with {units.joined(parts[1:])}" if parts[1:] else parts[0]


def _values(name: str, chosen: list[Any], results: VariantResults, forms: Mapping[str, str]) -> str:
    every = results.values_of(name)
    stretches = [list(own) for is_in, own in itertools.groupby(every, chosen.__contains__) if is_in]
    if not results.is_numeric(name) or len(stretches) == len(chosen):
        listed = forms["one"].format(name=name, first=units.joined([*map(written, chosen)]))
        return listed if len(chosen) <= _MOST_STRETCHES else ""

    def words(stretch: list[Any]) -> str:
        first, last = stretch[0], stretch[-1]
        form = "start" if first == every[0] else "end" if last == every[-1] else "middle"
        return forms[form if stretch[1:] else "one"].format(
            name=name, first=written(first), last=written(last)
        )

    return units.joined([*map(words, stretches)]) if len(stretches) <= _MOST_STRETCHES else ""
