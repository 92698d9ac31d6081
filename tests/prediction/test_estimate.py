import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.models import Checkpointed, Tower, allocated_peak_bytes, finding, line_of, profile

MIB = 2**20


@pytest.fixture(params=["estimate", "profile"])
def nodes_of(request):
    """Returns the node profile from fake tensors, and the one from a real run."""

    def nodes(fn, *args):
        if request.param == "estimate":
            return wb.estimate(fn, args).nodes
        return profile(fn, *args, backends=("eager",), memory=True, end_to_end=False).nodes

    return nodes


def weights(*shape):
    return torch.randn(*shape, requires_grad=True)


@pytest.mark.parametrize(
    ("fn", "shapes", "forward", "backward_ratio"),
    [
        (lambda x, w, b: F.linear(x, w, b), [(5, 3, 7), (11, 7), (11,)], 2 * 15 * 7 * 11, 2),
        (
            lambda *qkv: F.scaled_dot_product_attention(*qkv),
            [(2, 3, 5, 8)] * 3,
            2 * 2 * (2 * 3 * 5 * 5 * 8),
            2.5,
        ),
        (
            lambda x, w: F.conv2d(x, w, groups=4),
            [(2, 8, 6, 6), (12, 2, 3, 3)],
            2 * (2 * 12 * 4 * 4) * (2 * 9),
            2,
        ),
        (
            lambda x, w: F.conv_transpose1d(x, w, stride=2),
            [(2, 4, 5), (4, 6, 3)],
            2 * (2 * 4 * 5) * (6 * 3),
            2,
        ),
    ],
    ids=["linear", "attention", "grouped", "transposed"],
)
def test_flops_equal_the_hand_formulas(nodes_of, fn, shapes, forward, backward_ratio):
    nodes = nodes_of(fn, *(weights(*shape) for shape in shapes))
    assert nodes[["fwd_flops", "bwd_flops"]].values.tolist() == [[forward, backward_ratio * forward]]


def test_an_operator_without_a_formula_is_uncounted_and_a_view_is_free(nodes_of):
    nodes = nodes_of(lambda x: x.t().cumsum(0), torch.randn(3, 3)).set_index("target")
    assert nodes.fwd_flops["t"] == 0
    assert nodes.fwd_flops.isna()["cumsum"] and nodes.uncounted["cumsum"] == "cumsum"
    assert nodes.bwd_flops.isna().all()


def test_views_and_in_place_results_count_once(nodes_of):
    nodes = nodes_of(lambda x: (x * 2).relu_().view(512, 512).t()[:1], weights(MIB // 4))
    assert nodes.fwd_out_bytes.tolist() == [MIB, 0, 0, 0, 0]
    assert nodes.fwd_in_bytes.tolist() == [0, MIB, 0, 0, 0]


def test_saved_and_gradient_bytes_are_told_apart(nodes_of):
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32))
    linear, norm = nodes_of(model, torch.randn(8, 16)).itertuples()
    assert (linear.module, linear.fwd_in_bytes, linear.fwd_out_bytes) == ("0", 8 * 16 * 4, 8 * 32 * 4)
    assert linear.bwd_out_bytes == (16 * 32 + 32) * 4
    assert (norm.fwd_in_bytes, norm.fwd_tmp_bytes) == (8 * 32 * 4, 2 * 8 * 4)


