"""Selects the CUDA and NVTX events of an export.

An export also holds the recorder's environment variables, processes and output. This file names every table
and column that is read, and a string is read only if one of these columns refers to it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.importers.chrome_trace import limits
from workbench.importers.limits import UnreadableError
from workbench.importers.nsight.database import Database, damaged

PROCESSES = 256
NAME_CHARACTERS = 4096
"""A longer name is cut."""
_LONGEST_NS = 10**15
_ID_BITS = 24
"""A global id holds the thread in its lowest 24 bits, and the process in the next 24."""

KERNELS, COPIES, MEMSETS, REPLAYS, CALLS = (
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "MEMSET", "GRAPH_TRACE", "RUNTIME")
)
NVTX = "NVTX_EVENTS"
GPU_TABLES = (KERNELS, COPIES, MEMSETS, REPLAYS)
MARK, PUSH_POP, START_END = 34, 59, 60
"""The values of `eventType` that are NVTX events. The other rows name domains, categories and threads."""

_STRINGS, _GPUS, _START = "StringIds", "TARGET_INFO_GPU", "TARGET_INFO_SESSION_START_TIME"
_VERSIONS = ("META_DATA_EXPORT", "EXPORT_META_DATA")
_ON_GPU = "start end deviceId streamId correlationId? globalPid?"
_COLUMNS = {
    KERNELS: f"{_ON_GPU} shortName demangledName?? gridX?? gridY?? gridZ?? blockX?? blockY?? blockZ??",
    COPIES: f"{_ON_GPU} bytes copyKind srcKind?? dstKind??",
    MEMSETS: f"{_ON_GPU} bytes memKind??",
    REPLAYS: f"{_ON_GPU} graphId",
    CALLS: "start end globalTid? correlationId? nameId",
    NVTX: "start end? eventType globalTid? endGlobalTid?? text?? textId??",
}
"""After a column, `?` says that it may hold NULL, and `??` that it may also be absent."""
_NAME_COLUMNS = {KERNELS: ("shortName", "demangledName"), CALLS: ("nameId",), NVTX: ("textId",)}
_HOW_TO_RECORD = "Record the job with `nsys profile --trace=cuda,nvtx`"


@dataclass(frozen=True)
class Process:
    key: int
    """The global id without its thread. It tells apart equal process ids of two machines."""
    devices: tuple[int, ...]
    last_ns: int

    @property
    def pid(self) -> int:
        return thread_of(self.key)


class _Extent(NamedTuple):
    """When one table has events of one process, on one GPU or on the host."""

    key: int | None
    device: int | None
    first_ns: int
    last_ns: int


def thread_of(global_id: int) -> int:
    return global_id & ((1 << _ID_BITS) - 1)


class Export:
    """Checks the export when it is made. Times are in nanoseconds from the start of the recording."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._columns = {table: self._columns_of(table) for table in _COLUMNS if database.has(table)}
        self._check_tables()
        self.strings = self._strings()
        extents = [extent for table in self._columns for extent in self._extents(table)]
        self.processes = _processes(extents)
        """The processes that gave a GPU work, in the order of their GPUs."""
        self.host_only = len({extent.key for extent in extents} - {None}) - len(self.processes)
        """The number of other processes that have events."""
        self.first_ns = min(extent.first_ns for extent in extents)
        if max(extent.last_ns for extent in extents) - self.first_ns > _LONGEST_NS:
            raise limits.exceeded("its events span more than 11 days")

    def rows(self, table: str, process: Process) -> Iterator[tuple[Any, ...]]:
        """Yields a process's rows, with the values of `_COLUMNS`. NVTX rows come by thread and by time."""
        if table not in self._columns:
            return iter(())
        owner = f"{_owner(table)} >> {_ID_BITS} = ?"
        if table in GPU_TABLES and process == self.processes[0]:
            owner = f"({owner} OR globalPid IS NULL)"  # The driver's own copies have no process.
        query = f"SELECT {', '.join(self._columns[table].values())} FROM {table} WHERE {owner}"
        if table == NVTX:
            end = f"CASE eventType WHEN {MARK} THEN start ELSE coalesce(end, {process.last_ns}) END"
            query += f" AND {_is_event(table)} ORDER BY globalTid, start, {end} DESC"
        return self._database.rows(query, process.key)

    def name(self, string_id: int) -> str:
        if string_id not in self.strings:
            raise damaged(f"an event refers to the name {string_id}, which isn't in {_STRINGS}")
        return self.strings[string_id]

    def gpu_names(self) -> list[str]:
        return list(dict.fromkeys(map(str, self._values(_GPUS, "substr(name, 1, 100)", "name", "text"))))

    def start_utc_ns(self) -> int:
        return int(next(iter(self._values(_START, "utcEpochNs", "utcEpochNs", "integer")), 0))

    def version(self) -> str | None:
        """The release of Nsight Systems that wrote the export."""
        for table in _VERSIONS:
            if {"name", "value"} <= self._database.columns(table):
                query = (
                    f"SELECT substr(value, 1, 40) FROM {table} WHERE name = 'EXPORT_PRODUCT_VERSION' LIMIT 1"
                )
                for (value,) in self._database.rows(query):
                    if isinstance(value, str) and re.fullmatch(r"[0-9.]+", value):
                        return value
        return None

    def _values(self, table: str, selected: str, column: str, kind: str) -> list[Any]:
        if column.lower() not in self._database.columns(table):
            return []
        query = f"SELECT {selected} FROM {table} WHERE typeof({column}) = '{kind}' LIMIT 64"
        return [value for (value,) in self._database.rows(query)]

    def _columns_of(self, table: str) -> dict[str, str]:
        """Maps each entry of `_COLUMNS` to the SQL that selects it."""
        present, selected = self._database.columns(table), {}
        for entry in _COLUMNS[table].split():
            column = entry.rstrip("?")
            if column.lower() in present:
                selected[entry] = f"substr(text, 1, {NAME_CHARACTERS})" if column == "text" else column
            elif entry.endswith("??"):
                selected[entry] = "NULL"
            else:
                raise UnreadableError(
                    f"its table {table} has no column {column}. Export the report again with a current "
                    "release of Nsight Systems."
                )
        return selected

    def _check_tables(self) -> None:
        database, remaining = self._database, limits.EVENTS
        if not self._columns and not any(map(database.has, (_STRINGS, *_VERSIONS))):
            raise UnreadableError(
                "it is an SQLite database, but not an export of Nsight Systems: it has none of the tables "
                f"{KERNELS}, {NVTX} and {_STRINGS}."
            )
        counts = {}
        for table in self._columns:
            counts[table] = database.count(table, remaining)
            if (remaining := remaining - counts[table]) < 0:
                raise limits.exceeded(f"it has more than {limits.EVENTS:,} events")
        if not any(map(counts.get, GPU_TABLES)):
            raise _no_gpu_work(counts)
        for table, columns in self._columns.items():
            types = {
                entry.rstrip("?"): ("text" if entry == "text??" else "integer", *_null_if_allowed(entry))
                for entry, selected in columns.items()
                if selected != "NULL"
            }
            database.check(table, types)

    def _strings(self) -> dict[int, str]:
        database = self._database
        used = [
            f"SELECT {column} FROM {table} WHERE {_is_event(table)}"
            for table, columns in _NAME_COLUMNS.items()
            for column in columns
            if column in self._columns.get(table, {}).values()
        ]
        if not used or not {"id", "value"} <= database.columns(_STRINGS):
            return {}
        database.check(_STRINGS, {"id": ("integer",), "value": ("text",)})
        query = f"SELECT id, substr(value, 1, {NAME_CHARACTERS}) FROM {_STRINGS}"
        return dict(database.rows(f"{query} WHERE id IN ({' UNION '.join(used)})"))

    def _extents(self, table: str) -> list[_Extent]:
        device = "deviceId" if table in GPU_TABLES else "NULL"
        times = "min(start), max(max(start, coalesce(end, start)))"
        selected = f"{_owner(table)} >> {_ID_BITS}, {device}, {times}"
        query = f"SELECT {selected} FROM {table} WHERE {_is_event(table)} GROUP BY 1, 2"
        return [_Extent(*row) for row in self._database.rows(query)]


