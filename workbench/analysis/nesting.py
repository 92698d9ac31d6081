"""Nests time spans into call trees, and computes parents, self times and nearest ancestors.

A parent index of -1 means that the span has no parent.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int32]
_USUAL_DEPTH = 200
_MOST_PASSES = 64


def parents(lane: NDArray[Any], start: NDArray[Any], end: NDArray[Any], among: NDArray[np.bool_]) -> Indices:
    """For each span that `among` selects, finds the innermost selected span in its lane that contains it.

    The spans must be sorted by start time, longest first. Two spans that partly overlap are siblings. A span
    of zero length contains nothing. If it lies on a boundary, it belongs to the span that starts there, or
    else to the one that ends there.
    """
    found = np.full(len(lane), -1, np.int32)
    chosen = np.flatnonzero(among)
    chosen = chosen[np.argsort(lane[chosen], kind="stable")]
    for members in np.split(chosen, np.flatnonzero(np.diff(lane[chosen])) + 1):
        found[members] = pick(members, _enclosing(start[members], end[members]))
    return found


def _enclosing(start: NDArray[Any], end: NDArray[Any]) -> NDArray[np.intp]:
    """Finds, for each span of one lane, the latest earlier span that has a length and doesn't end before it.

    A span's first guess is the span before it. If that ends too early, so do all that it has ruled out
    itself, and its guess becomes the next.
    """
    guess = np.arange(-1, len(end) - 1)
    reach = np.append(np.where(end > start, end, end.min(initial=0) - 1), end.max(initial=0))
    pending = np.flatnonzero(reach[guess] < end)
    for _ in range(_MOST_PASSES):
        if not len(pending):
            break
        jumped = guess[pending] = guess[guess[pending]]
        pending = pending[reach[jumped] < end[pending]]
    for span in pending.tolist():  # Few are left, and each would take a pass for every level of nesting.
        while reach[guess[span]] < end[span]:
            guess[span] = guess[guess[span]]
    return guess


def self_times(parent: Indices, start: NDArray[np.int64], end: NDArray[np.int64]) -> NDArray[np.int64]:
    """Returns each span's length minus the time that its children cover, counting overlaps once."""
    children = np.flatnonzero(parent >= 0)
    children = children[np.argsort(parent[children], kind="stable")]
    owner, begins, ends = parent[children], start[children], end[children]
    # A sibling that starts later also ends later, or it would be a child.
    follows = np.flatnonzero(owner[1:] == owner[:-1]) + 1
    begins[follows] = np.maximum(begins[follows], ends[follows - 1])
    own = end - start
    np.subtract.at(own, owner, np.maximum(ends - begins, 0))
    return own


def nearest(parent: Indices, wanted: NDArray[np.bool_]) -> Indices:
    """Returns, for each span, the span itself if it is `wanted`, or else its nearest wanted ancestor."""
    found = np.where(wanted, np.arange(len(parent), dtype=np.int32), parent)
    pending = np.flatnonzero((found >= 0) & ~wanted[found])
    while len(pending):  # Each iteration doubles the distance covered.
        jumped = found[pending] = found[found[pending]]
        pending = pending[(jumped >= 0) & ~wanted[jumped]]
    return found


def nearest_above(parent: Indices, wanted: NDArray[np.bool_], asking: NDArray[Any]) -> Indices:
    """Returns the nearest wanted ancestor of each span in `asking`. For a few spans, this beats `nearest`."""
    found: Indices = parent[asking]
    pending = np.arange(len(found))
    for _ in range(_USUAL_DEPTH):
        pending = pending[(found[pending] >= 0) & ~wanted[found[pending]]]
        if not len(pending):
            return found
        found[pending] = parent[found[pending]]
    return pick(nearest(parent, wanted), found)


def depths(parent: Indices) -> Indices:
    depth, above = (parent >= 0).astype(np.int32), parent.copy()
    while len(pending := np.flatnonzero(above >= 0)):
        depth[pending] += depth[above[pending]]
        above[pending] = above[above[pending]]
    return depth


def pick(values: NDArray[Any], indices: NDArray[Any], missing: int = -1) -> NDArray[Any]:
    return np.where(indices >= 0, values[indices], missing)
