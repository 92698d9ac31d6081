import time

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import finding, line_of, profile
from tests.stored import stored_run
from workbench.analysis.conclusions import conclusions
from workbench.analysis.speedup import explanation
from workbench.analysis.speedup.attribution import GUARDS, OPERATORS, OUTSIDE_OPERATORS, WRAPPERS, Attribution
from workbench.analysis.speedup.slow_kernels import slow_kernel_findings
from workbench.measure import time_breakdown
from workbench.watch import step_breakdown

MATMUL_BOUND = {"library": 800, "fusible": 150, "python": 50}
DETAILS = {"library": "matrix products", "outside": "Python around graph breaks"}


def totals(ratio, verdict):
    def row(backend, ratio, verdict):
        ratios = dict.fromkeys(("ratio", "ratio_low", "ratio_high"), ratio)
        return {
            "backend": backend,
            "status": "ok",
            "basis": "step",
            "step_us": 1000 * ratio,
            "verdict": verdict,
            **ratios,
        }

    return [row("eager", 1, "baseline"), row("inductor", ratio, verdict)]


@pytest.fixture
def explained(store):
    """Gives the finding and the summary's sentences, for the parts' times under eager and Inductor."""

    def explain(eager, inductor, ratio=1.0, verdict="same", meta=None, **tables):
        rows = [
            {
                "backend": backend,
                "basis": "step",
                "part": part,
                "detail": DETAILS.get(part, ""),
                "time_us": us,
            }
            for backend, parts in (("eager", eager), ("inductor", inductor))
            for part, us in parts.items()
        ]
        run = stored_run(
            store, meta, totals=totals(ratio, verdict), breakdown=rows, graphs=[{"graph": "g0"}], **tables
        )
        names = ("totals", "breakdown", "breaks", "observed")
        found = explanation.explain({name: getattr(run, name) for name in names}, run.meta)
        return found and found.finding(), {each.topic: each.text for each in conclusions(run)}

    return explain


def test_a_step_of_matrix_products_has_a_low_limit(explained):
    found, said = explained(MATMUL_BOUND, {"library": 800, "fusible": 100, "overhead": 100})
    assert (
        "eager is 80% library calls (matrix products), 15% work that can be fused and 5% Python"
        in found.message
    )
    assert "at most 1.25× as fast" in found.message and "rough" not in found.message
    assert "80% of the time of inductor is library calls" in said["Why"] and "1.25×" in said["Why"]
    assert said["Next"].startswith("Make the library calls cheaper")


def test_a_clear_gain_needs_no_explanation(explained):
    found, said = explained(MATMUL_BOUND, {"library": 800}, 0.8, "faster")
    assert found is None and "Why" not in said


def test_a_loss_is_put_down_to_the_part_that_grew_and_not_to_the_largest(explained):
    found, said = explained(MATMUL_BOUND, {"library": 800, "fusible": 100, "overhead": 600}, 1.5, "slower")
    assert "inductor takes longer mostly in guards and wrappers, with 600 µs against none" in said["Why"]
    assert found.fix.startswith("Give each compiled call more work")


def test_time_at_breaks_gives_two_limits_and_percentages_that_add_up(explained):
    thirds = {"library": 1000, "fusible": 1000, "outside": 1000}
    found, _ = explained(thirds, thirds, breaks=[{"line": 1}])
    assert (
        "34% library calls (matrix products), 33% work that can be fused and 33% time outside"
        in found.message
    )
    assert "at most 1.50× as fast; with no time outside graphs, the limit would be 3.00×" in found.message
    assert "rough, because the work took up to 3.0× as long under the profiler" in found.message


def test_without_a_trace_the_shares_are_unknown(explained):
    found, said = explained({}, {}, meta={"options": {"trace": False}})
    assert found.message.endswith("is unknown, because the run has trace=False.") and "Why" not in said


def kernel_findings(store, eager_us, kernel_us, verdict="slower", ratio=1.5):
    """Each list has the time of one node in five executions."""

    def event(backend, step, time_us):
        kind, name = ("op", "aten::relu") if backend == "eager" else ("kernel", "cpp_fused_relu_0")
        place = {"subgraph": "s0", "phase": "forward", "nodes": "relu", "device": "cpu"}
        return {
            "backend": backend,
            "step": step,
            "event": step,
            "kind": kind,
            "name": name,
            "self_us": time_us,
            **place,
        }

    sides = {"eager": eager_us, "inductor": kernel_us}
    run = stored_run(
        store,
        totals=totals(ratio, verdict),
        subgraphs=[{"graph": "g0", "subgraph": "s0", "measured_as": "s0", "label": "s0", "calls": 1}],
        nodes=[
            {"graph": "g0", "subgraph": "s0", "node": "relu", "target": "relu", "file": "net.py", "line": 7}
        ],
        timings=[
            {"backend": name, "subgraph": "s0", "phase": "forward", "verdict": verdict} for name in sides
        ],
        steps=[{"backend": name, "step": 0, "device": "cpu", "is_remnant": False} for name in sides],
        events=[{**event(name, 0, times[0]), "calls": 1} for name, times in sides.items()],
        repeats=[event(name, n, times[n]) for name, times in sides.items() for n in range(1, 5)],
    )
    return list(slow_kernel_findings(run))


STEADY = [200, 205, 198, 202, 200]


def test_a_slow_kernel_is_named_with_its_line(store):
    (found,) = kernel_findings(store, STEADY, [900, 910, 890, 905, 900])
    assert (found.code, found.severity, found.file, found.line) == ("slow-kernel", "warning", "net.py", 7)
    assert "900 µs, against 200 µs" in found.message and "cpp_fused_relu_0" in found.message
    assert kernel_findings(store, STEADY, [900] * 5, "unclear", 1.0)[0].severity == "info"


