"""Writes small exports with the tables and columns that Nsight Systems uses. Times are in microseconds."""

import contextlib
import sqlite3

import workbench as wb

KERNELS, COPIES, REPLAYS, CALLS = (
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "GRAPH_TRACE", "RUNTIME")
)
NVTX = "NVTX_EVENTS"
_INTERNED = ("shortName", "demangledName", "nameId", "textId")


def global_id(pid, tid=0):
    return (1 << 48) + (pid << 24) + tid


def _times(start, end):
    return {"start": round(start * 1000), "end": None if end is None else round(end * 1000)}


def _work(start, end, correlation, pid, device):
    owner = {"globalPid": pid and global_id(pid), "deviceId": device, "streamId": 7}
    return {**_times(start, end), **owner, "correlationId": correlation}


def kernel(name, start, end, correlation=0, *, pid=100, device=0, full=None):
    return KERNELS, {
        **_work(start, end, correlation, pid, device),
        "shortName": name,
        "demangledName": full or name,
    }


def copy(size, start, end, correlation=0, *, pid=100):
    kinds = {"bytes": size, "copyKind": 1, "srcKind": 0, "dstKind": 2}
    return COPIES, {**_work(start, end, correlation, pid, 0), **kinds}


def replay(start, end, correlation):
    return REPLAYS, {**_work(start, end, correlation, 100, 0), "graphId": 4}


def call(start, correlation, name="cudaLaunchKernel_v7000", *, pid=100, tid=1):
    ids = {"globalTid": global_id(pid, tid), "correlationId": correlation}
    return CALLS, {**_times(start, start + 1), **ids, "nameId": name}


def nvtx(text, start, end, kind=59, *, pid=100, tid=1, end_tid=None, registered=False):
    threads = {"globalTid": global_id(pid, tid), "endGlobalTid": end_tid and global_id(pid, end_tid)}
    name = {"text": None, "textId": text} if registered else {"text": text, "textId": None}
    return NVTX, {**_times(start, end), "eventType": kind, **threads, **name}


def launched(name, start, correlation, **owner):
    """A launch, and its kernel of 2 µs, which runs a millisecond later."""
    device = owner.pop("device", 0)
    return [
        call(start, correlation, **owner),
        kernel(name, start + 1000, start + 1002, correlation, device=device, **owner),
    ]


def write(path, rows, script=""):
    """`script` is SQL that runs at the end."""
    strings = {}
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA synchronous = OFF")
        database.execute("CREATE TABLE StringIds (id INTEGER NOT NULL PRIMARY KEY, value TEXT NOT NULL)")
        for table, row in rows:
            database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({', '.join(row)})")
            values = [
                strings.setdefault(value, len(strings) + 1) if column in _INTERNED and value else value
                for column, value in row.items()
            ]
            database.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", values)
        database.executemany("INSERT INTO StringIds (value, id) VALUES (?, ?)", strings.items())
        database.commit()
        database.executescript(script)
    return path


def imported(folder, rows, script="", name="step.sqlite"):
    return wb.import_trace(write(folder / name, rows, script))


def kernels(run, column):
    rows = run.events[run.events.kind == "kernel"]
    return dict(zip(rows["name"], rows[column].astype(object).where(rows[column].notna(), None), strict=True))
