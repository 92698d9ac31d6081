"""Gives each span of a trace with Python stacks the file and line of its nearest frame of model code."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from workbench.analysis import nesting
from workbench.analysis.nesting import Indices, pick
from workbench.importers.chrome_trace.frames import NO_FRAME, Frame, Origin, best_frame, parse_frames
from workbench.importers.chrome_trace.spans import KERNEL, PYTHON, Spans


def has_stacks(spans: Spans) -> bool:
    return bool((spans.kind == PYTHON).any()) or any(detail.stack for detail in spans.details)


def source_lines(spans: Spans, caller: Indices, step: NDArray[np.int32]) -> tuple[Indices, list[Frame]]:
    """Returns each span's frame as an index, or -1, and the frames. `caller` is from `links.callers`."""
    is_python = spans.kind == PYTHON
    if is_python.any():
        frames, own = parse_frames(spans.names), np.where(is_python, spans.name, -1)
    else:  # Before torch 1.11, each operator had its whole stack in its arguments.
        frames = [best_frame(detail.stack) if detail.stack else NO_FRAME for detail in spans.details]
        own = spans.detail
    origin = np.array([frame.origin for frame in (*frames, NO_FRAME)], np.int8)[own]
    holder = nesting.nearest(caller, origin == Origin.MODEL)
    for fallback in (Origin.GENERATED, Origin.FRAMEWORK):
        lacking = (holder < 0) & ~is_python & (caller >= 0 if is_python.any() else True)
        if lacking.any() and (origin == fallback).any():
            holder = np.where(lacking, nesting.nearest(caller, origin == fallback), holder)
    found = pick(own, holder).astype(np.int32)
    earlier, counterparts = _launched_before_the_recording(spans, caller, step)
    found[earlier] = found[counterparts]
    return found, frames


def _launched_before_the_recording(
    spans: Spans, caller: Indices, step: NDArray[np.int32]
) -> tuple[Indices, Indices]:
    """Pairs the GPU work that was still queued when the recording began with that of the first recorded step.

    Such work has no launch in the trace. It is paired only on a stream where its names are, one for one,
    those with which that step ends.
    """
    work = np.flatnonzero(spans.kind >= KERNEL)
    is_launched = (caller[work] >= 0) & (step[work] >= 0)
    is_earlier = (caller[work] < 0) & (step[work] < 0)
    pairs = [np.empty((2, 0), np.int32)]
    if is_launched.any():
        first = work[is_launched][spans.start_ns[caller[work[is_launched]]].argmin()]
        for lane in np.unique(spans.lane[work[is_earlier]]):
            on_stream = spans.lane[work] == lane
            recorded = work[on_stream & is_launched & (step[work] == step[first])]
            if len(recorded):
                earlier = work[on_stream & is_earlier & (work < recorded[0])]
                # The GPU may have been more than one step behind.
                counterparts = recorded[np.arange(-len(earlier), 0) % len(recorded)]
                if np.array_equal(spans.name[earlier], spans.name[counterparts]):
                    pairs.append(np.array([earlier, counterparts], np.int32))
    found = np.concatenate(pairs, axis=1)
    return found[0], found[1]
