"""A stored run: tables, text and metadata, read from its folder on first use."""

from __future__ import annotations

import dataclasses
import functools
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from workbench.errors import OptionError, WorkbenchError, unknown_name
from workbench.record import files, parts, schema, updates
from workbench.record import folder as layout

if TYPE_CHECKING:
    import pandas as pd
    from typing_extensions import Self

COMPILE_LOG = "compile log"


class _Table:
    """An attribute that reads the table of the same name on first use, and caches it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, run: StoredRun | None, owner: type) -> pd.DataFrame:
        if run is None:
            return self  # type: ignore[return-value]
        table = vars(run)[self._name] = run._read_table(self._name)  # noqa: SLF001
        return table


AnyRun = TypeVar("AnyRun", bound="StoredRun")
_Method = TypeVar("_Method", bound=Callable[..., Any])


def of_one_rank(method: _Method) -> _Method:
    """Decorates a method so that, on a distributed run, it is called on the default rank."""

    @functools.wraps(method)
    def call(run: StoredRun, *args: Any, **kwargs: Any) -> Any:
        return method(run.rank(), *args, **kwargs)

    return cast(_Method, call)


class StoredRun:
    """The plain data of a run. `workbench.Run` adds the methods that analyse and show it."""

    observed = _Table()
    graphs = _Table()
    subgraphs = _Table()
    timings = _Table()
    totals = _Table()
    sweep = _Table()
    contrasts = _Table()
    breakdown = _Table()
    faults = _Table()
    breaks = _Table()
    recompiles = _Table()
    cures = _Table()
    compiles = _Table()
    frames = _Table()
    caches = _Table()
    events = _Table()
    repeats = _Table()
    ops = _Table()
    steps = _Table()
    idle = _Table()
    memory = _Table()
    segments = _Table()
    nodes = _Table()
    callers = _Table()
    edges = _Table()
    optimizers = _Table()
    ranks = _Table()
    sources = _Table()
    findings = _Table()

    def __init__(self, path: str | os.PathLike[str], *, _only_rank: int | None = None) -> None:
        self.path = Path(path).absolute()
        self._manifest = layout.read_manifest(self.path)
        self._only_rank = _only_rank
        if _only_rank is not None:
            self._manifest = parts.narrowed(self._manifest, _only_rank)
        self._updated_rows = updates.apply_to_manifest(self.path, self._manifest)
        self.id: str = self._manifest["id"]
        labels = layout.read_labels(self.path)
        self._label(labels.get("name", self._manifest["name"]), tuple(labels.get("tags", ())))
        self.meta: Mapping[str, Any] = self._manifest["meta"]
        self._home: int | None = None
        folders = {
            rank_id: layout.part_path(self.path, rank_id) for rank_id in self._manifest.get("parts", ())
        }
        self._parts: dict[int, Any] = {
            n: type(self)(part) for n, part in folders.items() if (part / layout.MANIFEST).exists()
        }
        for part in self._parts.values():
            part.name, part.tags = self.name, self.tags
        if folders and not self._parts:
            raise layout.damaged(self.path / "ranks", "it holds the part of no rank")
        if self._parts:
            self.meta = parts.joined_meta(self._manifest, {n: part.meta for n, part in self._parts.items()})

    @property
    def recipe(self) -> str | None:
        """The source text that `tune` found, which defines ``optimize(fn)``. Any other run has None."""
        return self.meta.get("tune", {}).get("recipe")  # type: ignore[no-any-return]

    def rank(self, rank_id: int | None = None) -> Self:
        """Returns one rank of a distributed run as a run: by default this process's rank, or else the lowest.

        `code` and the other methods that describe one process also use that default. A folder of traces has
        no default rank, and each call opens the rank anew, so that its tables are freed with the result.
        """
        if rank_id is not None and has_imported_ranks(self):
            if rank_id not in self.meta["ranks"]:
                raise unknown_name("rank", rank_id, map(str, self.meta["ranks"]))
            return type(self)(self.path, _only_rank=int(rank_id))
        if not self._parts:
            if rank_id is None or [rank_id] == self.meta.get("ranks", [self.meta.get("rank_id", 0)]):
                return self
            raise OptionError(f"Run {self.id} has no separate data for rank {rank_id!r}.")
        rank_id = next(n for n in (rank_id, self._home, min(self._parts)) if n is not None)
        if rank_id in self._manifest["parts"] and rank_id not in self._parts:
            raise WorkbenchError(f"Rank {rank_id} of run {self.id} ended before it had stored anything.")
        if rank_id not in self._parts:
            raise unknown_name("rank", rank_id, map(str, self._parts))
        return cast("Self", self._parts[rank_id])

    @of_one_rank
    def code(self, subgraph: str, backend: str | None = None) -> str:
        """Returns a subgraph's FX code, or the code that `backend` generated for it.

        `subgraph` is an id, or a label that only one subgraph has. For a backend that generates no code, such
        as eager, the result is the FX code that it ran.
        """
        row = find_subgraph(self, subgraph)
        stored = self._manifest["code"]
        file_name = stored.get(row["subgraph"], {}).get("fx")
        if backend is not None:
            require_backend(self, backend)
            generated = stored.get(row["measured_as"], {}).get("backends", {}).get(backend)
            if generated is None:
                self._require_that_it_ran(row["subgraph"], backend)
            file_name = generated or file_name
        return layout.read_text(self._code_path(file_name, subgraph))

    def trace_path(self, backend: str | None = None, rank_id: int | None = None) -> Path:
        """Returns the path of a stored trace, which Perfetto can open.

        The default is the first backend's trace on the lowest rank.
        """
        if self._parts:
            return self.rank(min(self._parts) if rank_id is None else rank_id).trace_path(backend)
        require_backend(self, backend)
        for trace in sorted(self._manifest["traces"], key=lambda trace: trace["rank_id"]):
            if backend in (None, trace["backend"]) and rank_id in (None, trace["rank_id"]):
                return layout.trace_path(self.path, trace["file"])
        whose = "" if backend is None else f" for {backend}"
        if rank_id is not None:
            whose += f" of rank {rank_id}"
        raise WorkbenchError(f"Run {self.id} holds no trace{whose}.")

    @of_one_rank
    def write_snapshot(self, backend: str, path: str | os.PathLike[str]) -> Path:
        """Writes the snapshot that ``snapshot=True`` stored, as ``_dump_snapshot`` would have."""
        require_backend(self, backend)
        if (file_name := self._manifest.get("snapshots", {}).get(backend)) is None:
            raise WorkbenchError(
                f"Run {self.id} holds no snapshot for {backend}. Profile with snapshot=True, on CUDA."
            )
        snapshot = layout.read_snapshot(self.path, file_name)
        files.write(target := files.as_path(path), pickle.dumps(snapshot))
        return target

    def __repr__(self) -> str:
        return f"<Run {self.name!r} {self.id} ({self.meta['status']})>"

    def _label(self, name: str, tags: tuple[str, ...]) -> None:
        self.name, self.tags = name, tags

    def _code_path(self, file_name: str | None, subgraph: str) -> Path:
        if file_name is None:
            raise WorkbenchError(f"Run {self.id} holds no code for {subgraph}.")
        return layout.code_path(self.path, file_name)

    def _require_that_it_ran(self, subgraph: str, backend: str) -> None:
        timings = self.timings
        rows = timings[(timings.subgraph == subgraph) & (timings.backend == backend)]
        if not rows.status.isin(["ok", "mismatch"]).any():
            why = next(iter(rows.error.dropna()), "it was not measured")
            raise WorkbenchError(f"{backend} generated no code for {subgraph}: {why}")

    def _read_table(self, name: str) -> pd.DataFrame:
        if self._parts:
            import pandas as pd

            tables = [getattr(part, name) for part in self._parts.values()]
            return schema.conform(name, pd.concat(tables, ignore_index=True))
        is_stored = name in self._manifest["tables"]
        table = layout.read_table(self.path, name, self._only_rank) if is_stored else schema.make_table(name)
        if name in self._updated_rows:
            table = updates.apply_to_table(name, table, self._updated_rows[name])
        if name == "findings" and self.meta["status"] != "complete" and not self.meta.get("partial"):
            # This finding is added on reading, because a killed process can't record that it was killed.
            table = schema.make_table(name, [dataclasses.asdict(self._unfinished()), *schema.records(table)])
        if "rank_id" in self.meta:
            table = schema.conform(name, table.assign(rank_id=self.meta["rank_id"]))
        return table

    def _unfinished(self) -> schema.Finding:
        cause = self.meta.get("stopped_by", "its process was killed, or is still running")
        activity = self.meta.get("activity") or "starting"
        return schema.Finding(
            "incomplete",
            "error",
            f"This run is incomplete: {cause}. It was {activity}.",
            "The results measured so far are kept. If a backend crashes the process, run again without "
            "that backend.",
        )


def find_subgraph(run: StoredRun, name: str) -> dict[str, Any]:
    """Finds a subgraph by its id, or by a label that no other subgraph has."""
    rows = schema.records(run.subgraphs)
    matches = [r for r in rows if r["subgraph"] == name] or [r for r in rows if r["label"] == name]
    if not matches:
        raise unknown_name("subgraph", name, (row[key] for key in ("subgraph", "label") for row in rows))
    if len(matches) > 1:
        ids = ", ".join(row["subgraph"] for row in matches)
        raise WorkbenchError(f"Several subgraphs are labelled {name!r}. Choose one of {ids}.")
    return matches[0]


def require_backend(run: StoredRun, backend: str | None) -> None:
    """Raises an error if the run has no such backend. None means the default, and is accepted."""
    if backend is not None and backend not in backend_labels(run):
        raise unknown_name("backend", backend, backend_labels(run))


def backend_labels(run: StoredRun) -> list[str]:
    """The backends, and `observed` if the run has watched a job."""
    return [*run.meta["backends"], *([schema.OBSERVED] if "job" in run.meta else [])]


def reopened(run: StoredRun, kind: type[AnyRun]) -> AnyRun:
    """Opens the run again, without its cached tables or anything that only the creating process has."""
    again = kind(run.path, _only_rank=run._only_rank)  # noqa: SLF001
    again._home = run._home  # noqa: SLF001
    if "rank_id" in run.meta:
        again._label(run.name, run.tags)  # noqa: SLF001
    return again


def is_distributed(run: StoredRun) -> bool:
    """Whether the run consists of one part for each rank."""
    return bool(run._parts)  # noqa: SLF001


def has_imported_ranks(run: StoredRun) -> bool:
    """Whether the run was imported from the traces of several ranks. It then has no parts."""
    return run.meta.get("imported") == "trace" and len(run.meta.get("ranks", ())) > 1


def separate_ranks(run: StoredRun) -> list[int]:
    """The ranks that `rank` opens as runs of their own. A run of one process has none."""
    return list(run.meta["ranks"] if has_imported_ranks(run) else stored_ranks(run))


def events_in_turn(run: StoredRun) -> Iterator[pd.DataFrame]:
    """Yields all events. Those of imported ranks come one rank at a time, and aren't kept."""
    if has_imported_ranks(run):
        yield from (run.rank(rank_id).events for rank_id in run.meta["ranks"])
    else:
        yield run.events


def is_profiled(run: StoredRun) -> bool:
    """Whether the run was profiled, and not imported or estimated."""
    return not {"imported", "estimated"} & run.meta.keys()


def is_compile_log(run: StoredRun) -> bool:
    """Whether the run was imported from a ``TORCH_TRACE`` log. It then has graphs, and no times of steps."""
    return run.meta.get("imported") == COMPILE_LOG


def has_variants(run: StoredRun) -> bool:
    """Whether `benchmark` or `tune` made the run. It then has whole steps, and no graphs or subgraphs."""
    return "benchmark" in run.meta


def stored_ranks(run: AnyRun) -> dict[int, AnyRun]:
    """Returns the parts of a distributed run by rank. A rank that died early has no part."""
    return dict(run._parts)  # noqa: SLF001
