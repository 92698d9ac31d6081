"""Names the operator behind each piece of GPU work, and finds the sizes of collectives."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from workbench.analysis import nesting
from workbench.analysis.nesting import Indices
from workbench.analysis.operators import COLLECTIVE, COMMUNICATION_RECORD
from workbench.importers.chrome_trace.details import BACKEND_RANGES
from workbench.importers.chrome_trace.spans import KERNEL, OP, Spans


def launching_operators(spans: Spans, parent: Indices) -> Indices:
    """Returns the innermost operator around the launch of each piece of GPU work, and -1 for other spans.

    A collective is named by its ``c10d`` operator or, in a trace without these, by its process group's range.
    """
    operator, work = np.full(len(parent), -1, np.int32), np.flatnonzero(spans.kind >= KERNEL)
    if len(work):
        is_op = (spans.kind == OP) & ~spans.named(COMMUNICATION_RECORD)
        ranges = np.flatnonzero(spans.named(*BACKEND_RANGES) & (spans.kind < KERNEL))
        is_op[ranges] = nesting.nearest_above(parent, spans.named(COLLECTIVE), ranges) < 0
        operator[work] = nesting.nearest_above(parent, is_op, work)
    return operator


def sizes_bytes(spans: Spans, parent: Indices) -> NDArray[np.float64] | None:
    """Returns the size of the input for each copy, and each collective's operator, range and kernels."""
    if all(detail.size_bytes is None for detail in spans.details):
        return None
    own = np.array([detail.size_bytes for detail in spans.details], np.float64)[spans.detail]
    is_sized, is_record = ~np.isnan(own), spans.named(COMMUNICATION_RECORD)
    sizes = np.where(is_record, np.nan, own)
    kernels = np.flatnonzero(spans.kind == KERNEL)
    source = nesting.nearest_above(parent, is_sized, kernels)
    sizes[kernels[source >= 0]] = own[source[source >= 0]]
    # A record and the range inside it describe the same message, so only the outer one counts.
    sized = np.flatnonzero(is_sized & (spans.kind < KERNEL))
    holder = nesting.nearest_above(parent, is_sized | spans.named(COLLECTIVE), sized)
    counts = (holder >= 0) & ~is_sized[holder]
    collectives, position = np.unique(holder[counts], return_inverse=True)
    sizes[collectives] = np.bincount(position, own[sized[counts]])
    return sizes
