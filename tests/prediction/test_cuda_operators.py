"""Checks single operators in an estimate for a GPU, against torch's fake CUDA tensors or its source."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

import workbench as wb
from tests.models import finding, line_of
from tests.prediction.observations import Observations
from workbench.compat.fake_cuda.attention_choice import AttentionCall, choose
from workbench.prediction.devices import Gpu

MIB = 2**20
FLASH, EFFICIENT, CUDNN, MATH = (
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.MATH,
)


@pytest.fixture(autouse=True)
def an_a100(request, monkeypatch):
    """Hides this machine's GPU, whose first attention call also changes the order of the kernels."""
    if request.node.get_closest_marker("cuda"):
        yield
        return
    monkeypatch.setattr(Gpu, "at", lambda device: Gpu(device, "A100", (8, 0)))
    with sdpa_kernel([FLASH, EFFICIENT, MATH, CUDNN], set_priority=True):
        yield


def meta(*shape, dtype=torch.bfloat16, grad=True):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=grad)


class Results(TorchDispatchMode):
    """Lists each operator that computes something, with the dtypes and shapes of its results."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            tensors = result if isinstance(result, tuple) else (result,)
            self.seen.append((str(func), [(t.dtype, tuple(t.shape)) for t in tensors]))
        return result


@contextlib.contextmanager
def cuda_autocast(dtype):
    """Turns on torch's own kernels, which torch.autocast refuses to do without a GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", dtype is not None)
    torch.set_autocast_dtype("cuda", dtype or before)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


CALLS = [
    lambda low, full, index: F.linear(full, full),
    lambda low, full, index: torch.einsum("ij,jk->ik", full, full),
    lambda low, full, index: low.softmax(-1),
    lambda low, full, index: low.log_softmax(-1),
    lambda low, full, index: low.softmax(-1, dtype=low.dtype),
    lambda low, full, index: (low.sum(), low.sum(0), low.cumsum(0), low.mean(), index.sum()),
    lambda low, full, index: (low.exp(), low**2, 2**low, low.rsqrt(), low.tanh(), F.gelu(low)),
    lambda low, full, index: (low.norm(), torch.ops.aten.norm(low), torch.ops.aten.norm(low, 2, [0])),
    lambda low, full, index: F.layer_norm(low, (8,)),
    lambda low, full, index: F.group_norm(low, 2),
    lambda low, full, index: F.cross_entropy(low, index),
    lambda low, full, index: F.mse_loss(low, low),
    lambda low, full, index: (torch.addcmul(low, low, full), torch.addcmul(low, low, low)),
    lambda low, full, index: full.double() @ full.double(),
    lambda low, full, index: (F.dropout(low, 0.1), F.dropout(low, 0.1, inplace=True), F.dropout(low, 0.0)),
    lambda low, full, index: F.logsigmoid(low),
    lambda low, full, index: torch.native_batch_norm(low, None, None, None, None, True, 0.1, 1e-5),
]


@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16, None], ids=str)
def test_operators_and_dtypes_are_those_of_torchs_fake_cuda_tensors(autocast):
    def inputs(device):
        dtypes = (autocast or torch.bfloat16, torch.float32)
        floats = [torch.empty(8, 8, dtype=dtype, device=device) for dtype in dtypes]
        return *floats, torch.empty(8, dtype=torch.long, device=device)

    def record(*tensors):
        for call in CALLS:
            with Results() as results:
                call(*tensors)
            seen.add((call.__code__.co_firstlineno, results.seen))

    def step(*tensors):
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            record(*tensors)

    seen = Observations()
    with FakeTensorMode(), cuda_autocast(autocast):
        record(*inputs("cuda"))
    expected = seen.take()
    wb.estimate(step, inputs("meta"), device="cuda")
    assert seen.take() == expected


def test_autocast_refuses_the_loss_that_cuda_refuses():
    def step(x):
        with torch.autocast("cuda"):
            return F.binary_cross_entropy(x.sigmoid(), x.detach())

    with pytest.raises(RuntimeError, match="would fail on a GPU"):
        wb.estimate(step, meta(4), device="cuda")


