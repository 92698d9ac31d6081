"""Results are measured, stored and shown in the order that answers soonest."""

import pytest
import torch

import workbench as wb
from tests.models import Tower, assert_all_ok, distorting, profile
from workbench.views import progress


@pytest.fixture
def states(monkeypatch):
    """The run as another process would load it, each time that there is something new to show."""
    seen = []

    def load(self, folder):
        run = wb.load(str(folder))
        seen.append((run.totals.copy(), run.timings.copy(), run.graphs))

    monkeypatch.setattr(progress._TerminalProgress, "show_run", load)
    return seen


def test_eager_comes_first_then_the_costliest_subgraph_then_an_estimate_and_the_whole_step_last(states):
    run = profile(Tower(layers=8, width=256), torch.randn(256, 4), split="module", trace=True)
    captured, eager, first, *_, estimate, whole = states
    assert len(captured[2]) == 1 and captured[0].step_us.isna().all()
    assert eager[0].step_us.notna().tolist() == [True, False] and eager[1].verdict.isna().all()
    blocks = set(run.subgraphs[run.subgraphs.label.str.startswith("blocks")].subgraph)
    assert set(first[1].dropna(subset="verdict").subgraph) == blocks
    assert set(first[0].status) == {"skipped"}
    assert set(estimate[0].basis) == {"parts"} and estimate[0].verdict.notna().all()
    assert set(whole[0].basis) == {"step"}
    assert whole[0].step_us.tolist() == run.totals.step_us.tolist()
    assert_all_ok(run)
    assert "unchecked" not in {*run.timings.check, *run.findings.code}


def test_the_terminal_prints_each_verdict_before_it_goes_on(monkeypatch, capfd):
    monkeypatch.setattr(progress, "_QUIET_S", 0)
    backends = {"eager": None, "same": "dynamo-eager", "wrong": distorting(lambda y: y + 1)}
    run = profile(Tower(), torch.randn(8, 4), split="module", backends=backends, trace=True)
    lines = [line.split(" s  ", 1)[1] for line in capfd.readouterr().err.splitlines()]

    def position(*words):
        return next(n for n, line in enumerate(lines) if all(word in line for word in words))

    order = [
        position("the whole step: eager takes"),
        position("blocks.0", "forward: same is", "eager", "ratio"),
        position("blocks.0", "forward: wrong has status mismatch"),
        position("tracing", "blocks.0"),
        position("the whole step: same is", f"ratio {run.totals.ratio[1]:.2f}"),
    ]
    assert order == sorted(order)
