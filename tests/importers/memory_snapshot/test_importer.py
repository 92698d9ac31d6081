import gzip
import json
import os
import pickle

import pytest

import workbench as wb
from tests.models import finding
from tests.traces import DATA, needs_data
from workbench.views.sheets import memory

FILES = json.loads((DATA / "manifest.json").read_text())["files"] if DATA.exists() else []
FACTS = {file["name"]: file["facts"] for file in FILES if file["name"].startswith("snapshots/")}
HIGH = 2**63 + 512


def frames(line):
    named = [("??", 0), ("/env/torch/nn/linear.py", 9), ("model.py", line), ("train.py", 1)]
    return [{"filename": file, "line": line, "name": "f"} for file, line in named]


def segment(device, *blocks):
    """Each block is its size, negative if it is free."""
    listed = [
        {
            "size": abs(size),
            "requested_size": abs(size) - 10,
            "state": "inactive" if size < 0 else "active_allocated",
            "frames": frames(5),
        }
        for size in blocks
    ]
    return {
        "device": device,
        "address": HIGH,
        "total_size": sum(map(abs, blocks)),
        "segment_type": "small",
        "blocks": listed,
    }


def entry(action, address, size, **more):
    return {"action": action, "addr": address, "size": size, "frames": frames(7), **more}


SNAPSHOT = {
    "segments": [segment(0, 512), segment(1, 1024, -2048, 512, -2048)],
    "device_traces": [
        [],
        [
            entry("segment_alloc", 0, 1000),
            entry("alloc", 1, 3000),
            entry("free_requested", 1, 3000),
            entry("alloc", HIGH + 3072, 502),
            entry("free_completed", 2, 100),
            entry("free_completed", 1, 3000),
            {"action": "oom", "size": 4000, "device_free": 64, "frames": frames(8)},
        ],
    ],
}


def imported(tmp_path, content):
    (tmp_path / "s.pickle").write_bytes(
        content if isinstance(content, bytes) else pickle.dumps(content, protocol=5)
    )
    return wb.import_snapshot(tmp_path / "s.pickle")


@needs_data
def test_a_snapshot_that_contradicts_itself_gives_its_manifests_figures_and_no_impossible_ones():
    run = wb.import_snapshot(DATA / "jobs" / "snapshots" / "cuda_expandable.pickle")
    assert run.totals.peak_bytes[0] == 2_255_398_598
    sums = run.segments[["reserved_bytes", "allocated_bytes", "requested_bytes"]].sum()
    assert sums.tolist() == [262_144_000, 8704, 466]
    assert run.memory.reserved_bytes.isna().all() and run.segments.free_bytes.isna().all()
    assert run.findings.code.tolist().count("partial-snapshot") == 2
    assert memory.segments(run).rows == [["cuda:0", "small", "5", "250 MiB", "8.50 KiB", "466 B"]]


def test_a_failure_has_no_reserved_memory_if_the_history_lacks_its_segments(tmp_path):
    history = [entry("alloc", 1, 9000), entry("oom", 0, 10, device_free=5), entry("free_completed", 1, 9000)]
    run = imported(tmp_path, {"segments": [segment(0, -512)], "device_traces": [history]})
    assert "with 8.79 KiB allocated and 5 B free" in finding(run, "out-of-memory").message
    assert "known only at the end" in finding(run, "partial-snapshot").message


@needs_data
@pytest.mark.parametrize("name", FACTS)
def test_each_real_snapshot_has_the_peak_of_its_manifest(name):
    run, facts = wb.import_snapshot(DATA / name), FACTS[name]
    peaks = run.totals.peak_bytes[0], run.memory.allocated_bytes.max(), run.alive_at_peak().size_bytes.sum()
    assert set(peaks) == {facts["peak_allocated_bytes"]}
    assert "partial-snapshot" not in set(run.findings.code)
    assert (
        run.memory.allocated_bytes.iloc[-1] == run.segments.requested_bytes.sum() == facts["requested_bytes"]
    )
    assert set(run.memory.reserved_bytes) == {facts["reserved_bytes"]}
    assert "partial" in finding(run, "partial-history").message
    drawn = wb.figures.memory(run).data[0].y
    assert len(drawn) < len(run.memory) and max(drawn) * 2**30 == facts["peak_allocated_bytes"]


@pytest.mark.parametrize(
    "save", [pickle.dumps, lambda s: gzip.compress(pickle.dumps(s, protocol=2))], ids=["plain", "gzip"]
)
def test_a_history_is_replayed_from_the_final_segments_on_each_device(tmp_path, save):
    run = imported(tmp_path, save(SNAPSHOT))
    assert run.meta["peak_bytes"] == {"cuda:0": None, "cuda:1": 1014 + 100 + 3000 + 502}
    assert run.memory.reserved_bytes.iloc[[0, -1]].tolist() == [4632, 5632]
    top = run.alive_at_peak().iloc[0]
    assert (top.file, top.line, top.size_bytes, top.blocks) == ("model.py", 7, 3502, 2)
    assert top.frames.splitlines() == ["/env/torch/nn/linear.py:9 f", "model.py:7 f", "train.py:1 f"]
    failure = finding(run, "out-of-memory")
    assert (
        failure.line == 8
        and "3.91 KiB, with 1.48 KiB allocated" in failure.message
        and "fragmented" in failure.fix
    )
    assert "4.00 KiB (72.7%" in finding(run, "fragmentation").message


def test_without_history_the_segments_are_shown_and_the_peak_is_unknown(tmp_path):
    run = imported(tmp_path, {"segments": [segment(0, 512, -1024)], "device_traces": [[]]})
    assert run.totals.peak_bytes.isna().all() and run.memory.empty and finding(run, "no-history")
    assert run.segments[["reserved_bytes", "largest_free_bytes"]].values.tolist() == [[1536, 1024]]
    assert "1.50 KiB" in run.to_html(tmp_path / "report.html").read_text()


def test_two_snapshots_are_compared_by_what_owns_their_peaks(tmp_path):
    runs = [
        imported(
            tmp_path,
            {
                "segments": [segment(0, 512)],
                "device_traces": [[entry("alloc", 1, size), entry("free_completed", 1, size)]],
            },
        )
        for size in (1000, 4000)
    ]
    diff = wb.diff(*runs)
    assert diff.memory[["line", "delta_bytes"]].values.tolist() == [[7, 3000], [5, 0]]
    assert diff.findings.code.tolist() == ["peak-memory", "memory-changed", "unpaired"]
    assert "model.py:7" in diff.to_html(tmp_path / "diff.html").read_text()
    assert "model.py" not in diff.to_html(tmp_path / "diff.html", source=False).read_text()


def test_a_pickle_that_refers_to_a_function_is_refused_by_name_and_nothing_runs(tmp_path, store):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(wb.WorkbenchError, match=r"refers to \w+\.mkdir"):
        imported(tmp_path, {"segments": [MakesAFolder()]})
    assert not (tmp_path / "made").exists() and not store.exists()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"text",
        pickle.dumps(SNAPSHOT)[:-40],
        {"weights": 1},
        {"segments": 3},
        {"segments": [{"blocks": [1]}]},
        7,
        [],
    ],
    ids=["empty", "text", "cut", "other", "number", "blocks", "no dict", "nothing"],
)
def test_a_file_that_is_no_snapshot_is_refused_by_name(tmp_path, content):
    with pytest.raises(wb.WorkbenchError, match=r"s\.pickle"):
        imported(tmp_path, content)
