"""Builds the `idle` table, which divides each GPU's idle time by what the host was doing.

It needs only the `events` and `steps` of one trace. docs/traces.md defines the causes.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.analysis.nesting import pick
from workbench.analysis.operators import COMMUNICATION_RECORD, STEP_MARKER, on_gpu, parent_positions
from workbench.analysis.steps import DATA_LOADING, Times, windows

CAUSES = ("queued", "compile", "data", "sync", "cpu-ops", "launch", "python", "unknown")
"""Where several apply at once, the first counts."""
_QUEUED, _COMPILE, _DATA, _SYNC, _CPU_OPS, _LAUNCH, _PYTHON, _UNKNOWN = range(len(CAUSES))
SHORT_GAP_US = 20
"""A GPU needs a few microseconds between two kernels, even when both are queued."""
_LONG_CALL_US = 100
"""No call takes this long only to queue a copy, and no operator only to make a view."""
_MOST_FRAMES = 5000
_COMPILING = re.compile(
    r" \(dynamo_timed\)$|torch/_dynamo/convert_frame\.py\(\d+\): _compile$"
    r"|triton/compiler/compiler\.py\(\d+\): compile$"
)
_WAITS = re.compile(r"^(?:cuda|cu|hip)(?:\w*Synchronize|(?:Mem)?(?:Host)?(?:Malloc|Alloc|Free)(?!\w*Async))")
_COPIES = re.compile(r"^(?:cuda|cu|hip)Memcpy")
_STEP = re.compile(f"^{STEP_MARKER}")
_COLUMNS = ["step", "device", "cause", "name", "op", "annotation", "file", "line"]
_AMOUNTS = ["idle_us", "short_gaps_us", "wait_us"]
Rows = NDArray[np.intp]


class _Events:
    """The columns of `events` as arrays."""

    def __init__(self, events: pd.DataFrame) -> None:
        self.table = events
        self.start_us = events["start_us"].to_numpy(np.float64)
        self.end_us = self.start_us + events["duration_us"].to_numpy(np.float64)
        self.parent = parent_positions(events)
        self.step = events["step"].to_numpy(np.int64, na_value=-1)
        self.on_gpu = on_gpu(events).to_numpy()
        self.name, self.names = _codes(events["name"])
        self.thread = _codes(events["thread"])[0]
        kind, kinds = _codes(events["kind"])
        # Old traces list torch's annotations, such as "Optimizer.step#SGD.step", as operators.
        is_annotation = np.array([*("#" in name for name in self.names), False])[self.name]
        is_annotation &= np.array([*(name == "op" for name in kinds), False])[kind]
        self._kind, self._kinds = np.where(is_annotation, len(kinds), kind), [*kinds, "annotation"]

    def are(self, rows: NDArray[Any], *kinds: str) -> NDArray[np.bool_]:
        return np.asarray(np.take([*(kind in kinds for kind in self._kinds), False], self._kind[rows]))

    def named(self, rows: NDArray[Any], pattern: re.Pattern[str] | str) -> NDArray[np.bool_]:
        codes, search = self.name[rows], re.compile(pattern).search
        matches = np.zeros(len(self.names) + 1, bool)
        present = np.flatnonzero(np.bincount(codes + 1)[1:])
        matches[present] = [search(self.names[code]) is not None for code in present.tolist()]
        return np.asarray(matches[codes])

    def lasting(self, rows: Rows, least_us: float) -> NDArray[np.bool_]:
        return np.asarray(self.end_us[rows] - self.start_us[rows] >= least_us)


def _codes(column: pd.Series) -> tuple[Rows, list[str]]:
    values = pd.Categorical(column)
    return values.codes.astype(np.intp), values.categories.tolist()


@dataclass(frozen=True)
class _Activity:
    """The times at which the host did one kind of thing, as spans in order that don't overlap."""

    cause: int
    start_us: Times
    end_us: Times
    owner: Rows
    """The event that tells more about each span."""

    @classmethod
    def of(cls, cause: int, events: _Events, rows: Rows) -> _Activity:
        """Where events overlap, the one that started first counts."""
        reach = np.maximum.accumulate(events.end_us[rows])
        start_us = np.maximum(events.start_us[rows], np.concatenate([[-np.inf], reach[:-1]]))
        kept = reach > start_us
        return cls(cause, start_us[kept], reach[kept], rows[kept])

    def at(self, time_us: Times) -> Rows:
        """Returns the span that holds each time, or -1. The times must be in order."""
        span = np.cumsum(np.bincount(np.searchsorted(time_us, self.start_us), minlength=len(time_us) + 1))
        span = span[:-1] - 1
        return np.where(time_us < np.append(self.end_us, -np.inf)[span], span, -1)


