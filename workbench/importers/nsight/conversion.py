"""Writes one process of an export as the Chrome trace that the PyTorch profiler would have written."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from workbench.analysis.steps import COMMUNICATION
from workbench.importers.nsight import export as tables
from workbench.importers.nsight.export import Export, Process, thread_of
from workbench.importers.nsight.nvtx import Ranges

REPLAY = "CUDA graph replay"
_Event = dict[str, Any]
_BATCH = 4096
_YEAR_2000_NS = 946_684_800 * 10**9
_API_VERSION = re.compile(r"(_pt(sz|ds))?(_v\d{4,})?$")
_LAUNCH = re.compile("Launch|Memcpy|Memset")
_WRAPPER = re.compile(r"(device_)?kernel\d?", re.IGNORECASE)
"""CUTLASS gives all its kernels such a name, and tells them apart by a template argument."""

# These are CUPTI's numbers, in the words of the PyTorch profiler.
_DIRECTIONS = dict(enumerate("HtoD DtoH HtoA AtoH AtoA AtoD DtoA DtoD HtoH PtoP HtoD DtoH DtoD".split(), 1))  # noqa: SIM905
_MEMORY = dict(
    enumerate(("Pageable", "Pinned", "Device", "Array", "Managed", "Device Static", "Managed Static"))
)


class Conversion:
    def __init__(self, export: Export, process: Process) -> None:
        self._export, self._process = export, process
        self.ranges = Ranges(export, process)
        self._streams: set[tuple[int, int]] = set()

    def chunks(self) -> Iterator[bytes]:
        """Yields the text of the trace. Its times count from the export's first event."""
        yield msgspec.json.encode(self._metadata())[:-1] + b',"traceEvents":[\n'
        events = itertools.chain(self._nvtx(), self._calls(), self._gpu_work(), self._lane_names())
        separator = b""
        while batch := list(itertools.islice(events, _BATCH)):
            yield separator + msgspec.json.encode(batch)[1:-1]
            separator = b",\n"
        yield b"\n]}"

    def _metadata(self) -> dict[str, Any]:
        export = self._export
        is_utc = export.first_ns > _YEAR_2000_NS  # This is so after `nsys export --ts-normalize=true`.
        base_ns = export.first_ns if is_utc else export.first_ns + export.start_utc_ns()
        return {
            "schemaVersion": 1,
            "displayTimeUnit": "ns",
            "baseTimeNanoseconds": base_ns if abs(base_ns) < 2**62 else 0,
            "deviceProperties": [{"name": name} for name in export.gpu_names()],
            "nsight_systems_version": export.version() or "unknown",
        }

    def _span(
        self, category: str, name: str, lane: tuple[int, Any], start: int, end: int, args: Any
    ) -> _Event:
        return {
            "ph": "X",
            "cat": category,
            "name": name,
            "pid": lane[0],
            "tid": lane[1],
            "ts": (start - self._export.first_ns) / 1000,
            "dur": (end - start) / 1000,
            "args": args,
        }

    def _nvtx(self) -> Iterator[_Event]:
        pid = self._process.pid
        for each, lane, args in self.ranges.placed():
            category = "cpu_op" if each.is_operator else "user_annotation"
            yield self._span(category, each.name, (pid, lane), each.start_ns, each.end_ns, args)

    def _calls(self) -> Iterator[_Event]:
        @functools.cache
        def described(name_id: int) -> tuple[str, str, bool]:
            name = _API_VERSION.sub("", self._export.name(name_id))
            return (
                "cuda_runtime" if name.startswith("cuda") else "cuda_driver",
                name,
                bool(_LAUNCH.search(name)),
            )

        pid = self._process.pid
        for start, end, thread, correlation, name_id in self._export.rows(tables.CALLS, self._process):
            category, name, is_launch = described(name_id)
            args = {"correlation": correlation or 0}
            yield (call := self._span(category, name, (pid, thread_of(thread)), start, end, args))
            if is_launch and correlation:
                yield _arrow("s", call, correlation)

    def _gpu_work(self) -> Iterator[_Event]:
        kinds = {
            tables.KERNELS: functools.lru_cache(2**16)(self._kernel),
            tables.COPIES: _copy,
            tables.MEMSETS: _memset,
            tables.REPLAYS: _replay,
        }
        for table, describe in kinds.items():
            for start, end, device, stream, correlation, owner, *rest in self._export.rows(
                table, self._process
            ):
                category, name, details = describe(*rest)  # type: ignore[operator]
                correlation = 0 if owner is None else correlation or 0
                self._streams.add(lane := (device, stream))
                args = {"device": device, "stream": stream, "correlation": correlation, **details}
                yield (work := self._span(category, name, lane, start, end, args))
                if correlation:
                    yield {**_arrow("f", work, correlation), "bp": "e"}

    def _kernel(self, short_id: int, full_id: int | None, *sizes: int | None) -> tuple[str, str, _Event]:
        short = self._export.name(short_id)
        full = self._export.strings.get(full_id, short) if full_id is not None else short
        says_too_little = _WRAPPER.fullmatch(short) or (
            COMMUNICATION.search(full) and not COMMUNICATION.search(short)
        )
        name = full if says_too_little else short
        details: _Event = {} if name == full else {"full name": full}
        if None not in sizes:
            details |= {"grid": sizes[:3], "block": sizes[3:]}
        return "kernel", name, details

    def _lane_names(self) -> Iterator[_Event]:
        def named(what: str, pid: int, tid: int, name: str) -> _Event:
            return {"ph": "M", "name": what, "pid": pid, "tid": tid, "ts": 0, "args": {"name": name}}

        yield named("process_name", self._process.pid, 0, "CPU")
        for device in sorted({device for device, _ in self._streams}):
            yield named("process_name", device, 0, f"GPU {device}")
        for device, stream in sorted(self._streams):
            yield named("thread_name", device, stream, f"stream {stream}")


def _arrow(end: str, span: _Event, correlation: int) -> _Event:
    """Returns one end of the arrow that Perfetto draws from a launch to its work."""
    place = {"pid": span["pid"], "tid": span["tid"], "ts": span["ts"]}
    return {"ph": end, "cat": "ac2g", "name": "ac2g", "id": correlation, **place}


def _copy(size_bytes: int, direction: int, source: int, target: int) -> tuple[str, str, _Event]:
    memories = f"{_MEMORY.get(source, 'Unknown')} -> {_MEMORY.get(target, 'Unknown')}"
    return "gpu_memcpy", f"Memcpy {_DIRECTIONS.get(direction, 'Unknown')} ({memories})", {"bytes": size_bytes}


def _memset(size_bytes: int, memory: int) -> tuple[str, str, _Event]:
    return "gpu_memset", f"Memset ({_MEMORY.get(memory, 'Unknown')})", {"bytes": size_bytes}


def _replay(graph_id: int) -> tuple[str, str, _Event]:
    return "kernel", f"{REPLAY} (graph {graph_id})", {"graph id": graph_id}
