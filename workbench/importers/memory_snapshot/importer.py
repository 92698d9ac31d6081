"""``import_snapshot``: stores a file from ``torch.cuda.memory._dump_snapshot`` as a run."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.errors import WorkbenchError
from workbench.importers import BACKEND, duplicates, files
from workbench.importers.memory_snapshot.allocator import Device, devices_of
from workbench.record import schema
from workbench.record.schema import Finding
from workbench.record.store import StorePath, locate, require_writable
from workbench.record.writer import all_or_nothing
from workbench.units import counted, size

_FRAGMENTED = 0.1
_MOST_FAILURES = 5
_EXPANDABLE = "The free memory is fragmented. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."


class _PlainUnpickler(pickle.Unpickler):
    """Refuses to look up any class or function, which is the only way in which a pickle can run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(
            f"it refers to {module}.{name}. A snapshot is plain data, so nothing was run"
        )


def import_files(snapshots: Sequence[Path], origin: Path, *, name: str, store: StorePath) -> Path:
    """Stores a snapshot as a run, and returns the run's folder. Nothing in the pickle is executed."""
    if list(snapshots) != [origin]:
        raise WorkbenchError(f"Can't import {origin}: no file in it is a memory snapshot.")
    path, root = origin, locate(store)
    require_writable(root)
    digest = duplicates.digest_of([path])
    if stored := duplicates.stored_already(root, name, digest):
        return stored
    devices = _read(path)
    fullest = max(devices, key=lambda device: (device.peak_bytes or 0, device.reserved_bytes))
    timelines = [d.history.rows().assign(device=d.name) for d in devices if d.history is not None]
    memory = pd.concat(timelines, ignore_index=True) if timelines else pd.DataFrame()
    total = {"backend": BACKEND, "status": "ok", "basis": "snapshot", "peak_bytes": fullest.peak_bytes}
    found = schema.by_severity(finding for device in devices for finding in _findings(device))
    tables = {
        "memory": schema.conform("memory", memory.assign(backend=BACKEND, source="measured", rank_id=0)),
        "segments": schema.make_table("segments", (row for device in devices for row in device.segments)),
        "totals": schema.make_table("totals", [total]),
        "findings": schema.findings_table(found),
    }
    meta = {
        "status": "complete",
        "imported": "snapshot",
        duplicates.DIGEST: digest,
        "backends": [BACKEND],
        "device": ", ".join(device.name for device in devices),
        "peak_bytes": {device.name: device.peak_bytes for device in devices},
        "headline": _headline(fullest, sum(len(device.failures) for device in devices)),
        **dict.fromkeys(("device_name", "world_size")),
        "versions": {},
        "options": {},
    }
    with all_or_nothing(root, name, meta) as writer:
        for table_name, table in tables.items():
            writer.write_table(table_name, table)
        writer.update()
    return root / writer.id


def _read(path: Path) -> list[Device]:
    try:
        with files.plain_file(path) as plain, plain.open("rb") as file:
            snapshot = _PlainUnpickler(file).load()
    except OSError as error:
        raise WorkbenchError(f"Can't import {path}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged pickle can raise almost anything.
        cause = "it is empty, or cut short" if isinstance(error, EOFError) else str(error).rstrip(".")
        raise WorkbenchError(f"Can't import {path} as a memory snapshot: {cause}.") from None
    snapshot = {"segments": snapshot} if isinstance(snapshot, list) else snapshot
    try:
        devices = devices_of(snapshot["segments"], snapshot.get("device_traces") or ())
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = (
            f"it has no {error}"
            if isinstance(error, KeyError)
            else f"its contents don't have a snapshot's structure ({error})"
        )
        raise WorkbenchError(f"Can't import {path} as a memory snapshot: {cause}.") from None
    if not devices:
        raise WorkbenchError(f"Can't import {path}: the snapshot has no segments and no history.")
    return devices


def _headline(device: Device, failures: int) -> str:
    failed = f" It ran out of memory {counted(failures, 'time')}." if failures else ""
    if device.peak_bytes is None:
        return f"{device.name} has {size(device.reserved_bytes)} reserved. Its peak is unknown.{failed}"
    peak, reserved = size(device.peak_bytes), size(device.reserved_bytes)
    return f"{device.name} peaks at {peak}, and ends with {reserved} reserved.{failed}"


def _findings(device: Device) -> Iterator[Finding]:
    for failure in device.failures[:_MOST_FAILURES]:
        reserved = "" if failure.reserved_bytes is None else f", {size(failure.reserved_bytes)} reserved"
        message = (
            f"{device.name} ran out of memory on a request for {size(failure.size_bytes)}, with "
            f"{size(failure.allocated_bytes)} allocated{reserved} and "
            f"{size(failure.free_bytes)} free on the device."
        )
        would_fit = (failure.reserved_bytes or 0) - failure.allocated_bytes >= failure.size_bytes
        fix = _EXPANDABLE if would_fit else "run.alive_at_peak() shows what holds the memory."
        yield Finding("out-of-memory", "error", message, fix, failure.origin.file, failure.origin.line)
    if device.history is None:
        message = (
            f"The snapshot has no history for {device.name}, so its peak is unknown. Its segments are shown."
        )
        fix = "Call torch.cuda.memory._record_memory_history() before the code that you want to measure."
        yield Finding("no-history", "warning", message, fix)
    elif device.starting_bytes:
        message = (
            f"The history of {device.name} is partial: the final segments show that "
            f"{size(device.starting_bytes)} was already allocated when it began. Any earlier peak is "
            "missing from it."
        )
        yield Finding("partial-history", "warning", message, "Start recording sooner, or raise max_entries.")
    yield from _gaps(device)
    if (unreleasable := _unreleasable_bytes(device.segments)) and device.reserved_bytes:
        message = (
            f"On {device.name}, {size(unreleasable)} ({unreleasable / device.reserved_bytes:.1%} of the "
            "reserved memory) is free but can't be released, because it lies in segments that are partly "
            "in use."
        )
        is_bad = unreleasable > _FRAGMENTED * device.reserved_bytes
        yield Finding(
            "fragmentation",
            "warning" if is_bad else "info",
            message,
            _EXPANDABLE if is_bad else None,
            cost_bytes=unreleasable,
        )


def _gaps(device: Device) -> Iterator[Finding]:
    if device.lacks_segment_events:
        message = (
            f"The history of {device.name} allocates more than its segments hold, so it lacks the events "
            "that reserve and release memory. The reserved memory is known only at the end."
        )
        yield Finding("partial-snapshot", "warning", message)
    if count := sum(segment["free_bytes"] is None for segment in device.segments):
        message = (
            f"On {device.name}, the blocks of {counted(count, 'segment')} don't add up to the segment's "
            "size. The free memory there is unknown, and more may be allocated than is shown."
        )
        yield Finding("partial-snapshot", "warning", message)


def _unreleasable_bytes(segments: Sequence[Mapping[str, Any]]) -> int:
    return sum(segment["free_bytes"] or 0 for segment in segments if segment["allocated_bytes"])
