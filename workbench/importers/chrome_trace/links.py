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
_OLD_BACKWARD = re.compile(r"\wBackward\d*$")
_RUN_BACKWARD = "<built-in method run_backward "
_FIRST_GRADIENT = "): _make_grads;"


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


def _lookup(ids: NDArray[np.int64], among: NDArray[np.bool_], asking: NDArray[Any]) -> Indices:
    """Finds, for each span in `asking`, the first span that `among` selects and that has the same id."""
    chosen = np.flatnonzero(among & (ids > 0))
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


def callers(spans: Spans, parent: Indices, backward: Indices) -> Indices:
    """Returns the span from which each span takes its module and its source line, if it has none itself.

    That is its parent, except for a backward node, which leads to its forward operator. A node without one,
    such as ``AccumulateGrad``, leads to the call of ``backward()``, which on a GPU is in another thread.
    """
    caller = _with_stray_frames(spans, parent)
    if not (backward >= 0).any():  # Before torch 1.10, only its name marks a backward node.
        is_node = np.array([bool(_OLD_BACKWARD.search(name)) for name in spans.names])[spans.name]
        backward = nesting.nearest(parent, is_node & (spans.kind == OP))
    nodes = np.flatnonzero(backward == np.arange(len(parent)))
    is_forward = (spans.kind == OP) & (spans.sequence >= 0)
    is_forward[nodes] = False
    is_forward &= ~((backward >= 0) & (spans.sequence == spans.sequence[backward]) & (parent == backward))
    # Each thread counts its own sequence numbers. A reentrant checkpoint runs its forward again inside a
    # backward node, and then nests the nodes of that forward in the same one.
    outside = _latest_before(spans.sequence, is_forward & (backward < 0), nodes)
    inside = _latest_before(spans.sequence, is_forward & (backward >= 0), nodes)
    is_nested = pick(backward, parent[nodes]) >= 0
    forward = np.where((inside >= 0) & (is_nested | (outside < 0)), inside, outside)

    caller[nodes[forward >= 0]] = forward[forward >= 0]
    # Autograd's own thread also runs callbacks outside any node, such as DDP's last ones.
    is_autograd_thread = np.zeros(len(spans.lanes), bool)
    is_autograd_thread[spans.lane[nodes[parent[nodes] < 0]]] = True
    roots = np.flatnonzero((caller < 0) & (spans.kind < KERNEL) & is_autograd_thread[spans.lane])
    caller[roots] = _backward_calls(spans, roots, backward)
    return caller


def _backward_calls(spans: Spans, asking: NDArray[Any], backward: Indices) -> NDArray[Any]:
    """Finds the call of ``backward()`` in which another thread waited while each span in `asking` began."""
    is_python = spans.kind == PYTHON
    if is_python.any():
        candidates = np.flatnonzero(is_python & spans.named(_RUN_BACKWARD) & (backward < 0))
    else:  # The last operator before autograd's thread starts makes the first gradient.
        candidates = np.flatnonzero(np.array([bool(each.stack) for each in spans.details])[spans.detail])
    if not len(candidates):
        return np.full(len(asking), -1)
    call = pick(candidates, np.searchsorted(candidates, asking) - 1)
    if is_python.any():
        waits = spans.end_ns[call] >= spans.start_ns[asking]
    else:
        waits = np.array([_FIRST_GRADIENT in each.stack for each in spans.details])[spans.detail[call]]
    return np.where(waits & (spans.lane[call] != spans.lane[asking]), call, -1)


def _with_stray_frames(spans: Spans, parent: Indices) -> Indices:
    """Returns a copy of `parent`. Some torch releases give Python frames no thread, so they are put in."""
    is_python, is_op = spans.kind == PYTHON, spans.kind == OP
    if ("0", "0") not in spans.lanes or not is_op.any():
        return parent.copy()
    main = np.bincount(spans.lane[is_op]).argmax()
    if (is_python & (spans.lane == main)).any():
        return parent.copy()
    lane = np.where(is_python & (spans.lane == spans.lanes.index(("0", "0"))), main, spans.lane)
    on_host = spans.kind < KERNEL
    return np.where(on_host, nesting.parents(lane, spans.start_ns, spans.end_ns, on_host), parent)


def _latest_before(ids: NDArray[np.int64], among: NDArray[np.bool_], asking: NDArray[Any]) -> Indices:
    """Finds, for each span in `asking`, the last earlier span that `among` selects and that has its id."""
    chosen = np.flatnonzero(among)
    if not len(chosen):
        return np.full(len(asking), -1, np.int32)
    known, rank = np.unique(ids[chosen], return_inverse=True)
    keys = np.sort(rank * len(ids) + chosen)
    place = np.searchsorted(keys, np.searchsorted(known, ids[asking]) * len(ids) + asking) - 1
    found = keys[place] % len(ids)
    return np.where((place >= 0) & (ids[found] == ids[asking]), found, -1).astype(np.int32)


def modules(spans: Spans, caller: Indices) -> tuple[NDArray[Any], list[str]]:
    """Returns each span's module as an index, and the module paths, which are made of class names."""
    is_module = spans.named(_MODULE) & (spans.kind == PYTHON)
    holder = nesting.nearest(caller, is_module)
    members = np.flatnonzero(is_module)
    # A module that a checkpoint runs again has the path that it had in the forward.
    outers = pick(holder, caller[members]).tolist()
    paths: dict[str, int] = {}
    texts, number = {-1: ""}, np.full(len(caller), -1, np.int32)
    for span, outer, name in zip(members.tolist(), outers, spans.name[members].tolist(), strict=True):
        own, around = spans.names[name].removeprefix(_MODULE), texts.get(outer, "").split(".")
        around = around[: around.index(own)] if own in around else around
        texts[span] = ".".join([*around, own]).lstrip(".")
        number[span] = paths.setdefault(texts[span], len(paths))
    return pick(number, holder), list(paths)