def test_a_kernel_that_is_always_far_slower_is_named_on_a_busy_machine_too(store):
    eager_us, kernel_us = [70, 400, 75, 300, 80], [2600, 9000, 2700, 6000, 1000]
    assert [found.line for found in kernel_findings(store, eager_us, kernel_us)] == [7]
    assert kernel_findings(store, eager_us, kernel_us, "unclear", 1.0) == []


@pytest.mark.parametrize(
    ("eager_us", "kernel_us"),
    [(STEADY, [5000, 201, 199, 203, 200]), (STEADY, [300, 120, 700, 150, 420]), ([4] * 5, [20] * 5)],
    ids=["one stall", "noise", "tiny"],
)
def test_a_kernel_is_not_called_slow_by_chance(store, eager_us, kernel_us):
    assert kernel_findings(store, eager_us, kernel_us) == []


def parts(run, backend):
    rows = run.breakdown[run.breakdown.backend == backend]
    assert rows.share.sum() == pytest.approx(1)
    return dict(zip(rows.part + ": " + rows.detail, rows.time_us, strict=True))


@torch.compiler.disable
def waiting(x):
    time.sleep(0.002)
    return x.exp()


def test_a_wait_at_a_break_is_outside_graphs_in_eager_too():
    run = profile(lambda x: waiting((x @ x).sin()).cos(), torch.ones(4, 4), trace=True)
    for backend in ("eager", "aot_eager"):
        found = parts(run, backend)
        assert sum(us for name, us in found.items() if name.startswith("outside")) >= 2000
        assert {"library: matrix products", "outside: operators"} <= found.keys()
        assert ("overhead: guards" in found) == (backend == "aot_eager")
    # Eager's fusible time is a difference of two measured times, which a stall can bring to 0.
    assert "fusible: operators" in parts(run, "aot_eager")


def test_eagers_operators_are_fusible_except_for_those_that_are_outside_graphs_when_compiled(monkeypatch):
    traced = iter([{OPERATORS: 100}, {OPERATORS: 60, OUTSIDE_OPERATORS: 30}])
    monkeypatch.setattr(Attribution, "times", lambda *args, **kwargs: next(traced))
    run = profile(lambda x: waiting(x.sin()).cos(), torch.ones(2), trace=True)
    assert parts(run, "eager") == {"fusible: operators": 70, "outside: operators": 30}


def test_a_stall_in_one_execution_is_in_no_share(monkeypatch):
    monkeypatch.setattr(time_breakdown, "_MOST_ROUNDS", 3)
    traced = iter([{WRAPPERS: 900, GUARDS: 5}, {WRAPPERS: 20, GUARDS: 700}, {WRAPPERS: 22, GUARDS: 6}] * 2)
    monkeypatch.setattr(Attribution, "times", lambda *args, **kwargs: next(traced))
    run = profile(lambda x: x.sin(), torch.ones(2), trace=True)
    assert parts(run, "aot_eager") == {"overhead: wrappers": 20, "overhead: guards": 5}


def test_a_step_without_a_graph_has_nothing_to_fuse():
    run = profile(nn.LSTM(2, 2), torch.ones(3, 1, 2), trace=True)
    assert "library: recurrent layers" in parts(run, "eager")
    assert set(run.breakdown.part) == {"library", "outside"}
    assert any(each.text.startswith("With no graph") for each in conclusions(run))


def test_a_watched_job_has_the_shares_of_its_graphs_and_of_its_real_step(monkeypatch):
    monkeypatch.setattr(step_breakdown, "NOTABLE_OVERHEAD", float("inf"))
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters())
    with wb.capture(backends=("eager", "aot_eager"), memory=False) as recording:
        for _ in range(6):
            model(torch.ones(1, 2, 3)).sum().backward()
            optimizer.step()
    run = recording.run
    assert set(run.breakdown.basis) == {"graphs", "observed"}
    assert not any(name.startswith("outside") for name in parts(run, "aot_eager"))
    real = parts(run, "observed")
    assert {"library: convolutions", "fusible: operators", "outside: the optimizer"} <= real.keys()
    assert sum(real.values()) == pytest.approx(run.observed.wall_us[[1, 4, 5]].median())


@pytest.mark.slow
def test_inductors_kernels_are_told_from_its_wrappers():
    run = profile(lambda x: (x @ x).sin(), torch.ones(4, 4), backends=("eager", "inductor"), trace=True)
    wanted = {
        "library: matrix products",
        "fusible: generated kernels",
        "overhead: guards",
        "overhead: wrappers",
    }
    assert parts(run, "inductor").keys() == {*wanted, "outside: Python and autograd"}


def in_place(x):
    wide = x.repeat(1024)
    wide.exp_()
    return wide.sum()


def test_a_peak_that_doubles_is_traced_to_the_line_that_works_in_place(tmp_path):
    run = profile(in_place, torch.ones(512), memory=True)
    found = finding(run, "compiled-peak")
    assert (found.file, found.line) == (__file__, line_of(in_place, "exp_"))
    assert found.cost_bytes == pytest.approx(512 * 1024 * 4, rel=0.01) and "works in place" in found.fix
    assert f"2.00 MiB of temporaries from test_little_gain.py:{found.line}" in found.message
    run.to_html(tmp_path / "report.html", source=False)
    assert "test_little_gain" not in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_without_a_timeline_the_holders_of_a_higher_peak_are_unknown():
    found = finding(profile(in_place, torch.ones(512)), "compiled-peak")
    assert found.message.endswith("What holds it is unknown, because the run has memory=False.")
    assert "compiled-peak" not in set(profile(in_place, torch.ones(4)).findings.code)
