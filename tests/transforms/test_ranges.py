import subprocess
from pathlib import Path

import pytest
import torch

from tests.models import Block, Checkpointed, Spy, assert_all_ok, needs_thunder, profile
from tests.processes import on_one_worker, run_python
from workbench.transforms import ranges

SCRIPT = """
import torch, workbench as wb

def layer(x, weight):
    product = x @ weight
    return product.tanh()

inputs = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
wb.profile(layer, inputs, backends="eager,aot_eager,thunder")
"""


@needs_thunder
@on_one_worker
def test_an_nvtx_listener_receives_nested_ranges_once(tmp_path):
    pytest.importorskip("nvtx")
    library, log = tmp_path / "listener.so", tmp_path / "nvtx.log"
    source = Path(__file__).with_name("nvtx_listener.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    done = run_python(SCRIPT, env={"NVTX_INJECTION64_PATH": str(library), "NVTX_LOG": str(log)})
    assert done.returncode == 0, done.stderr

    stack, paths = [], []
    for line in log.read_text().splitlines():
        if line == "-":
            stack.pop()
        else:
            stack.append(line[1:])
            paths.append(tuple(stack))

    def inside(backend, phase):
        outer = ("graph g0", "subgraph g0.s0 (layer)", f"backend {backend}", f"phase {phase}")
        assert paths.count(outer) == 1, "ranges belong in the traced pass alone"
        return [path[4] for path in paths if path[:-1] == outer]

    assert not stack
    assert {path[0] for path in paths} == {"graph g0"}
    assert inside("eager", "forward") == ["node product", "node tanh"]
    assert inside("eager", "backward") == ["node tanh", "node product"]
    assert {"node product (mm.default)", "node tanh (tanh.default)"} <= set(inside("aot_eager", "forward"))
    assert {"node product (mm.default)", "node tanh (tanh_backward.default)"} <= set(
        inside("aot_eager", "backward")
    )
    assert [name.split()[:2] for name in inside("thunder", "forward")] == [
        ["symbol", "matmul"],
        ["symbol", "tanh"],
    ]
    assert any(name.startswith("symbol matmul") for name in inside("thunder", "backward"))


def profiled_events(*args, **options):
    with torch.profiler.profile() as profiler:
        assert_all_ok(profile(*args, end_to_end=False, trace=True, **options))
    return profiler.events()


def enclosing(event):
    names = []
    while (event := event.cpu_parent) is not None:
        names.append(event.name)
    return [
        name
        for name in reversed(names)
        if name.split()[0] in ("graph", "subgraph", "backend", "phase", "node")
    ]


def test_the_same_ranges_reach_torch_profiler_around_the_operators():
    events = profiled_events(Block(), torch.randn(2, 8), backends=("eager",))
    outer = ["graph g0", "subgraph g0.s0 (forward)", "backend eager"]
    for operator, phase in (("aten::relu", "forward"), ("aten::threshold_backward", "backward")):
        found = [names for event in events if event.name == operator and (names := enclosing(event))]
        assert found == [[*outer, f"phase {phase}", "node relu"]]


def test_a_checkpoints_recomputation_has_ranges_too():
    events = profiled_events(Checkpointed(layers=1), torch.randn(2, 16), backends=("eager",))
    found = [names for event in events if event.name == "aten::sin" and (names := enclosing(event))]
    assert [names[3] for names in found if names[-1] == "node sin"] == ["phase forward", "phase backward"]


def test_a_fusing_backend_is_traced_as_it_was_compiled():
    spy = Spy(lambda *inputs: len(ranges._open))
    run = profile(Block(), torch.randn(2, 8), backends={"spy": spy}, end_to_end=False, trace=True)
    assert len(spy.graphs) == 1
    assert [n.op for n in spy.graphs[0].graph.nodes].count("call_function") == 3
    assert run.subgraphs.nodes[0] == 4
    assert {depth for depth in spy.seen if depth} == {4}
    assert spy.seen[-1] == 4


def test_the_traced_pass_can_be_switched_off():
    spy = Spy(lambda *inputs: len(ranges._open))
    profile(Block(), torch.randn(2, 8), backends={"spy": spy}, trace=False)
    assert set(spy.seen) == {0}


def test_a_failure_in_the_traced_pass_closes_its_ranges_and_keeps_the_measurements():
    spy = Spy(lambda *inputs: 1 / (not ranges._open))
    run = profile(Block(), torch.randn(2, 8), backends={"spy": spy}, trace=True)
    assert_all_ok(run)
    assert "trace-failed" in set(run.findings.code)
    assert not ranges._open