def idle_table(events: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """Returns the idle time of each step and GPU by cause and place. It adds up to `idle_us` in `steps`."""
    if "window_us" not in steps or not on_gpu(events).any():
        return pd.DataFrame(columns=[*_COLUMNS, *_AMOUNTS])
    arrays = _Events(events)
    work = np.flatnonzero(arrays.on_gpu)
    device, devices = _codes(events["device"].iloc[work])
    parts = [
        _of_device(arrays, work[device == devices.index(str(name))], own).assign(device=name)
        for name, own in steps.groupby("device", observed=True, sort=False)
    ]
    sums = pd.concat(parts, ignore_index=True)
    rows = pd.concat([sums, _places(arrays, sums["owner"].to_numpy())], axis=1)
    table = rows.groupby(_COLUMNS, dropna=False, sort=False, observed=True)[_AMOUNTS].sum().round(3)
    table = table[(table["idle_us"] > 0) | (table["wait_us"] > 0)].reset_index()
    return table.sort_values(["device", "step", "idle_us"], ascending=[True, True, False], ignore_index=True)


def _of_device(events: _Events, work: Rows, steps: pd.DataFrame) -> pd.DataFrame:
    """Cuts time wherever anything changes, and adds up the idle pieces by step, cause and event."""
    reach_us = np.concatenate([[-np.inf], np.maximum.accumulate(events.end_us[work])])
    next_us = np.append(events.start_us[work], np.inf)
    follower = np.flatnonzero(next_us > reach_us)
    gaps = _Activity(_QUEUED, reach_us[follower], next_us[follower], follower)
    launched_us = np.append(_launched_us(events, work), np.inf)[follower]
    launch = np.append(events.parent[work], -1)[follower]
    opens_us, closes_us = windows(events.table[["step", "start_us", "duration_us"]].iloc[work], steps)
    in_steps = _Activity(_UNKNOWN, np.minimum(opens_us, closes_us), closes_us, np.arange(len(steps)))

    host = _host_events(events, work)
    waits = _blocking_calls(events, host, work)
    activities = _activities(events, host, waits)
    edges = [times for each in (gaps, in_steps, *activities) for times in (each.start_us, each.end_us)]
    cuts_us = np.sort(np.concatenate([*edges, launched_us]))
    cuts_us = cuts_us[np.isfinite(cuts_us)]
    time_us, length_us = cuts_us[:-1], np.diff(cuts_us)
    gap, window = gaps.at(time_us), in_steps.at(time_us)
    is_idle = (gap >= 0) & (window >= 0) & (length_us > 0)
    time_us, length_us, gap, window = (values[is_idle] for values in (time_us, length_us, gap, window))

    # Only in a trace with operators or Python frames is the time between them known to be Python's.
    otherwise = _PYTHON if events.are(host, "op", "python").any() else _UNKNOWN
    cause, owner = np.full(len(time_us), otherwise), np.full(len(time_us), -1)
    for activity in reversed(activities):
        holds = (span := activity.at(time_us)) >= 0
        cause[holds] = otherwise if activity.cause == _PYTHON else activity.cause
        if activity.cause != _LAUNCH:  # Launches are many and short, so their place is the frame around them.
            owner[holds] = activity.owner[span[holds]]
    lacks_launch = ((launch < 0) & (follower < len(work)))[gap]
    cause[lacks_launch], owner[lacks_launch] = _UNKNOWN, -1
    is_queued = time_us >= launched_us[gap]
    is_short = is_queued & (gaps.end_us < np.maximum(gaps.start_us, launched_us) + SHORT_GAP_US)[gap]
    cause[is_queued], owner[is_queued] = _QUEUED, np.where(is_short, -1, launch[gap])[is_queued]

    # A blocking call is listed with its whole length, also where the GPU was busy meanwhile.
    waits = waits[~_stops_the_profiler(events, waits, work)]
    numbers = steps["step"].to_numpy(np.int64, na_value=-1)
    wait_window = pd.Index(numbers).get_indexer(pd.Index(events.step[waits]))
    waits, wait_window = waits[wait_window >= 0], wait_window[wait_window >= 0]
    shape = (len(steps), len(CAUSES), len(events.parent) + 1)
    keys = np.concatenate(
        [
            np.ravel_multi_index((window, cause, owner + 1), shape),
            np.ravel_multi_index((wait_window, np.full(len(waits), _SYNC), waits + 1), shape),
        ]
    )
    group, distinct = pd.factorize(keys)
    pieces, calls, count = group[: len(window)], group[len(window) :], len(distinct)
    window, cause, owner = np.unravel_index(distinct, shape)
    return pd.DataFrame(
        {
            "step": steps["step"].array.take(window),
            "cause": np.array(CAUSES, object)[cause],
            "owner": owner - 1,
            "idle_us": np.bincount(pieces, length_us, count),
            "short_gaps_us": np.bincount(pieces, length_us * is_short, count),
            "wait_us": np.bincount(calls, events.end_us[waits] - events.start_us[waits], count),
        }
    ).astype(dict.fromkeys(_AMOUNTS, np.float64))


def _launched_us(events: _Events, work: Rows) -> Times:
    """Returns the time from which each piece of work is known to have been launched."""
    launch = events.parent[work]
    launched_us = np.where(launch >= 0, events.end_us[launch], np.inf)
    if (launch < 0).any():
        stream = _codes(events.table["stream"].iloc[work])[0]
        is_outside_steps = (events.step[work] < 0) & bool((events.step >= 0).any())
        for on_stream in (np.flatnonzero(stream == number) for number in np.unique(stream[launch < 0])):
            # A stream runs its work in the order of the launches.
            times_us = np.minimum.accumulate(launched_us[on_stream][::-1])[::-1]
            is_backlog = np.logical_and.accumulate((launch[on_stream] < 0) & is_outside_steps[on_stream])
            times_us = np.where(launch[on_stream] < 0, times_us, launched_us[on_stream])
            launched_us[on_stream] = np.where(is_backlog, -np.inf, times_us)
    return launched_us


def _host_events(events: _Events, work: Rows) -> Rows:
    """Returns the events of the threads that feed this GPU. A thread that only copies to it doesn't count."""
    launch = events.parent[work]
    of_kernels = launch[(launch >= 0) & events.are(work, "kernel", "cuda_graph")]
    feeds = np.zeros(events.thread.max() + 2, bool)
    feeds[events.thread[of_kernels if len(of_kernels) else launch[launch >= 0]]] = True
    return np.flatnonzero(feeds[events.thread] & ~events.on_gpu)


def _blocking_calls(events: _Events, host: Rows, work: Rows) -> Rows:
    calls = host[events.are(host, "runtime")]
    pageable = events.parent[work[events.named(work, "Pageable")]]
    # Despite its name, an asynchronous copy blocks unless the host's memory is pinned.
    blocks = ~events.named(calls, "Async") | events.lasting(calls, _LONG_CALL_US) | np.isin(calls, pageable)
    return np.asarray(calls[events.named(calls, _WAITS) | (events.named(calls, _COPIES) & blocks)])


def _stops_the_profiler(events: _Events, waits: Rows, work: Rows) -> NDArray[np.bool_]:
    """The profiler waits for the GPU before it stops. That isn't the job's doing."""
    return np.asarray(events.named(waits, "DeviceSynchronize") & (waits > events.parent[work].max()))


def _activities(events: _Events, host: Rows, waits: Rows) -> list[_Activity]:
    """Returns the activities in the order of `CAUSES`."""
    calls = host[events.are(host, "op", "runtime")]
    long = host[events.lasting(host, _LONG_CALL_US)]
    launches_us = np.sort(events.start_us[events.parent[events.on_gpu & (events.parent >= 0)]])
    long_ops = long[events.are(long, "op")]
    launches_nothing = np.searchsorted(launches_us, events.start_us[long_ops]) == np.searchsorted(
        launches_us, events.end_us[long_ops], side="right"
    )
    ranges = host[events.are(host, "annotation")]
    frames = long[events.are(long, "python", "annotation")]
    return [
        _Activity.of(_COMPILE, events, long[events.named(long, _COMPILING)]),
        _Activity.of(_DATA, events, ranges[events.named(ranges, DATA_LOADING)]),
        _Activity.of(_SYNC, events, waits),
        _Activity.of(_CPU_OPS, events, long_ops[launches_nothing]),
        _Activity.of(_LAUNCH, events, calls),
        _innermost(events, frames[~events.named(frames, _STEP)]),
    ]


def _innermost(events: _Events, frames: Rows) -> _Activity:
    """Says which of the longest frames and annotations is innermost at each time."""
    frames = np.sort(frames[np.argsort(events.start_us[frames] - events.end_us[frames])[:_MOST_FRAMES]])
    times_us = np.array([events.start_us[frames], events.end_us[frames]])
    cuts_us = np.unique(times_us)
    owner = np.full(max(len(cuts_us) - 1, 0), -1)
    for frame, first, last in zip(frames.tolist(), *np.searchsorted(cuts_us, times_us).tolist(), strict=True):
        owner[first:last] = frame
    return _Activity(_PYTHON, cuts_us[:-1], cuts_us[1:], owner)


def _places(events: _Events, owners: Rows) -> pd.DataFrame:
    """Describes each event by its runtime call, its operator, its innermost annotation and its source line.

    Of nested ``aten`` operators the outermost is given, because that is the one that the user's code calls.
    """
    distinct, position = np.unique(owners, return_inverse=True)
    is_aten = np.array([*(name.startswith("aten::") for name in events.names), False])
    is_skipped = np.array(
        [*(name.startswith((STEP_MARKER, COMMUNICATION_RECORD)) for name in events.names), True]
    )
    op, annotation = np.full((2, len(distinct)), -1)
    climbing = np.flatnonzero(distinct >= 0)
    row: NDArray[Any] = distinct[climbing]
    while len(climbing):
        name = events.name[row]
        is_outer = (op[climbing] < 0) | (is_aten[name] & is_aten[op[climbing]])
        is_op = events.are(row, "op") & ~is_skipped[name] & is_outer
        is_annotation = events.are(row, "annotation") & ~is_skipped[name] & (annotation[climbing] < 0)
        op[climbing[is_op]], annotation[climbing[is_annotation]] = name[is_op], name[is_annotation]
        row = events.parent[row]
        climbing, row = climbing[row >= 0], row[row >= 0]
    call = np.where(events.are(distinct, "runtime"), pick(events.name, distinct), -1)
    names = np.array([*events.names, None], object)
    source = {
        column: events.table[column].array.take(owners, allow_fill=True) if column in events.table else None
        for column in ("file", "line")
    }
    texts = {"name": call, "op": op, "annotation": annotation}
    return pd.DataFrame({**{column: names[codes[position]] for column, codes in texts.items()}, **source})
