"""Parses one trace file into rows of the `events` table."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from workbench.analysis import nesting
from workbench.analysis.nesting import pick
from workbench.errors import WorkbenchError
from workbench.importers.chrome_trace import collectives, links, source_lines
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.event import Mark
from workbench.importers.chrome_trace.limits import UnreadableError
from workbench.importers.chrome_trace.scanner import Scanner
from workbench.importers.chrome_trace.spans import KERNEL, KINDS, Spans, collect
from workbench.importers.files import utf8_chunks


class NotATraceError(WorkbenchError):
    """Raised for a file from which no events can be read."""


@dataclass(frozen=True)
class Trace:
    events: pd.DataFrame
    """The `events` table, with categorical text columns and without `backend` and `rank_id`.

    An event's number is its position.
    """
    metadata: dict[str, Any]
    damage: Damage
    first_ns: int
    """The time of the first event on the file's own clock. `start_us` counts from it."""


def read_trace(path: Path, keep: Callable[[bytes], object] = lambda chunk: None) -> Trace:
    """Reads a trace file, and passes a valid copy of it to `keep` in chunks."""
    damage = Damage()
    try:
        return parse_trace(utf8_chunks(path, functools.partial(setattr, damage, "bad_stream")), damage, keep)
    except OSError as error:
        raise WorkbenchError(f"Can't import {path}: {error.strerror or error}.") from error
    except UnreadableError as error:
        raise NotATraceError(f"Can't import {path}: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Returns a whole trace as Python objects, repairing it if necessary."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (msgspec.MsgspecError, UnicodeError):
        copy = bytearray()
        read_trace(path, copy.extend)
        return msgspec.json.decode(copy, type=dict[str, Any])


def parse_trace(
    chunks: Iterator[bytes], damage: Damage, keep: Callable[[bytes], object] = lambda chunk: None
) -> Trace:
    scanner = Scanner(chunks, damage, keep)
    spans = collect(scanner.batches(), damage)
    return Trace(_events(spans), scanner.metadata, damage, int(spans.start_ns[0]))


def _events(spans: Spans) -> pd.DataFrame:
    tree = links.call_tree(spans)
    parent, on_gpu = tree.parent, spans.kind >= KERNEL
    is_cpu_kernel = np.array([mark is not None and mark.is_kernel for mark in spans.marks])[spans.mark]
    operator, step = collectives.launching_operators(spans, parent), links.steps(spans, parent)
    columns = {
        "event": np.arange(len(parent), dtype=np.int32),
        "parent": _counts(parent),
        "kind": _texts(np.where(is_cpu_kernel, KERNEL, spans.kind), KINDS),
        "name": _texts(spans.name, spans.names),
        "start_us": (spans.start_ns - spans.start_ns[0]) / 1000,
        "duration_us": (spans.end_ns - spans.start_ns) / 1000,
        "self_us": tree.self_ns / 1000,
        "step": _counts(step),
        "op": _texts(np.where(on_gpu, pick(spans.name, operator), -1), spans.names),
        **_places(spans, on_gpu),
        **(_marked(spans, parent) if len(spans.marks) > 1 else _unmarked(spans, parent, step)),
    }
    if (size_bytes := collectives.sizes_bytes(spans, parent)) is not None:
        columns["size_bytes"] = size_bytes
    return pd.DataFrame(columns, copy=False)


def _places(spans: Spans, on_gpu: NDArray[np.bool_]) -> dict[str, Any]:
    processes = {spans.lanes[lane][0] for lane in np.unique(spans.lane[~on_gpu])}
    threads = [tid if len(processes) == 1 else f"{pid}:{tid}" for pid, tid in spans.lanes]
    devices = [f"cuda:{pid}" if pid.isdecimal() else "cuda" for pid, _ in spans.lanes]
    streams = [tid.removeprefix("stream ") for _, tid in spans.lanes]
    return {
        "device": _texts(np.where(on_gpu, spans.lane, len(devices)), [*devices, "cpu"]),
        "thread": _texts(np.where(on_gpu, -1, spans.lane), threads),
        "stream": _texts(np.where(on_gpu, spans.lane, -1), streams),
    }


def _marked(spans: Spans, parent: nesting.Indices) -> dict[str, Any]:
    mark = pick(spans.mark, nesting.nearest(parent, spans.mark > 0), missing=0)
    marks = [known or Mark() for known in spans.marks]
    texts = ("subgraph", "phase", "nodes", "module", "file")
    return {
        **{name: _texts(mark, [getattr(known, name) for known in marks]) for name in texts},
        "line": _counts(np.array([-1 if known.line is None else known.line for known in marks])[mark]),
        "calls": np.array([known.calls for known in marks], np.int32)[mark],
    }


def _unmarked(spans: Spans, parent: nesting.Indices, step: NDArray[np.int32]) -> dict[str, Any]:
    backward = links.backward_roots(spans, parent)
    columns: dict[str, Any] = {
        "phase": _texts(np.where(backward >= 0, 0, -1), ["backward"]),
        "module": _texts(np.full(len(parent), -1, np.int32), []),
        "calls": np.ones(len(parent), np.int32),
    }
    if source_lines.has_stacks(spans):
        caller = links.callers(spans, parent, backward)
        frame, frames = source_lines.source_lines(spans, caller, step)
        columns["module"] = _texts(*links.modules(spans, caller))
        columns["file"] = _texts(frame, [known.file for known in frames])
        columns["line"] = _counts(np.array([*(known.line for known in frames), -1], np.int32)[frame])
    return columns


def _counts(values: NDArray[Any]) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(values, values < 0)


def _texts(indices: NDArray[Any], texts: Sequence[str | None]) -> pd.Categorical:
    """Returns ``texts[index]`` for each index, and a missing value for -1."""
    codes, distinct = pd.factorize(np.array([*texts, None], dtype=object))
    return pd.Categorical.from_codes(codes.astype(np.int32)[indices], pd.Index(distinct))
