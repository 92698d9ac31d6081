"""Runs as the first release stored them. They are never written again: a later release must open these."""

import subprocess
import sys
from pathlib import Path

import workbench as wb

STORE = Path(__file__).with_name("format_1")


def test_a_profiled_run_opens_whole(tmp_path):
    run = wb.load("profiled", STORE)
    assert run.totals[["backend", "status"]].values.tolist() == [["eager", "ok"], ["aot_eager", "ok"]]
    assert (len(run.graphs), len(run.subgraphs), len(run.timings)) == (2, 2, 8)
    assert run.breaks[["file", "line"]].values.tolist() == [["model.py", 11]]
    assert run.nodes.fwd_flops[0] == 2 * 2 * 4 * 4
    assert "addmm" in run.code("g0.s0", "aot_eager")
    assert "aten::relu" in set(run.diff().nodes.ops_a)
    assert run.alive_at_peak().size_bytes.sum() == run.totals.peak_bytes[0]
    assert "relu" in run.write_repro("g0.s0", "aot_eager", tmp_path / "repro.py").read_text()


def test_imported_runs_open_whole():
    trace = wb.load("trace", STORE)
    assert trace.events.dropna(subset="op")[["name", "op", "step"]].values.tolist() == [
        ["gemm", "aten::mm", 1]
    ]
    assert trace.steps.idle_us.tolist() == [91] and trace.trace_path().exists()
    snapshot = wb.load("snapshot", STORE)
    assert (snapshot.totals.peak_bytes[0], len(snapshot.segments)) == (4616, 2)


def test_each_gives_a_report_and_a_diff_without_torch(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import workbench as wb\n"
        "for name in wb.runs(sys.argv[1]).name:\n"
        "    run = wb.load(name, sys.argv[1])\n"
        "    run.to_html(f'{name}.html')\n"
        "    wb.diff(run, 'profiled', store=sys.argv[1]).to_html(f'{name}-diff.html')"
    )
    subprocess.run([sys.executable, "-c", script, STORE], cwd=tmp_path, check=True)
    assert len(list(tmp_path.glob("*.html"))) == 6
