"""``import_trace``: stores a trace file, or a folder with a file for each rank, as a run."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, get_args

import msgspec
import pandas as pd

from workbench import units
from workbench.analysis import trace_findings
from workbench.analysis.idle import idle_table
from workbench.analysis.operators import summarize
from workbench.analysis.steps import step_table, whole_steps
from workbench.errors import WorkbenchError
from workbench.importers import BACKEND, duplicates, rank_names
from workbench.importers.chrome_trace.parser import NotATraceError, Trace, read_trace
from workbench.record import schema
from workbench.record.store import StorePath, locate, require_writable
from workbench.record.writer import RunWriter, all_or_nothing

_VERSIONS = {
    "cuda_runtime_version": "cuda",
    "cuda_driver_version": "cuda_driver",
    "cupti_version": "cupti",
    "hip_runtime_version": "hip",
    "hip_driver_version": "hip_driver",
    "nsight_systems_version": "nsight_systems",
}
_SETTINGS = ("record_shapes", "with_stack", "profile_memory", "with_flops", "with_modules")

TraceReader = Callable[[Path, Callable[[bytes], object]], Trace]
Reviser = Callable[[list[schema.Finding]], list[schema.Finding]]


def import_files(
    files: Sequence[Path],
    origin: Path,
    *,
    name: str,
    store: StorePath,
    read: TraceReader = read_trace,
    revise: Reviser = list,
    names: Mapping[Path, str] | None = None,
) -> Path:
    """Stores the files as one run, in which each is a rank. Returns the run's folder.

    ``origin`` is the path that the user gave: the only file, or the folder that holds the files.
    ``read`` turns a file into a ``Trace``, and passes the bytes of its Chrome JSON to its second argument.
    ``revise`` gets the findings after the last file, and returns those to store.
    ``names`` has what findings call each file, if that isn't its own path.
    """
    root = locate(store)
    require_writable(root)
    names = names or rank_names.names_of(files)
    with duplicates.digesting(files, names) as digest:
        if stored := duplicates.stored_already(root, name, digest):
            return stored
        with all_or_nothing(root, name, {"backends": [BACKEND], "imported": "trace"}) as writer:
            ranks = _Ranks(writer, read, names)
            ranks.read_all(files, origin)
            writer.meta[duplicates.DIGEST] = digest()
            ranks.finish(revise)
    return root / writer.id


class _Ranks:
    """Reads one file at a time, and keeps only its summaries."""

    def __init__(self, writer: RunWriter, read: TraceReader, names: Mapping[Path, str]) -> None:
        self.files: dict[int, str] = {}
        self.skipped: dict[str, str] = {}
        self._notes: list[tuple[int, schema.Finding]] = []
        """The findings about the files, each with its rank."""
        self._writer = writer
        self._read = read
        self._names = names
        self._named_ranks = rank_names.ranks_in(names.values())
        self._tables: dict[str, list[pd.DataFrame]] = collections.defaultdict(list)
        self._environment: dict[str, Any] = {}
        self._partial: list[int] = []
        self._are_ranks = True

    def read_all(self, files: Sequence[Path], origin: Path) -> None:
        with self._writer.table_in_parts("events") as add_events:
            for file in files:
                if (events := self.read(file, is_alone=file == origin)) is not None:
                    add_events(events)
                del events
        if not self.files:
            why = next(iter(self.skipped.values()))
            raise WorkbenchError(f"Can't import {origin}: no file in it is a trace. {why}")

    def read(self, file: Path, *, is_alone: bool) -> pd.DataFrame | None:
        file_name = self._names[file]
        try:
            with self._writer.new_trace() as copy:
                trace = self._read(file, copy.write)
        except NotATraceError as error:
            if is_alone:
                raise
            self.skipped[file_name] = units.printable(str(error))
            return None
        rank_id = self._rank_of(trace.metadata, file_name, is_alone)
        self.files[rank_id] = file_name
        base_ns = trace.metadata.get("baseTimeNanoseconds")
        start_ns = trace.first_ns + (base_ns if isinstance(base_ns, int) else 0)
        environment = _environment(trace)
        own = {"origin": file_name, "start_ns": start_ns, "device_name": environment["device_name"]}
        self._writer.list_trace(copy, BACKEND, rank_id, **own, **_process(trace))
        self._environment = self._environment or environment
        if trace.damage.cut is not None:
            self._partial.append(rank_id)
        notes = [*trace.damage.findings(file_name, len(trace.events))]
        notes += trace_findings.gaps(trace.events, file_name)
        self._notes += [(rank_id, note) for note in notes]
        keys: dict[str, Any] = {"backend": BACKEND, "rank_id": rank_id}
        self._tables["ops"].append(summarize(trace.events).assign(**keys))
        self._tables["steps"].append(steps := step_table(trace.events).assign(**keys))
        self._tables["idle"].append(idle_table(trace.events, steps).assign(**keys))
        backend = pd.Categorical([BACKEND]).repeat(len(trace.events))
        return trace.events.assign(backend=backend, rank_id=rank_id)

    def finish(self, revise: Reviser) -> None:
        tables = {
            name: schema.conform(
                name, pd.concat(parts).sort_values("rank_id", kind="stable", ignore_index=True)
            )
            for name, parts in self._tables.items()
        }
        steps = whole_steps(tables["steps"])
        found: list[schema.Finding] = []
        if self.skipped:
            names = units.shortened(", ".join(self.skipped), 200)
            first = next(iter(self.skipped.values()))
            found.append(schema.Finding("trace-skipped", "warning", f"Files were left out: {names}.", first))
        found += trace_findings.derive(steps, tables["idle"], tables["ops"])
        tables["findings"] = self._findings_table(found, steps, revise)
        tables["totals"] = schema.make_table("totals", _totals(steps, sorted(self.files)))
        for name, table in tables.items():
            self._writer.write_table(name, table)
        self._writer.update(
            **self._environment,
            device=", ".join(dict.fromkeys(steps["device"])),
            status="incomplete" if self._partial else "complete",
            partial=bool(self._partial),
            ranks=sorted(self.files),
            headline=trace_findings.headline(steps, partial=bool(self._partial)),
        )

    def _findings_table(
        self, about_all: Sequence[schema.Finding], steps: pd.DataFrame, revise: Reviser
    ) -> pd.DataFrame:
        """A finding about several ranks has no `rank_id`."""
        of_ranks = list(self._notes)
        if self._are_ranks:
            world_size = self._environment.get("world_size")
            of_ranks += trace_findings.straggler(steps, world_size, sorted(self._partial))
        rank_ids = {id(finding): rank_id for rank_id, finding in of_ranks}
        only_rank = min(self.files) if len(self.files) == 1 else None
        rows = [
            {**dataclasses.asdict(finding), "rank_id": rank_ids.get(id(finding), only_rank)}
            for finding in revise([*(finding for _, finding in of_ranks), *about_all])
        ]
        order = get_args(schema.Severity)
        return schema.make_table("findings", sorted(rows, key=lambda row: order.index(row["severity"])))

    def _rank_of(self, metadata: Mapping[str, Any], file_name: str, is_alone: bool) -> int:
        rank_id = _count_at(metadata, "distributedInfo", "rank")
        if rank_id is None and not is_alone:
            named = self._named_ranks.get(file_name)
            rank_id = max(self.files, default=-1) + 1 if named is None else named
            self._are_ranks &= named is not None
            position = "position in the folder. It may instead be another recording of the same process"
            how = position if named is None else "name"
            message = (
                f"{file_name} doesn't record its rank, so it is treated as rank {rank_id}, based on its "
                f"{how}."
            )
            if len(self._names) > 1 or named is not None:
                self._notes.append((rank_id, schema.Finding("rank-unknown", "info", message)))
        if rank_id in self.files:
            raise WorkbenchError(
                f"{self.files[rank_id]} and {file_name} are both of rank {rank_id}. "
                "A folder must hold one trace for each rank, so import these one at a time."
            )
        return rank_id or 0


def _count_at(metadata: Mapping[str, Any], outer: str, key: str) -> int | None:
    value = section.get(key) if isinstance(section := metadata.get(outer), dict) else None
    try:
        return msgspec.convert(value, Annotated[int, msgspec.Meta(ge=0, lt=2**31)], strict=False)  # type: ignore[no-any-return]
    except msgspec.ValidationError:
        return None


def _environment(trace: Trace) -> dict[str, Any]:
    metadata = trace.metadata
    has_gpu = (trace.events["device"] != "cpu").any()
    described = metadata.get("deviceProperties")
    names = [str(d["name"]) for d in (described if isinstance(described, list) else ()) if _has_name(d)]
    return {
        "device_name": ", ".join(dict.fromkeys(names)) if has_gpu and names else None,
        "world_size": _count_at(metadata, "distributedInfo", "world_size"),
        "versions": {name: str(metadata[key]) for key, name in _VERSIONS.items() if key in metadata},
        "options": {key: bool(metadata[key]) for key in _SETTINGS if key in metadata},
    }


def _process(trace: Trace) -> dict[str, Any]:
    host, gpus = trace.metadata.get("host_name"), sorted(set(trace.events["device"].unique()) - {"cpu"})
    return {
        "host": units.printable(host) if isinstance(host, str) else None,
        "device": ", ".join(gpus) or "cpu",
        "partial": trace.damage.cut is not None,
    }


def _has_name(device: object) -> bool:
    return isinstance(device, dict) and "name" in device


def _totals(steps: pd.DataFrame, ranks: Sequence[int]) -> list[dict[str, Any]]:
    marked = steps.dropna(subset="step").drop_duplicates(["rank_id", "step"])
    means = marked.groupby("rank_id")["duration_us"].mean()
    common = {"backend": BACKEND, "status": "ok", "basis": "trace"}
    return [{**common, "rank_id": rank_id, "step_us": means.get(rank_id)} for rank_id in ranks]