def test_a_slice_keeps_its_whole_storage_alive():
    run = wb.estimate(lambda x: (x * 2).relu_().view(512, 512).t()[:1], torch.ones(MIB // 4))
    assert run.memory.allocated_bytes.iloc[-1] == run.totals.peak_bytes[0] == 2 * MIB


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=4, vocab_size=2000, attn_pdrop=0)
    tokens = torch.randint(2000, (2, 64))
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens, "labels": tokens}


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_estimate_of_a_meta_model_is_the_real_ones_measured_peak(checkpointing):
    model, inputs = gpt2()
    with torch.device("meta"):
        meta = gpt2()[0]
    for each in (model, meta) if checkpointing else ():
        getattr(each, "activation_checkpointing_enable", each.gradient_checkpointing_enable)()

    def step():
        (output := model(**inputs)).loss.backward()
        return output

    measured = allocated_peak_bytes(step) + sum(p.nbytes for p in model.parameters())
    assert wb.estimate(meta, (), inputs).totals.peak_bytes[0] == pytest.approx(measured, rel=0.01)
    assert all(p.is_meta and p.grad is None for p in meta.parameters())


def test_a_model_that_could_never_fit_is_estimated_with_its_optimizer():
    with torch.device("meta"):
        model, x = nn.Linear(2**20, 2**20, bias=False), torch.empty(1, 2**20)
    owners = wb.estimate(model, x, optimizer="adamw").alive_at_peak().groupby("category").size_bytes.sum()
    assert owners[["parameters", "gradients", "optimizer state"]].tolist() == pytest.approx(
        [2**42, 2**42, 2**43]
    )


def test_the_users_model_optimizer_and_generator_are_left_alone():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

    def step(x):
        (loss := model(x).sum()).backward()
        optimizer.step()
        return loss.item()

    weight, random_state = model[0].weight, torch.get_rng_state()
    own, given = wb.estimate(step, x), wb.estimate(model, x, optimizer=optimizer)
    for run in (own, given):
        assert run.memory[run.memory.category == "optimizer state"].size_bytes.sum() == (16 + 3 * 4) * 4
    assert finding(own, "value-unknown").line == line_of(step, "item")
    assert model[0].weight is weight and weight.grad is None and not optimizer.state
    assert model[1].num_batches_tracked == 0 and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("target", ["nonzero", "getitem", "bool", "item"])
def test_the_estimate_names_the_node_at_which_it_has_to_stop(target):
    def fn(x):
        return ways[target](x)

    ways = {
        "nonzero": lambda x: x.nonzero(),
        "getitem": lambda x: x[x > 0],
        "bool": lambda x: x.sum() > 0 and x,
        "item": lambda x: x[: int(x.sum().item())],
    }

    with pytest.raises(
        wb.WorkbenchError,
        match=rf"node {target}, at .*test_estimate\.py:{ways[target].__code__.co_firstlineno}",
    ):
        wb.estimate(fn, torch.randn(4))


def test_code_may_branch_on_integer_inputs_and_on_tensors_that_it_fills():
    def fn(x, lengths):
        padded = torch.zeros(int(lengths.max()), 4)
        padded[:2] = x
        return padded.sum(0)

    assert wb.estimate(fn, (torch.randn(2, 4), torch.tensor([3, 9]))).nodes.fwd_out_bytes.max() == 9 * 4 * 4


@pytest.mark.parametrize("model", [Tower(width=64), Checkpointed(width=4)], ids=["plain", "checkpointed"])
def test_a_profiled_run_holds_the_estimate_beside_its_measurement(model):
    x = torch.randn(4096, 4)
    run = profile(model, x, backends=("eager",), memory=True)
    (total,) = run.totals.itertuples()
    assert total.predicted_peak_bytes == wb.estimate(model, x).totals.peak_bytes[0]
    assert total.prediction_error == pytest.approx(total.predicted_peak_bytes / total.peak_bytes - 1)
    assert abs(total.prediction_error) < 0.05
    assert run.memory.groupby("source").allocated_bytes.max().tolist() == [
        total.peak_bytes,
        total.predicted_peak_bytes,
    ]


def test_a_custom_functions_backward_counts_and_its_weight_gets_no_gradient():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, x, w):
            context.save_for_backward(x)
            return x @ w

        @staticmethod
        def backward(context, gradient):
            return None, context.saved_tensors[0].t() @ gradient

    w = weights(3, 5)
    nodes = wb.estimate(lambda x: Product.apply(x, w), torch.randn(2, 3)).nodes
    assert nodes[["target", "fwd_flops", "bwd_flops"]].values.tolist() == [
        ["Product", 0, 60],
        ["matmul", 60, 0],
    ]
    assert w.grad is None


