"""Compile time by phase, and how the report shows what capture found."""

import logging

import pytest
import torch

import workbench as wb
from tests.dynamo.helpers import captured
from tests.models import Tower, profile
from workbench.compat.dynamo import compile_phases
from workbench.diagnostics.compile_times import Span, exclusive_seconds


def test_each_instant_counts_once_for_the_span_that_began_last():
    second = 10**9
    spans = [
        ("backend", 2, 9),
        ("tracing", 0, 10),
        ("kernel_build", 3, 6),
        ("kernel_build", 4, 8),
        ("guards", 20, 21),
    ]
    times = exclusive_seconds(Span(name, a * second, b * second) for name, a, b in spans)
    assert times == {"tracing": 3, "guards": 1, "backend": 2, "kernel_build": 5}


def test_timing_records_torchs_phases_and_leaves_nothing_behind():
    before = torch._dynamo.utils.ChromiumEventLogger.log_event_end
    with compile_phases.timing() as outer, compile_phases.timing() as inner:
        torch.compile(lambda x: x.sin(), backend="aot_eager")(torch.ones(2))
    assert list(inner) == ["tracing", "guards", "backend", "aot_autograd"]
    assert outer == inner
    assert torch._dynamo.utils.ChromiumEventLogger.log_event_end is before


def test_capture_has_the_phases_of_each_graph_and_a_recompile_costs_their_sum():
    run = captured(lambda x: x.sin(), (torch.ones(2),), (torch.ones(2, 2),), backend="aot_eager")
    assert set(zip(run.compiles.scope, run.compiles.backend, strict=True)) == {("capture", "aot_eager")}
    second = run.compiles[run.compiles.graph == "g1"]
    assert second.phase.tolist() == ["tracing", "guards", "backend", "aot_autograd"]
    assert run.recompiles.compile_s.tolist() == [pytest.approx(second.compile_s.sum())]


def test_a_compile_that_is_deferred_until_the_backward_pass_goes_with_its_graph():
    from torch._dynamo.backends.common import aot_autograd

    def backward_compiler(gm, example_inputs):
        with torch._dynamo.utils.dynamo_timed("GraphLowering.run"):
            return gm.forward

    backend = aot_autograd(fw_compiler=lambda gm, _: gm.forward, bw_compiler=backward_compiler)
    with wb.capture(backends=()) as recording:
        first = torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2, requires_grad=True))
        torch.compile(lambda x: x.cos(), backend="eager")(first).sum().backward()
    compiles = recording.run.compiles
    assert compiles[compiles.phase == "lowering"].graph.tolist() == ["g0"]


def test_each_measured_compile_is_listed_once():
    run = profile(Tower(layers=2), torch.ones(2, 4), backward=False)
    measured = run.compiles[run.compiles.scope != "capture"]
    assert set(measured.backend) == {"aot_eager"}
    assert set(measured.scope) == {"step", "subgraph"}
    assert set(measured.subgraph.dropna()) == set(run.subgraphs.measured_as) != set(run.subgraphs.subgraph)
    assert run.compiles[run.compiles.scope == "capture"].backend.isna().all()


def test_capture_puts_no_handler_on_the_log_that_would_slow_the_compile():
    log, seen = logging.getLogger("torch.__trace"), []
    captured(torch.sin, (torch.ones(2),), backend=lambda gm, _: seen.extend(log.handlers) or gm.forward)
    assert not [handler for handler in seen if type(handler).__module__.startswith("workbench")]


def test_the_report_shows_recompiles_and_can_leave_their_source_out(tmp_path):
    def fn(secret_name, option):
        print(secret_name + len(option))

    compiled = torch.compile(fn, backend="eager")
    with wb.capture(backends=()) as recording:
        for size, option in ((2, "secret one"), (2, "secret two"), (3, "secret two")):
            compiled(torch.ones(size), option)
    run = recording.run
    shown = run.to_html(tmp_path / "shown.html").read_text()
    hidden = run.to_html(tmp_path / "hidden.html", source=False).read_text()
    for text in ("Recompiles", "Compile time by phase", "the Python value of", "go into a graph"):
        assert text in shown and text in hidden
    for text in ("secret two", "secret_name", "mismatch at index", "test_compile_times"):
        assert text in shown and text not in hidden
