"""Narrows a failing sequence down to the first item, or the smallest group of items, that fails alone.

>>> narrow(range(8), lambda items: 2 in items and 5 in items)
(2, 5)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

Items = tuple[int, ...]
Fails = Callable[[Items], bool]


def narrow(items: Iterable[int], fails: Fails) -> Items:
    """Takes it for granted that all of `items` fail. No test is made twice, as each costs a compile."""
    suspects, fails = tuple(items), functools.cache(fails)
    while len(suspects) > 1:
        first, second = _halves(suspects)
        if fails(first):
            suspects = first
        elif (found := _failing_part(second, fails)) is not None:
            suspects = found
        elif fails(second):
            suspects = second
        else:
            return _without_bystanders(_around_the_middle(suspects, fails), fails)
    return suspects


def _halves(items: Items) -> tuple[Items, Items]:
    return items[: len(items) // 2], items[len(items) // 2 :]


def _failing_part(items: Items, fails: Fails) -> Items | None:
    """Tests only first halves. If one item is at fault, that saves the tests of the second halves."""
    while len(items) > 1:
        first, items = _halves(items)
        if fails(first):
            return first
    return items if fails(items) else None


def _around_the_middle(items: Items, fails: Fails) -> Items:
    """Neither half fails, so the group has items in both. Fused nodes are mostly near each other."""
    middle, reach = len(items) // 2, 1
    while len(window := items[max(middle - reach, 0) : middle + reach]) < len(items):
        if fails(window):
            return window
        reach *= 2
    return items


def _without_bystanders(items: Items, fails: Fails) -> Items:
    """Leaves out ever shorter stretches, until no single item can be left out."""
    length = len(items) // 2
    while len(items) > 1:
        start, before = 0, items
        while start < len(items):
            rest = items[:start] + items[start + length :]
            if rest and fails(rest):
                items = rest
            else:
                start += length
        if length == 1 and items == before:
            break
        length = max(length // 2, 1)
    return items