@pytest.mark.parametrize(("cache", "casts"), [(True, 1), (False, 3)])
def test_a_weight_is_cast_once_in_a_region_and_freed_at_its_end(cache, casts):
    layer = nn.Linear(1024, 512, bias=False, device="meta")

    def step(x):
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=cache), torch.no_grad():
            results = [layer(x) for _ in range(3)]
        return results, x.new_empty(2 * MIB)

    memory = wb.estimate(step, meta(1, 1024), device="cuda").memory
    assert (memory.size_bytes == MIB).sum() == casts
    assert memory.allocated_bytes.max() == 2 * MIB + 2048 + 3 * 1024 + 4 * MIB


def test_dropout_saves_one_byte_for_each_element():
    nodes = wb.estimate(lambda x: F.dropout(x, 0.1), meta(MIB, dtype=torch.float32), device="cuda").nodes
    assert nodes[["fwd_tmp_bytes", "fwd_out_bytes"]].values.tolist() == [[MIB, 4 * MIB]]


@pytest.mark.parametrize(
    ("norm", "statistics"),
    [(nn.LayerNorm, 2 * 256), (nn.RMSNorm, 256), (lambda n, **kw: nn.BatchNorm1d(n, **kw), 2 * 64)],
    ids=["layer", "rms", "batch"],
)
def test_a_norm_saves_only_its_input_and_float32_statistics(norm, statistics):
    layer = norm(64, device="meta", dtype=torch.bfloat16)
    nodes = wb.estimate(layer, meta(256, 64), device="cuda").nodes
    assert nodes.fwd_tmp_bytes.sum() == 4 * statistics
    assert nodes.bwd_out_bytes.sum() == 2 * (256 * 64 + sum(p.numel() for p in layer.parameters()))


def test_a_gradient_penalty_can_differentiate_rms_norm_twice():
    def penalty(x):
        return torch.autograd.grad(F.rms_norm(x, [512]).sum(), x, create_graph=True)[0].square().sum()

    memory = wb.estimate(penalty, meta(1024, 512), device="cuda").memory
    assert memory.query("category == 'gradients'").size_bytes.sum() == MIB


def attention_call(dtype=torch.bfloat16, size=64, key_heads=8, key_length=128, mask=False, **settings):
    key, value = (meta(2, key_heads, key_length, size, dtype=dtype) for _ in range(2))
    attn_mask = meta(128, key_length, dtype=torch.bool, grad=False) if mask else None
    query = meta(2, 8, 128, size, dtype=dtype)
    return AttentionCall(query, key, value, attn_mask, enable_gqa=key_heads != 8, **settings)


ATTENTION_CASES = [
    # The settings, and the kernel on a V100, an A100, an A10 and an H100.
    ({}, (MATH, FLASH, FLASH, CUDNN)),
    ({"dtype": torch.float16, "dropout_p": 0.25}, (EFFICIENT, FLASH, FLASH, CUDNN)),
    ({"dtype": torch.float32}, (EFFICIENT,) * 4),
    ({"dtype": torch.float64}, (MATH,) * 4),
    ({"dtype": torch.float32, "size": 30}, (EFFICIENT, MATH, MATH, MATH)),
    ({"size": 30}, (MATH, FLASH, FLASH, FLASH)),
    ({"size": 208}, (MATH, FLASH, EFFICIENT, FLASH)),
    ({"size": 512}, (MATH, EFFICIENT, EFFICIENT, EFFICIENT)),
    ({"mask": True}, (MATH, EFFICIENT, EFFICIENT, CUDNN)),
    ({"key_heads": 2}, (MATH, FLASH, FLASH, CUDNN)),
    ({"key_heads": 2, "mask": True}, (MATH, MATH, MATH, CUDNN)),
    ({"key_heads": 2, "dtype": torch.float32}, (MATH,) * 4),
    ({"key_length": 64, "is_causal": True}, (MATH, EFFICIENT, EFFICIENT, CUDNN)),
]


@pytest.mark.parametrize(("settings", "kernels"), ATTENTION_CASES, ids=str)
def test_the_attention_kernel_is_the_one_that_torchs_source_picks(settings, kernels):
    call = attention_call(**settings)
    assert tuple(choose(call, gpu)[0] for gpu in ((7, 0), (8, 0), (8, 6), (9, 0))) == kernels


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [settings for settings, _ in ATTENTION_CASES], ids=str)
def test_the_attention_kernel_is_the_one_that_this_gpu_picks(settings):
    call = attention_call(**settings)
    real = {
        name: torch.zeros_like(value, device="cuda", requires_grad=value.requires_grad)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in vars(call).items()
    }
    assert int(choose(call, torch.cuda.get_device_capability())[0]) == torch._fused_sdp_choice(**real)


