import collections
import contextlib
import json
import re
import sqlite3

import pytest

import workbench as wb
from tests.models import finding
from tests.traces import DATA

JOBS = DATA / "jobs"
FILES = json.loads((JOBS / "manifest.json").read_text())["files"] if JOBS.exists() else []
FACTS = {file["name"]: file["facts"] for file in FILES if file["kind"] == "nsys"}
pytestmark = pytest.mark.skipif(not FACTS, reason="the real exports are absent")


def sums(events, *keys):
    """Returns the keys, the count and the nanoseconds of each group."""
    groups = events.assign(ns=(events.duration_us * 1000).round().astype(int)).groupby([*keys] or "kind").ns
    rows = groups.agg(["size", "sum"]).reset_index(drop=not keys)
    return rows.to_numpy().tolist()


def query(name, text):
    with contextlib.closing(
        sqlite3.connect(f"{(JOBS / name).resolve().as_uri()}?immutable=1", uri=True)
    ) as file:
        return file.execute(text).fetchall()


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, facts in FACTS.items() if facts["kernel_count"]])
def test_each_real_export_has_the_figures_of_its_manifest(name):
    run, facts = wb.import_trace(JOBS / name), FACTS[name]
    kernels, copies, replays = (run.events[run.events.kind == k] for k in ("kernel", "memcpy", "cuda_graph"))
    assert sums(kernels) == [[facts["kernel_count"], facts["kernel_total_ns"]]]
    assert sums(kernels, "device") == [[f"cuda:{device}", *rest] for device, *rest in facts["by_device"]]
    assert sorted(sums(kernels, "name"), key=lambda row: -row[2])[:3] == facts["top3"]
    assert [[kernels.parent.notna().sum()]] == facts["kernels_with_launch"]
    assert sums(replays) == (facts["graph_replays"] or [])
    assert [[*row, copies.size_bytes.sum()] for row in sums(copies)] == (facts["memcpy"] or [])
    ranges = run.events[run.events.kind.isin(["op", "annotation"])]
    assert len(ranges) == sum(count for _, count, _ in facts["nvtx_by_type"] or [])
    for text, count in facts["nvtx_top"] or []:
        assert "op_id" in text or (ranges.name == text).sum() == count
    assert run.meta["versions"] == {"nsight_systems": facts["versions"][0][1]}
    assert run.events.self_us.min() >= 0
    assert not run.findings.code.str.startswith("trace-").any()


def test_a_real_export_without_cuda_tables_is_refused():
    with pytest.raises(wb.WorkbenchError, match=r"no CUDA tables.*nsys profile --trace=cuda"):
        wb.import_trace(JOBS / "nsys/no_cuda_tables.sqlite")
    assert wb.runs().empty


@pytest.mark.slow
def test_a_real_kernel_has_the_innermost_operator_around_its_launch():
    name = "nsys/h100_2gpu_emit_nvtx.sqlite"
    launches = query(
        name,
        """SELECT r.globalTid, r.start FROM CUPTI_ACTIVITY_KIND_KERNEL k JOIN CUPTI_ACTIVITY_KIND_RUNTIME r
        ON k.correlationId = r.correlationId AND k.globalPid >> 24 = r.globalTid >> 24""",
    )
    ranges = query(name, "SELECT globalTid, start, end, text FROM NVTX_EVENTS WHERE text LIKE 'aten::%'")
    expected, started = collections.Counter(), []
    for thread, time, *rest in sorted([*ranges, *launches]):
        if rest:
            started.append((thread, *rest))
        else:
            text = next(text for owner, end, text in reversed(started) if owner == thread and end > time)
            expected[re.sub(",.*", "", text)] += 1
    run = wb.import_trace(JOBS / name)
    assert run.events[run.events.kind == "kernel"].op.value_counts().to_dict() == expected
    assert run.meta["ranks"] == [0, 1]


def test_real_graph_replays_keep_the_gpu_busy():
    run = wb.import_trace(JOBS / "nsys/a100_2.7b_compiled_cudagraphs.sqlite")
    assert run.steps.compute_us.tolist() == [pytest.approx((7811141695 + 78270) / 1000)]
    assert "gpu-idle" not in set(run.findings.code)
    assert "--cuda-graph-trace=node" in finding(run, "graph-replays").fix
    assert run.meta["device_name"] == "NVIDIA A100-SXM4-80GB"