def _null_if_allowed(entry: str) -> tuple[str, ...]:
    return ("null",) if entry.endswith("?") else ()


def _owner(table: str) -> str:
    return "globalPid" if table in GPU_TABLES else "globalTid"


def _is_event(table: str) -> str:
    return f"eventType IN {MARK, PUSH_POP, START_END}" if table == NVTX else "1"


def _processes(extents: list[_Extent]) -> list[Process]:
    devices: dict[int, set[int]] = {}
    last_ns: dict[int | None, int] = {}
    for key, device, _, end in extents:
        last_ns[key] = max(last_ns.get(key, end), end)
        if key is not None and device is not None:
            devices.setdefault(key, set()).add(device)
    if len(devices) > PROCESSES:
        raise limits.exceeded(f"more than {PROCESSES} of its processes use a GPU")
    if not devices:
        raise damaged("none of its work on a GPU has a process")
    found = [Process(key, tuple(sorted(used)), last_ns[key]) for key, used in devices.items()]
    return sorted(found, key=lambda process: (process.devices, process.key))


def _no_gpu_work(counts: dict[str, int]) -> UnreadableError:
    if counts.get(CALLS):
        return UnreadableError(
            "this export of Nsight Systems has calls of CUDA, but no kernel, copy or graph replay. The job "
            "launched none while it was recorded, or Nsight couldn't trace the GPU, which its Diagnostics "
            "Summary would say."
        )
    has = "NVTX ranges, but no CUDA tables" if counts.get(NVTX) else "no CUDA tables"
    return UnreadableError(
        f"this export of Nsight Systems has {has}, so it holds no kernels. {_HOW_TO_RECORD}, and make sure "
        "that it uses the GPU while it is recorded."
    )