def test_the_users_settings_decide_among_the_attention_kernels():
    with sdpa_kernel([EFFICIENT, MATH]):
        assert choose(attention_call(), (8, 0))[0] == EFFICIENT
    with sdpa_kernel([CUDNN, FLASH], set_priority=True):
        assert choose(attention_call(), (8, 0))[0] == CUDNN
    with sdpa_kernel(FLASH), pytest.raises(RuntimeError, match="not flash, because there is a mask"):
        wb.estimate(F.scaled_dot_product_attention, (*attention_call().inputs, meta(128, 128)), device="cuda")


@pytest.mark.parametrize(
    ("kernel", "by_position", "scratch_mib"),
    [(FLASH, True, 128 + 2), (FLASH, False, 128 + 2 + 2 * 64), (EFFICIENT, True, 128 + 2)],
)
def test_attention_with_dropout_holds_no_scores(kernel, by_position, scratch_mib):
    """Three inputs, their gradients and the output take 64 MiB each, and the log-sum-exp takes 2 MiB."""

    def attention(*inputs):
        inputs = [tensor.transpose(1, 2) if by_position else tensor for tensor in inputs]
        result = F.scaled_dot_product_attention(*inputs, dropout_p=0.1)
        return result.transpose(1, 2) if by_position else result

    inputs = [meta(8, 4096, 16, 64) if by_position else meta(8, 16, 4096, 64) for _ in range(3)]
    with sdpa_kernel(kernel):
        run = wb.estimate(attention, inputs, device="cuda")
    assert run.totals.peak_bytes[0] == (7 * 64 + 2 + scratch_mib) * MIB + 2 * 512
    assert run.nodes.fwd_flops.sum() == 4 * 8 * 16 * 4096 * 4096 * 64


def test_grouped_queries_need_a_key_gradient_for_each_head():
    def attention(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, enable_gqa=True)

    (node,) = wb.estimate(attention, attention_call(key_heads=2).inputs, device="cuda").nodes.itertuples()
    query_bytes = 2 * 8 * 128 * 64 * 2
    copies, accumulators, expanded = 2 * query_bytes, 2 * query_bytes + 2 * 8 * 128 * 4, 2 * query_bytes
    assert node.bwd_tmp_bytes == copies + accumulators + expanded


def test_a_boolean_mask_is_saved_padded_in_the_querys_dtype():
    call = attention_call(key_length=100, mask=True)
    nodes = wb.estimate(F.scaled_dot_product_attention, (*call.inputs, call.attn_mask), device="cuda").nodes
    assert nodes.fwd_tmp_bytes[0] == 128 * 104 * 2 + 2 * 8 * 128 * 4 + 2 * 8


def test_unfused_attention_is_reported_with_its_cause_and_line():
    def attention(query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, 0.1, enable_gqa=True)

    call = attention_call(key_heads=2, mask=True)
    run = wb.estimate(attention, (*call.inputs, call.attn_mask), device="cuda")
    found = finding(run, "math-attention")
    assert "there is a mask" in found.message and "more heads than the key" in found.message
    assert found.line == line_of(attention, "scaled_dot")
    assert "native_dropout" in run.nodes.uncounted[0]


def test_attention_inside_torchs_own_layers_is_fused_too():
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True, device="meta")
    run = wb.estimate(layer, meta(1, 4096, 64, dtype=torch.float32), device="cuda")
    assert run.totals.peak_bytes[0] < 4096 * 4096 * 4


def test_a_convolution_has_none_of_the_cpus_scratch():
    layer = nn.Conv2d(16, 16, 4, stride=4, bias=False, device="meta").eval().requires_grad_(False)
    run = wb.estimate(layer, meta(4, 16, 64, 64, dtype=torch.float32, grad=False), device="cuda")
    assert run.totals.peak_bytes[0] == 4 * (16 * 16 * 16 + 4 * 16 * 64 * 64 + 4 * 16 * 16 * 16)
