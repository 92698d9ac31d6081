import importlib

import pytest
import torch
from torch import nn

from tests.models import Block, Tower, broken, line_of, profile
from tests.stored import stored_run
from workbench.analysis import line_costs, memory

CALL, SINE, SUM, OTHER = ("mine.py", 1), ("library.py", 10), ("library.py", 11), ("mine.py", 2)


def by_hand(store, eager_us):
    places = {"sin": SINE, "sum": SUM, "mm": OTHER}
    nodes = [
        {"graph": "g0", "subgraph": "s1" if node == "mm" else "s0", "node": node, "file": file, "line": line}
        | {"fwd_us": eager_us.get(node)}
        for node, (file, line) in places.items()
    ]
    callers = [
        {"graph": "g0", "node": node, "depth": 0, "file": CALL[0], "line": CALL[1]} for node in ("sin", "sum")
    ]
    common = {"kind": "kernel", "device": "cpu", "subgraph": "s0", "phase": "forward", "calls": 2}
    events = [
        {**common, "backend": "fusing", "name": "fused", "nodes": "sin,sum", "self_us": 40},
        {**common, "backend": "fusing", "name": "wrapper", "self_us": 5},
        {**common, "backend": "opaque", "name": "all", "self_us": 7},
    ]
    return line_costs.times_by_line(stored_run(store, nodes=nodes, callers=callers, events=events))


@pytest.mark.parametrize(("eager_us", "shares_us"), [({"sin": 30, "sum": 10}, (60, 20)), ({}, (40, 40))])
def test_a_fused_kernel_is_divided_by_eager_time_or_equally_and_its_caller_has_all(
    store, eager_us, shares_us
):
    costs = by_hand(store, eager_us)["fusing"]
    assert costs.own == dict(zip((SINE, SUM), shares_us, strict=True))
    assert costs.total[CALL] == 80 and costs.calls[CALL] == costs.own
    assert costs.divided == {SINE, SUM}
    assert costs.without_line == {"wrapper": 10}


def test_a_line_that_a_backend_didnt_trace_by_node_is_unknown(store):
    found = by_hand(store, {})
    assert found["fusing"].incomplete == {OTHER}
    assert found["opaque"].incomplete == {CALL, SINE, SUM, OTHER}


def test_a_line_counts_once_in_a_recursion():
    costs = line_costs.LineCosts()
    costs.add((CALL, CALL, CALL, SINE), 5, "sin")
    assert costs.total == {CALL: 5, SINE: 5}


def test_the_line_that_calls_the_blocks_has_their_time_and_memory():
    run = profile(Tower(2, 64), torch.randn(32, 4), backends=("eager",), trace=True, memory=True)
    call = (run.nodes.file[0], line_of(Tower.forward, "block(x)"))
    inside = run.events[(run.events.kind == "op") & (run.events.line == line_of(Block.forward, "relu"))]
    assert line_costs.times_by_line(run)["eager"].total[call] == pytest.approx(inside.self_us.sum())
    at_peak, allocated = line_costs.memory_by_line(run, memory.timeline(run.memory))
    assert at_peak.overall == run.totals.peak_bytes[0]
    assert call not in allocated.own and allocated.total[call] >= 2 * 4 * (32 * 64 * 4)


def test_callers_reach_across_graph_breaks_but_not_out_of_the_step():
    class Model(nn.Module):
        def forward(self, x):
            x = broken(x)
            return x.exp()

    def step(x):
        y = Model.forward(None, x)
        return y.tanh()

    run = profile(step, torch.ones(2), backends=())
    stacks = line_costs.node_stacks(run)
    lines = {
        row.target: [line for _, line in stacks[row.subgraph, row.node]] for row in run.nodes.itertuples()
    }
    outer, inner = line_of(step, "Model.forward"), line_of(Model.forward, "broken")
    assert {target.rpartition(".")[2]: found for target, found in lines.items()} == {
        "sin": [outer, inner, line_of(broken, "sin")],
        "cos": [outer, inner, line_of(broken, "cos")],
        "exp": [outer, line_of(Model.forward, "exp")],
        "tanh": [line_of(step, "tanh")],
    }


def test_a_librarys_long_function_is_stored_whole_with_its_name(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "long_model.py").write_text(
        "class Long:\n    def forward(x):\n" + "        # a remark\n" * 100 + "        return x.sin()\n"
    )
    monkeypatch.syspath_prepend(folder)
    run = profile(importlib.import_module("long_model").Long.forward, torch.ones(2), backends=())
    assert run.sources.line.tolist() == list(range(2, 104))
    assert set(run.sources.function) == {"Long.forward"}
