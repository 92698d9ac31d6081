"""Stores runs from rows that a test writes by hand, so that it knows every figure."""

import itertools

import workbench as wb
from workbench.record.schema import make_table
from workbench.record.writer import all_or_nothing

_NUMBERS = itertools.count()
USUAL_META = {
    "status": "complete",
    "step": "forward only",
    "device": "cpu",
    "device_name": "a processor",
    "threads": 1,
    "versions": {"torch": "2"},
    "options": {},
}


def stored_run(store, meta=None, **tables):
    rows = (row for name in ("totals", "timings", "events") for row in tables.get(name, ()))
    backends = list(dict.fromkeys(row["backend"] for row in rows))
    meta = {
        **USUAL_META,
        "backends": backends,
        "backend_names": {name: name for name in backends},
        **(meta or {}),
    }
    store.mkdir(exist_ok=True)
    with all_or_nothing(store, f"run {next(_NUMBERS)}", meta) as writer:
        for name, table in tables.items():
            writer.write_table(name, make_table(name, table))
        writer.update()
    return wb.Run(store / writer.id)
