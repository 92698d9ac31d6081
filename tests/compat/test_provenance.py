"""Calls in Inductor's generated code for which Inductor doesn't call its provenance hook."""

import re

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.codegen.triton import TritonScheduling

from tests.models import assert_all_ok, profile
from workbench.compat.inductor import provenance


def traced(fn, *args, trace=True):
    with config.patch(fx_graph_cache=False):
        run = profile(fn, *args, backends=("inductor",), trace=trace, end_to_end=False, split="graph")
    assert_all_ok(run)
    return run


def test_a_kernel_that_tritons_scheduling_comments_without_a_name_gets_its_nodes(monkeypatch):
    def as_a_mix_order_reduction(self, node_schedule, kernel_name=None):
        TritonScheduling.codegen_comment(self, node_schedule, None)

    monkeypatch.setattr(CppScheduling, "codegen_comment", as_a_mix_order_reduction)
    events = traced(lambda x: x.sin().exp(), torch.ones(5)).events
    assert events[events.kind == "kernel"].nodes.tolist() == ["sin,exp"]


def test_fallbacks_that_write_in_place_get_their_nodes_and_the_code_stays_the_same():
    def step(x, index, mask):
        scattered = x.scatter_reduce(0, index, x, "amax")
        return scattered.index_put((mask,), x[:3], accumulate=True)

    def statements(run):
        return [line for line in run.code("g0.s0", "inductor").splitlines() if not re.match(r"\s*#", line)]

    arguments = step, torch.arange(4.0), torch.tensor([1, 0, 1, 2]), torch.tensor([True, False, True, True])
    run = traced(*arguments)
    nodes = dict(zip(run.events.name, run.events.nodes, strict=True))
    assert (nodes["aten::scatter_reduce_"], nodes["aten::index_put_"]) == ("scattered", "index_put")
    assert statements(run) == statements(traced(*arguments, trace=False))


# The forms of these lines are those of Inductor's wrapper for a GPU.
GENERATED = """\
def call(args):
    # FX nodes: cumsum
    workspace_0 = empty_strided_cuda((64, ), (1, ), torch.uint8)
    workspace_0.zero_()
    triton_spl_fused_cumsum_0_r0_numel = math.ceil(s0 / 2)
    stream0 = get_raw_stream(0)
    triton_spl_fused_cumsum_0.run(arg0, buf0, workspace_0, 1, triton_spl_fused_cumsum_0_r0_numel)
    # FX nodes: layer_norm, mul
    workspace_1 = empty_strided_cuda((1024, ), (1, ), torch.float32)
    triton_per_fused_1.run(arg1, buf1, workspace_1, 4096, 32, stream=stream0)
    buf2 = workspace_1[0 * (16) * (32) : (0 + 1) * (16) * (32)].view(16, 32).sum(dim=0).view([32])
    buf3 = workspace_1[1 * 512 : (1 + 1) * 512].view(16, 32).sum(dim=0).to(torch.bfloat16)
    buf4 = uncommented(buf3)
"""


def test_the_calls_around_a_launch_share_its_nodes_and_never_take_them_away(tmp_path):
    (file := tmp_path / "generated.py").write_text(GENERATED)
    assert provenance.commented_calls(str(file)) == {
        **dict.fromkeys([4, 7], ("cumsum",)),
        **dict.fromkeys([10, 11, 12], ("layer_norm", "mul")),
    }


@pytest.mark.cuda
def test_the_backward_of_a_large_layer_norm_has_its_node():
    run = traced(nn.LayerNorm(768).cuda(), torch.randn(32768, 768, device="cuda", requires_grad=True))
    assert "mix order reduction" in run.code("g0.s0", "inductor")
    kernels = run.events[(run.events.kind == "kernel") & (run.events.phase == "backward")]
    assert set(kernels.nodes) == {"layer_norm"}
