"""``import_compile_log``: stores the log of one process, or those of a job's ranks, as a run."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench import units
from workbench.analysis import compile_log
from workbench.diagnostics.values import TensorValue
from workbench.errors import WorkbenchError
from workbench.importers import duplicates
from workbench.importers.compile_log import compiles, frame_traces, ranks, records
from workbench.importers.compile_log.compiles import Process
from workbench.importers.compile_log.damage import Damage
from workbench.importers.compile_log.tables import BACKENDS, RankTables
from workbench.importers.files import utf8_chunks
from workbench.importers.limits import UnreadableError
from workbench.record import parts
from workbench.record.run import COMPILE_LOG, StoredRun
from workbench.record.schema import Finding
from workbench.record.store import StorePath, locate, require_writable
from workbench.record.writer import RunWriter, all_or_nothing

_DYNAMO_SETTINGS = (
    "assume_static_by_default automatic_dynamic_shapes capture_scalar_outputs "
    "capture_dynamic_output_shape_ops recompile_limit cache_size_limit suppress_errors "
    "optimize_ddp compiled_autograd"
)
_INDUCTOR_SETTINGS = (
    "max_autotune coordinate_descent_tuning triton.cudagraphs freezing cpp_wrapper fx_graph_cache "
    "force_disable_caches"
)


@dataclass
class _Rank:
    rank_id: int
    processes: list[Process] = field(default_factory=list)
    notes: list[Finding] = field(default_factory=list)
    is_cut: bool = False


def import_files(files: Sequence[Path], origin: Path, *, name: str, store: StorePath) -> Path:
    """Returns the run's folder. One rank is in memory at a time."""
    require_writable(root := locate(store))
    digest = duplicates.digest_of(files)
    if stored := duplicates.stored_already(root, name, digest):
        return stored
    meta: dict[str, Any] = {"imported": COMPILE_LOG, duplicates.DIGEST: digest}
    with all_or_nothing(root, name, meta) as whole:
        count, read = _of_one_file(files[0]) if len(files) == 1 else _of_many_files(files)
        if count == 1:
            _store(whole, next(read))
            return root / whole.id
        stored_ranks: dict[int, list[str]] = {}
        for rank in read:
            own = {**meta, "rank_id": rank.rank_id}
            part = RunWriter(whole.folder.parent, name, own, (whole.id, rank.rank_id))
            _store(part, rank)
            stored_ranks[rank.rank_id] = part.meta["backends"]
        backends = [backend for backend in BACKENDS if any(backend in own for own in stored_ranks.values())]
        meta |= {"created": whole.meta["created"], "backends": backends}
        parts.write_manifest(whole.folder, name, list(stored_ranks), meta)
        headline = compile_log.joint_headline(StoredRun(whole.folder))
        parts.write_manifest(whole.folder, name, list(stored_ranks), {**meta, "headline": headline})
    return root / whole.id


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, UnreadableError) as error:
        why = f"{error.strerror or error}." if isinstance(error, OSError) else error
        raise WorkbenchError(f"Can't import {file}: {why}") from None


def _read(file: Path, into: _Rank, *, is_alone: bool) -> None:
    damage = Damage()
    with _reading(file):
        processes = compiles.processes_in(records.read(utf8_chunks(file, damage.note_cut), damage))
        if is_alone and not damage.records:
            raise UnreadableError(_why_no_log(damage))
    last = (process.compiles[-1] for process in processes if process.compiles)
    # If a record is malformed, it may be the one that ends the compile.
    if not damage.malformed and any(logged.has_started and logged.metrics is None for logged in last):
        damage.note_cut("the last compile has no end")
    into.processes += processes
    into.notes += damage.findings(units.printable(file.name))
    into.is_cut |= damage.cut is not None


def _why_no_log(damage: Damage) -> str:
    if damage.cut:
        return f"it has no whole record, because {damage.cut}."
    if not (damage.other_lines or damage.malformed):
        return "the file is empty."
    return (
        "it isn't a compile log, as none of its lines is a record of one. Run the job with TORCH_TRACE set "
        "to a folder, and import that. What TORCH_LOGS prints has another format."
    )


