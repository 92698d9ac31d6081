"""Collects the timed events of a trace into columns of numbers, storing each distinct string once."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from workbench.analysis.operators import STEP_MARKER
from workbench.importers.chrome_trace import limits
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.details import Detail, Details
from workbench.importers.chrome_trace.event import Event, Mark

KINDS = ("annotation", "python", "op", "runtime", "kernel", "memcpy", "memset")
"""If two spans have the same start and end, the one whose kind comes first here encloses the other."""
ANNOTATION, PYTHON, OP, RUNTIME, KERNEL, MEMCPY, MEMSET = range(len(KINDS))

_NO_WORK = -1
_CATEGORIES = {
    "user_annotation": ANNOTATION,
    **dict.fromkeys(("python", "python_function"), PYTHON),
    **dict.fromkeys(("runtime", "cuda_runtime", "cuda_driver", "xpu_runtime", "xpu_driver"), RUNTIME),
    "kernel": KERNEL,
    **dict.fromkeys(("memcpy", "gpu_memcpy"), MEMCPY),
    **dict.fromkeys(("memset", "gpu_memset"), MEMSET),
    # Not work: the profiler's own span and overhead, waits, and annotations repeated on a GPU stream.
    **dict.fromkeys(
        ("trace", "overhead", "cuda_sync", "gpu_user_annotation", "cuda_profiler_range"), _NO_WORK
    ),
}
_LEGACY_GPU = "CUDA functions"
_LONGEST_US = 1e15
"""Together with the bounds on start times, this limit keeps nanoseconds within 64 bits."""


class _Numbering(dict[Hashable, int]):
    def __missing__(self, key: Hashable) -> int:
        number = self[key] = len(self)
        return number

    def of(self, *fields: Sequence[Hashable]) -> NDArray[np.int32]:
        """Numbers the values of one field, or the tuples of several."""
        keys = fields[0] if len(fields) == 1 else zip(*fields, strict=True)
        return np.fromiter(map(self.__getitem__, keys), np.int32, len(fields[0]))


@dataclass
class Spans:
    """The spans in order of time, whatever their order in the file.

    `name`, `lane` and `mark` are indices into `names`, `lanes` and `marks`.
    """

    kind: NDArray[np.int8]
    name: NDArray[np.int32]
    lane: NDArray[np.int32]
    mark: NDArray[np.int32]
    start_ns: NDArray[np.int64]
    end_ns: NDArray[np.int64]
    correlation: NDArray[np.int64]
    external_id: NDArray[np.int64]
    sequence: NDArray[np.int64]
    names: list[str]
    lanes: list[tuple[str, str]]
    """Each lane is a process and a thread, or a device and a stream."""
    marks: list[Mark | None]
    detail: NDArray[np.int32]
    details: list[Detail]

    def named(self, *prefixes: str) -> NDArray[np.bool_]:
        return np.array([name.startswith(prefixes) for name in self.names])[self.name]


def collect(batches: Iterable[list[Event]], damage: Damage) -> Spans:
    names, sources, marks = _Numbering(), _Numbering(), _Numbering({None: 0})
    parts: defaultdict[str, list[NDArray[Any]]] = defaultdict(list)
    begun: defaultdict[object, list[Event]] = defaultdict(list)
    count, details = 0, Details()
    for batch in filter(None, batches):
        events = [event for event in batch if event.ph == "X"]
        if len(events) < len(batch) and (halves := [event for event in batch if event.ph in {"B", "E"}]):
            events += _paired(halves, begun, damage)
        if (count := count + len(events)) > limits.EVENTS:
            raise limits.exceeded(f"it has more than {limits.EVENTS:,} events")
        own_marks = [event.args.mark for event in events]
        columns = {
            "name": names.of([event.name for event in events]),
            "source": sources.of([e.cat for e in events], [e.pid for e in events], [e.tid for e in events]),
            "mark": marks.of(own_marks) if any(own_marks) else np.zeros(len(events), np.int32),
            **_numbers(events),
        }
        columns["detail"] = details.of(events, columns["name"], names)
        for key, column in columns.items():
            parts[key].append(column)
    damage.dropped += sum(map(len, begun.values()))
    if not count:
        raise _nothing_timed(damage)
    merged = {key: np.concatenate(parts.pop(key)) for key in list(parts)}
    spans = _ordered(merged, list(names), list(sources), list(marks), damage)
    spans.details = list(details.numbers)
    return spans


def _paired(halves: list[Event], begun: defaultdict[object, list[Event]], damage: Damage) -> list[Event]:
    whole = []
    for event in halves:
        stack = begun[str(event.pid), str(event.tid)]
        if event.ph == "B":
            stack.append(event)
        elif stack:
            whole.append(msgspec.structs.replace(stack[-1], dur=event.ts - stack.pop().ts))
        else:
            damage.dropped += 1
    return whole


def _numbers(events: Sequence[Event]) -> dict[str, NDArray[Any]]:
    def column(values: list[Any], code: str = "q") -> NDArray[Any]:
        return np.frombuffer(struct.pack(f"{len(values)}{code}", *values), code)

    # Comprehensions and `struct` take less than half the time of `attrgetter` and `np.fromiter`.
    args = [event.args for event in events]
    start_us = column([event.ts for event in events], "d")
    duration_us = column([event.dur for event in events], "d")
    timed = (start_us > -_LONGEST_US) & (start_us < 4 * _LONGEST_US)
    timed &= (duration_us >= 0) & (duration_us < _LONGEST_US)
    start_ns = _nanoseconds(np.where(timed, start_us, 0))
    return {
        "timed": timed,
        "start_ns": start_ns,
        "end_ns": start_ns + _nanoseconds(np.where(timed, duration_us, 0)),
        "correlation": column([each.correlation for each in args]),
        "external_id": np.maximum(
            column([each.external_id for each in args]), column([each.old_external_id for each in args])
        ),
        "sequence": column([each.sequence for each in args]),
    }


def _nanoseconds(time_us: NDArray[np.float64]) -> NDArray[np.int64]:
    """Converts the whole part and the fraction separately, as a float can't hold the product exactly."""
    whole = np.floor(time_us)
    return whole.astype(np.int64) * 1000 + np.rint((time_us - whole) * 1000).astype(np.int64)


