"""Traces for the tests: small ones made here, and real ones that lie beside the checkout."""

import json
import os
from pathlib import Path

import pytest

import workbench as wb

DATA = Path(os.environ.get("WORKBENCH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
needs_data = pytest.mark.skipif(not (DATA / "manifest.json").exists(), reason="the real traces are absent")


def span(name, ts, dur, cat="cpu_op", pid=1, tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def step(number, ts, dur):
    return span(f"ProfilerStep#{number}", ts, dur, "user_annotation")


def kernel(name, ts, dur, correlation=0, cat="kernel", stream=7):
    return span(name, ts, dur, cat, pid=0, tid=stream, correlation=correlation)


def launch(ts, correlation, name="cudaLaunchKernel"):
    return span(name, ts, 1, "cuda_runtime", correlation=correlation)


def text_of(events, **metadata):
    return json.dumps({"schemaVersion": 1, "traceEvents": events, **metadata}, indent=2, ensure_ascii=False)


def imported(folder, content, name="trace.json", **metadata):
    """`content` is a list of events, or the file's text or bytes."""
    content = text_of(content, **metadata) if isinstance(content, list) else content
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return wb.import_trace(folder / name)


def by_name(table, column):
    return dict(zip(table["name"], table[column], strict=True))


def parents(run):
    names = run.events.set_index("event")["name"]
    return {row.name: names.get(row.parent) for row in run.events.fillna({"parent": -1}).itertuples()}