def _of_one_file(file: Path) -> tuple[int, Iterator[_Rank]]:
    """The file may be several logs that were joined."""
    _read(file, read := _Rank(0), is_alone=True)
    by_rank: dict[int | None, list[Process]] = defaultdict(list)
    for process in read.processes:
        by_rank[process.rank].append(process)
    unranked = by_rank.pop(None, [])
    found = [
        dataclasses.replace(read, rank_id=rank_id, processes=by_rank[rank_id])
        for rank_id in sorted(rank_id for rank_id in by_rank if rank_id is not None)
    ] or [dataclasses.replace(read, rank_id=ranks.named_in(file) or 0, processes=[])]
    found[0].processes += unranked
    if len(by_rank) == 1:
        read.notes += ranks.notes(found[0].rank_id, {file: found[0].rank_id}, is_alone=True)
    return len(found), iter(found)


def _of_many_files(files: Sequence[Path]) -> tuple[int, Iterator[_Rank]]:
    recorded, idle = {}, []
    for file in files:
        with _reading(file):
            recorded[file], has_compile = ranks.recorded_in(file)
        if recorded[file] is None and ranks.named_in(file) is None and not has_compile:
            idle.append(file)
    assigned = ranks.assign({file: rank_id for file, rank_id in recorded.items() if file not in idle})
    # A process without a rank or a compile, such as a launcher or one of Inductor's workers, is no rank.
    assigned = assigned or {0: []}

    def each_rank() -> Iterator[_Rank]:
        for rank_id, own in assigned.items():
            rank = _Rank(rank_id)
            rank.notes += ranks.notes(rank_id, {file: recorded[file] for file in own}, is_alone=False)
            for file in [*own, *(idle if rank_id == min(assigned) else ())]:
                _read(file, rank, is_alone=False)
            yield rank

    return len(assigned), each_rank()


def _store(writer: RunWriter, rank: _Rank) -> None:
    built = RankTables(writer, rank.processes)
    compiling = sum(bool(process.compiles) for process in rank.processes)
    tables = built.tables([*rank.notes, *ranks.several_processes(rank.rank_id, compiling)])
    for name, table in tables.items():
        writer.write_table(name, table.assign(rank_id=table["rank_id"] + rank.rank_id))
    writer.update(
        **_environment(rank.processes),
        **({} if "rank_id" in writer.meta else {"ranks": [rank.rank_id]}),
        backends=built.backends,
        status="incomplete" if rank.is_cut else "complete",
        partial=rank.is_cut,
        headline=compile_log.headline(tables, partial=rank.is_cut),
    )
    rank.processes.clear()


def _environment(processes: Sequence[Process]) -> dict[str, Any]:
    logged = [each for process in processes for each in process.compiles]
    values = (value for each in logged for value in each.values.values())
    devices = sorted({value.device for value in values if isinstance(value, TensorValue)})
    versions = {"torch": next(filter(None, (process.torch_version for process in processes)), None)}
    options: dict[str, Any] = {}
    for metrics in reversed([each.metrics for each in logged if each.metrics]):
        said = {
            "python": metrics.python_version,
            "cuda": metrics.cuda_version,
            "triton": metrics.triton_version,
        }
        versions |= {name: text.partition(" ")[0] for name, text in said.items() if text}
        for owner, config, names in (
            ("dynamo", metrics.dynamo_config, _DYNAMO_SETTINGS),
            ("inductor", metrics.inductor_config, _INDUCTOR_SETTINGS),
        ):
            settings = frame_traces.settings_in(config)
            options |= {f"{owner}.{name}": settings[name] for name in names.split() if name in settings}
    return {
        "device": units.listed([device for device in devices if device != "cpu"] or devices, 100),
        **dict.fromkeys(("device_name", "world_size")),
        "versions": {name: units.shortened(text, 60) for name, text in versions.items() if text},
        "options": options,
    }