def _ordered(
    columns: dict[str, NDArray[Any]], names: list[Any], sources: list[Any], marks: list[Any], damage: Damage
) -> Spans:
    # Sorting makes the numbering independent of the file's order. One thread may appear as both 7 and "7".
    lanes = sorted({(str(pid), str(tid)) for _, pid, tid in sources})
    lane_numbers = {lane: number for number, lane in enumerate(lanes)}
    by_name = sorted(range(len(names)), key=names.__getitem__)
    source = columns.pop("source")
    columns["lane"] = np.array([lane_numbers[str(pid), str(tid)] for _, pid, tid in sources], np.int32)[
        source
    ]
    kind = columns["kind"] = np.array([_kind(category, pid) for category, pid, _ in sources], np.int8)[source]
    is_marker = np.array([name.startswith(STEP_MARKER) for name in names])[columns["name"]]
    kind[is_marker & (kind == OP)] = ANNOTATION
    columns["name"] = np.argsort(by_name).astype(np.int32)[columns["name"]]

    timed, is_work = columns.pop("timed"), kind != _NO_WORK
    damage.dropped += int((is_work & ~timed).sum())
    keys = [columns[key] for key in ("lane", "name", "correlation", "external_id", "kind")]
    order = np.lexsort([*keys, -columns["end_ns"], columns["start_ns"]])
    del keys
    order = order[(timed & is_work)[order]]
    if not len(order):
        raise _nothing_timed(damage)
    ordered = {key: columns.pop(key)[order] for key in list(columns)}
    return Spans(**ordered, names=[names[number] for number in by_name], lanes=lanes, marks=marks, details=[])


def _kind(category: str, pid: object) -> int:
    return KERNEL if pid == _LEGACY_GPU else _CATEGORIES.get(category.lower(), OP)


def _nothing_timed(damage: Damage) -> Exception:
    if damage.cut is not None:
        return limits.UnreadableError(
            f"{damage.bad_stream or damage.cut}, before the first whole timed event."
        )
    return limits.UnreadableError("it isn't a profiler trace, or an empty one: it holds no timed events.")
