import pytest
import torch

import workbench as wb
from tests.models import broken, finding, profile
from tests.stored import stored_run

TOTALS = [{"backend": "eager", "step_us": 1000, "peak_bytes": 10_000}]


def row(code, severity="warning", **more):
    return {"code": code, "severity": severity, "message": code, **more}


def test_findings_rank_by_severity_then_wrong_results_then_cost_with_the_unknown_above_the_negligible(store):
    findings = [
        row("info that costs all", "info", cost_us=1000),
        row("0.1% of a step", cost_us=1),
        row("unknown"),
        row("5% of 1,000 steps", cost_once_s=0.05),
        row("20% of a step", cost_us=200),
        row("10% of the peak", cost_bytes=1000),
        row("memory-growth", cost_bytes=5),
        row("backend-failed", "error", cost_us=900),
        row("backend-mismatch", "error"),
    ]
    assert stored_run(store, totals=TOTALS, findings=findings).findings.code.tolist() == [
        "backend-mismatch",
        "backend-failed",
        "memory-growth",
        "20% of a step",
        "10% of the peak",
        "5% of 1,000 steps",
        "unknown",
        "0.1% of a step",
        "info that costs all",
    ]


def test_findings_without_stored_costs_get_those_of_their_own_breaks_and_recompiles(store):
    place = {"file": "a.py", "line": 3}
    breaks = [
        {**place, "cause": cause, "summary": f"it calls {cause}", "cost_us": cost_us}
        for cause, cost_us in (("print", 40), ("item", 600), ("hook", None))
    ]
    findings = [row("graph-break", message=f"Graph break: {each['summary']}.", **place) for each in breaks]
    findings.append(row("recompile", message="Compile time lost: 3.00 s.", **place))
    recompiles = [
        {**place, "compile_s": 1},
        {**place, "compile_s": 2},
        {"file": "b.py", "line": 3, "compile_s": 9},
    ]
    found = stored_run(store, totals=TOTALS, findings=findings, breaks=breaks, recompiles=recompiles).findings
    assert found.cost_once_s[0] == 3
    assert found.cost_us.fillna(-1).tolist() == [-1, 600, 40, -1]


def test_a_real_break_costs_its_time_outside_graphs():
    run = profile(broken, torch.ones(2), backends=("eager",))
    assert finding(run, "graph-break").cost_us == run.breaks.cost_us.item() > 0


@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_jobs_break_costs_its_time_in_one_step_and_nothing_if_the_job_doesnt_compile(is_compiled):
    class Model(torch.nn.Module):
        def forward(self, x):
            return broken(x)

    model = torch.compile(Model(), backend="eager") if is_compiled else Model()
    with wb.capture(backends=(), trace=False, memory=False) as recording:
        for _ in range(4):
            model(torch.ones(2))
    run = recording.run
    expected = run.breaks.cost_us.item() / 4 if is_compiled else float("nan")
    assert finding(run, "graph-break").cost_us == pytest.approx(expected, nan_ok=True)