@pytest.mark.parametrize(
    "fn",
    [
        torch.vmap(torch.func.grad(lambda v: v.sin().sum())),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
    ids=["vmap", "cond"],
)
def test_transforms_and_conditions_are_estimated(fn):
    x = torch.randn(64, 64)
    fn(x)
    assert wb.estimate(fn, x).totals.peak_bytes[0] == pytest.approx(
        allocated_peak_bytes(lambda: fn(x)) + x.nbytes, rel=0.02
    )


def test_an_lstms_workspace_is_said_to_be_unknown():
    assert "too low" in finding(wb.estimate(nn.LSTM(4, 4), torch.randn(3, 2, 4)), "workspace-unknown").message


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_backward_counts_its_recomputation(reentrant):
    block = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Tanh())
    nodes = wb.estimate(lambda x: checkpoint(block, x, use_reentrant=reentrant), weights(4, 8)).nodes
    assert nodes.bwd_flops.sum() == 3 * nodes.fwd_flops.sum() == 3 * 2 * (2 * 4 * 8 * 8)


def test_torchs_fused_inference_layers_have_flops_and_a_caveat():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(3, 5, 8)
    attention = 2 * 15 * 4 * 8 * 8 + 4 * 3 * 5 * 5 * 8
    for fn, flops in ((layer, attention + 4 * 15 * 8 * 16), (lambda x: layer.self_attn(x, x, x), attention)):
        with torch.no_grad():
            estimated, profiled = wb.estimate(fn, x), profile(fn, x, backends=("eager",), memory=True)
        assert estimated.nodes.fwd_flops.sum() == profiled.nodes.fwd_flops.sum() == flops
        assert "too low" in finding(estimated, "workspace-unknown").message
    assert wb.estimate(layer.train(), x).findings.query("code == 'workspace-unknown'").empty


def test_a_branch_on_a_random_number_is_pointed_out():
    def fn(x):
        return x.sin() if torch.rand([]) < 0.5 else x

    assert finding(wb.estimate(fn, torch.randn(3)), "value-drawn").line == line_of(fn, "rand")


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [
        (torch.optim.Adam(Tower().parameters()), "none of the parameters"),
        (lambda parameters: None, "returned NoneType"),
        ("lbfgs", "closure"),
        ("sparseadam", "dense gradients"),
    ],
)
def test_an_optimizer_that_cant_step_the_model_is_refused(optimizer, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.estimate(Tower(), torch.randn(2, 4), optimizer=optimizer)


def test_a_function_that_is_compiled_as_one_graph_is_estimated():
    compiled = torch.compile(lambda x: x.sin(), backend="eager", fullgraph=True)
    assert wb.estimate(lambda x: compiled(x), torch.ones(8)).totals.peak_bytes[0] == 2 * 8 * 4


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() == "AVX512", reason="oneDNN has other kernels")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(64, 64, 3, padding=1), (8, 64, 2, 2)),
        (nn.Conv2d(3, 64, 16, stride=16), (2, 3, 64, 64)),
        (nn.Conv1d(64, 64, 3, dilation=4), (4, 64, 100)),
    ],
)
def test_a_convolution_that_onednn_unfolds_has_its_scratch_counted(layer, shape):
    x = torch.randn(shape)
    predicted_bytes = wb.estimate(layer, x, loss=lambda y: y.square().sum()).totals.peak_bytes[0]
    held_bytes = sum(t.nbytes for t in (x, *layer.parameters()))

    def step():
        output = layer(x)
        output.square().sum().backward()

    assert predicted_bytes == pytest.approx(held_bytes + allocated_peak_bytes(step), rel=0.01)
