"""Links each span of a trace to its caller, launch, step and module."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.analysis import nesting
from workbench.analysis.nesting import Indices, pick
from workbench.analysis.operators import STEP_MARKER
from workbench.importers.chrome_trace import limits
from workbench.importers.chrome_trace.spans import ANNOTATION, KERNEL, OP, PYTHON, RUNTIME, Spans

_STEP = re.compile(STEP_MARKER + r"(\d{1,9})")
_MODULE = "nn.Module: "
_BACKWARD = "autograd::engine::evaluate_function"


@dataclass(frozen=True)
class Tree:
    parent: Indices
    """The index of each span's caller. For a GPU event, this is the call that launched it."""
    self_ns: NDArray[np.int64]


def call_tree(spans: Spans) -> Tree:
    times, on_host, is_python = (spans.start_ns, spans.end_ns), spans.kind < KERNEL, spans.kind == PYTHON
    # Python frames aren't subtracted from an operator's self time, so it doesn't depend on `with_stack`.
    parent = nesting.parents(spans.lane, *times, on_host & ~is_python)
    self_ns = nesting.self_times(parent, *times)
    if is_python.any():
        parent = nesting.parents(spans.lane, *times, on_host)
        self_ns[is_python] = nesting.self_times(parent, *times)[is_python]
    if nesting.depths(parent).max() > limits.CALL_DEPTH:
        raise limits.exceeded(f"its calls are nested more than {limits.CALL_DEPTH:,} deep")
    _link_launches(spans, parent)
    return Tree(parent, self_ns)


def _link_launches(spans: Spans, parent: Indices) -> None:
    is_runtime, is_caller = spans.kind == RUNTIME, np.isin(spans.kind, (OP, ANNOTATION))
    # With times in whole microseconds, a launch often lies on the boundary between two operators. Its
    # external id says which one it belongs to.
    calls = np.flatnonzero(is_runtime & (spans.start_ns == spans.end_ns))
    owner = _lookup(spans.external_id, is_caller, calls)
    holds = (spans.start_ns[owner] <= spans.start_ns[calls]) & (spans.end_ns[calls] <= spans.end_ns[owner])
    holds &= (owner >= 0) & (spans.lane[owner] == spans.lane[calls])
    parent[calls[holds]] = owner[holds]

    work = np.flatnonzero(spans.kind >= KERNEL)
    launch = _lookup(spans.correlation, is_runtime, work)
    # When there is no external id, some torch releases write the correlation id in its place. That can match
    # an unrelated operator.
    owner = _lookup(spans.external_id, is_caller, work)
    is_real = (spans.external_id[work] != spans.correlation[work]) & (
        spans.start_ns[owner] <= spans.start_ns[work]
    )
    parent[work] = np.where(launch >= 0, launch, np.where(is_real, owner, -1))


def _lookup(
    ids: NDArray[np.int64], among: NDArray[np.bool_], asking: NDArray[Any], least: int = 1
) -> Indices:
    """Finds, for each span in `asking`, the first span that `among` selects and that has the same id."""
    chosen = np.flatnonzero(among & (ids >= least))
    if not len(chosen):
        return np.full(len(asking), -1, np.int32)
    known, first = np.unique(ids[chosen], return_index=True)
    place = np.minimum(np.searchsorted(known, ids[asking]), len(known) - 1)
    return np.where(known[place] == ids[asking], chosen[first[place]], -1).astype(np.int32)


def steps(spans: Spans, parent: Indices) -> NDArray[np.int32]:
    """Returns the step in which each span started, on any thread.

    GPU work belongs to the step that launched it.
    """
    numbers = np.array([int(m[1]) if (m := _STEP.fullmatch(name)) else -1 for name in spans.names], np.int32)
    markers = np.flatnonzero((numbers[spans.name] >= 0) & (spans.kind == ANNOTATION))
    if not len(markers):
        return np.full(len(parent), -1, np.int32)
    time_ns = np.where((spans.kind >= KERNEL) & (parent >= 0), spans.start_ns[parent], spans.start_ns)
    latest = pick(markers, np.searchsorted(spans.start_ns[markers], time_ns, side="right") - 1)
    number = np.full(len(parent), -1, np.int32)
    number[markers] = _distinct(numbers[spans.name[markers]], spans.start_ns[markers], spans.end_ns[markers])
    step = np.where((latest >= 0) & (time_ns <= spans.end_ns[latest]), number[latest], -1)
    step[markers] = number[markers]
    # Launches are numbered in order, so work with a lower number was queued before the recording began.
    if len(launches := spans.correlation[(spans.kind == RUNTIME) & (spans.correlation > 0)]):
        is_earlier = (spans.correlation > 0) & (spans.correlation < launches.min())
        step[(spans.kind >= KERNEL) & (parent < 0) & is_earlier] = -1
    return step.astype(np.int32)


def _distinct(numbers: NDArray[Any], start_ns: NDArray[Any], end_ns: NDArray[Any]) -> list[int]:
    """Makes step numbers unique.

    A marker that repeats the number of a finished step starts a new step, which gets the next unused number.
    """
    latest: dict[int, tuple[int, int]] = {}
    free, found = itertools.count(int(numbers.max()) + 1), []
    for number, start, end in zip(numbers.tolist(), start_ns.tolist(), end_ns.tolist(), strict=True):
        given, until = latest.get(number, (number, start + 1))
        latest[number] = (given, max(until, end)) if start < until else (next(free), end)
        found.append(latest[number][0])
    return found


def backward_roots(spans: Spans, parent: Indices) -> Indices:
    """Returns, for each span, the enclosing span in which autograd evaluates a backward node."""
    return nesting.nearest(parent, spans.named(_BACKWARD))


def modules(spans: Spans, parent: Indices, backward: Indices) -> tuple[NDArray[Any], list[str]]:
    """Returns each span's module as an index, and the module paths, which are made of class names.

    Only a trace with Python stacks has modules.
    """
    is_module = spans.named(_MODULE) & (spans.kind == PYTHON)
    if not is_module.any():
        return np.full(len(parent), -1, np.int32), []
    lane, is_op = spans.lane.copy(), spans.kind == OP
    if ("0", "0") in spans.lanes and is_op.any():  # Some torch releases give Python frames no thread.
        lane[is_module & (lane == spans.lanes.index(("0", "0")))] = np.bincount(lane[is_op]).argmax()
    members = is_module | ((spans.kind != PYTHON) & (spans.kind < KERNEL))
    above = np.where(members, nesting.parents(lane, spans.start_ns, spans.end_ns, members), parent)
    holder = nesting.nearest(above, is_module)

    paths: dict[str, int] = {}
    texts, number = {-1: ""}, np.full(len(parent), -1, np.int32)
    for span in np.flatnonzero(is_module).tolist():
        outer = texts.get(int(holder[above[span]]) if above[span] >= 0 else -1, "")
        texts[span] = f"{outer}.{spans.names[spans.name[span]].removeprefix(_MODULE)}".lstrip(".")
        number[span] = paths.setdefault(texts[span], len(paths))
    module = pick(number, holder)

    # A backward node gets its module from the last forward operator with the same sequence number.
    later = np.flatnonzero((backward >= 0) & (module < 0))
    last = len(parent) - 1
    flipped = _lookup(spans.sequence[::-1], (is_op & (backward < 0))[::-1], last - backward[later], least=0)
    module[later] = pick(module[::-1], flipped)
    return module, list(paths)
