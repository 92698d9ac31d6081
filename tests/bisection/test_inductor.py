"""Faults inside Inductor itself, one at each stage."""

import contextlib
from unittest import mock

import pytest
import torch
from torch._inductor import config, decomposition
from torch.nn import functional

from tests.models import finding, line_of, profile
from tests.repro.elsewhere import endings_of

aten = torch.ops.aten


def step(x):
    y = functional.silu(x)
    y = y.t()
    return torch.relu(y)


def searched(x):
    return profile(step, x, backends=("inductor",), end_to_end=False)


@contextlib.contextmanager
def without_caches():
    """The caches' keys don't cover a patched table."""
    with config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.mark.slow
def test_a_bug_in_code_generation_is_traced_and_its_script_fails_without_the_workbench(tmp_path):
    with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        run = searched(torch.randn(4, 8))
    found = finding(run, "backend-mismatch")
    assert found.line == line_of(step, "relu")
    assert "starts in code generation, and is gone with eager's kernel for aten.relu.default" in found.message
    script = run.write_repro("g0.s0", "inductor", tmp_path / "relu.py", minimal=True)
    assert "silu" not in script.read_text()
    assert "differ from eager's" in endings_of(script)[0]


@pytest.mark.slow
def test_a_wrong_decomposition_of_a_gradient_is_named():
    table = {
        **decomposition.select_decomp_table(),
        aten.silu_backward.default: lambda gradient, x: gradient * x,
    }
    with without_caches(), mock.patch("torch._inductor.compile_fx.select_decomp_table", lambda: table):
        run = searched(torch.randn(4, 8, requires_grad=True))
    assert run.faults[["line", "phase", "stage", "stage_detail"]].to_numpy().tolist() == [
        [line_of(step, "silu"), "backward", "decompositions", "aten.silu_backward.default"]
    ]


@pytest.mark.slow
def test_a_wrong_graph_pass_is_named():
    def wrong_pass(graph):
        for node in graph.find_nodes(op="call_function", target=aten.relu.default):
            node.target = aten.abs.default

    with without_caches(), config.patch(post_grad_custom_post_pass=wrong_pass):
        run = searched(torch.randn(4, 8))
    assert run.faults[["line", "stage", "stage_detail"]].to_numpy().tolist() == [
        [line_of(step, "relu"), "graph-passes", "post_grad_custom_post_pass"]
    ]


@torch.library.custom_op("workbench_tests::doubles_unannounced", mutates_args=())
def doubles_unannounced(x: torch.Tensor) -> None:
    x.mul_(2)


doubles_unannounced.register_fake(lambda x: None)


@pytest.mark.slow
def test_an_undeclared_write_that_aot_autograd_drops_is_put_down_to_it():
    def writing(x):
        y = x.t()
        doubles_unannounced(y)
        return y

    run = profile(writing, torch.randn(4, 8), backends=("inductor",), end_to_end=False)
    assert run.faults[["line", "stage"]].to_numpy().tolist() == [
        [line_of(writing, "doubles_unannounced"), "aot-autograd"]
    ]
