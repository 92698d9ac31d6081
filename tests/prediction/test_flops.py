import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

import workbench as wb
from tests.models import profile
from workbench.analysis.conclusions import conclusions
from workbench.analysis.line_costs import flops_by_line
from workbench.prediction.flops import flops_of
from workbench.prediction.step_flops import FlopTracker
from workbench.views import sheets

aten = torch.ops.aten


def counted(fn, *args):
    """The FLOPs of a real forward and backward pass. None may be missing."""
    with (tracker := FlopTracker()).tracking():
        output = fn(*args)
        if (first := torch.utils._pytree.tree_leaves(output)[0]).requires_grad:
            first.abs().sum().backward()
    rows = tracker.rows(by_module=False)
    assert not any(row["uncounted"] for row in rows)
    return sum(row["fwd_flops"] for row in rows), sum(row["bwd_flops"] for row in rows)


def weights(*shape):
    return torch.randn(*shape, requires_grad=True)


@pytest.mark.parametrize(
    ("layer", "per_token"),
    [
        (nn.LSTM(8, 16), 4 * 16 * (8 + 16)),
        (nn.LSTM(8, 16, bias=False, batch_first=True), 4 * 16 * (8 + 16)),
        (nn.LSTM(8, 16, 2, bidirectional=True), 2 * 4 * 16 * (8 + 16 + 32 + 16)),
        (nn.LSTM(8, 16, proj_size=4), 4 * 16 * (8 + 4) + 16 * 4),
        (nn.GRU(8, 16, 2), 3 * 16 * (8 + 16 + 16 + 16)),
        (nn.RNN(8, 16, bidirectional=True), 2 * 16 * (8 + 16)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_recurrent_layer_takes_two_flops_for_each_weight_and_token(layer, per_token):
    x = torch.randn(5, 2, 8)
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 3])
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert counted(layer, x)[0] == 2 * 10 * per_token
            assert counted(layer, packed)[0] == 2 * 8 * per_token


def test_a_fused_lstm_counts_as_much_as_its_decomposition_in_both_passes():
    layer, args = nn.LSTM(8, 16, 2), (weights(5, 2, 8), (weights(2, 2, 16), weights(2, 2, 16)))
    with torch.backends.mkldnn.flags(enabled=False), FlopCounterMode(display=False) as peer:
        layer(*args)[0].sum().backward()
    total = peer.get_total_flops()
    assert counted(layer, *args) == (total / 3, 2 * total / 3)
    assert wb.estimate(layer, args).nodes[["fwd_flops", "bwd_flops"]].sum().tolist() == [
        total / 3,
        2 * total / 3,
    ]


def test_cudnns_recurrent_operators_are_counted_from_their_arguments():
    x, held = torch.empty(5, 2, 8), list(nn.GRU(8, 16).parameters())
    forward = 2 * 10 * 3 * 16 * (8 + 16)
    assert flops_of(aten._cudnn_rnn.default, (x, held), {}, None) == forward
    schema = aten._cudnn_rnn_backward.default._schema
    assert [schema.arguments[n].name for n in (0, 1, -1)] == ["input", "weight", "output_mask"]
    for trains_weights in (False, True):
        args = x, held, [True, True, False, trains_weights]
        assert flops_of(aten._cudnn_rnn_backward.default, args, {}, None) == (1 + trains_weights) * forward


@pytest.mark.cuda
def test_an_lstm_on_a_gpu():
    forward = 2 * 10 * 4 * 16 * (8 + 16)
    assert counted(nn.LSTM(8, 16).cuda(), torch.randn(5, 2, 8).cuda()) == (forward, 2 * forward)


def grouped(a, b):
    return F.grouped_mm(a.bfloat16(), b.bfloat16(), offs=torch.tensor([8, 24], dtype=torch.int32))


def positive(matrix):
    return matrix * 0.01 + torch.eye(matrix.shape[-1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("fn", "shapes", "flops"),
    [
        (torch.mv, [(3, 5), (5,)], 2 * 15),
        (torch.dot, [(5,), (5,)], 2 * 5),
        (torch.addmv, [(3,), (3, 5), (5,)], 2 * 15),
        (torch.addbmm, [(3, 7), (2, 3, 5), (2, 5, 7)], 2 * 2 * 3 * 5 * 7),
        (torch.matmul, [(2, 1, 3, 5), (4, 5, 7)], 2 * 8 * 3 * 5 * 7),
        (F.linear, [(2, 3, 5), (7, 5)], 2 * 6 * 5 * 7),
        (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(2, 3, 5), (2, 7, 5)], 2 * 2 * 3 * 5 * 7),
        (lambda a, b: torch.tensordot(a, b, 1), [(3, 5), (5, 7)], 2 * 3 * 5 * 7),
        (F.bilinear, [(2, 3), (2, 5), (7, 3, 5)], 2 * 2 * 7 * 5 * (3 + 1)),
        (F.conv2d, [(2, 4, 6, 6), (5, 4, 3, 3)], 2 * (2 * 5 * 4 * 4) * 4 * 9),
        (F.conv_transpose2d, [(2, 4, 6, 6), (4, 5, 3, 3)], 2 * (2 * 4 * 6 * 6) * 5 * 9),
        (F.scaled_dot_product_attention, [(2, 3, 5, 8)] * 3, 4 * 2 * 3 * 5 * 5 * 8),
        (nn.LSTMCell(8, 16), [(2, 8)], 2 * 2 * 4 * 16 * 24),
        (nn.GRUCell(8, 16), [(2, 8)], 2 * 2 * 3 * 16 * 24),
        (nn.RNNCell(8, 16), [(2, 8)], 2 * 2 * 16 * 24),
        (grouped, [(24, 8), (2, 8, 16)], 2 * 24 * 8 * 16),
        (lambda a, b: torch._int_mm(a.char(), b.char()), [(24, 8), (8, 16)], 2 * 24 * 8 * 16),
        (lambda x: torch.eye(6).to_sparse() @ x, [(6, 4)], 2 * 6 * 4),
        (torch.cdist, [(3, 5), (7, 5)], 2 * 3 * 7 * 5),
        (torch.cdist, [(30, 5), (7, 5)], 2 * 30 * 7 * 5),
        (F.pdist, [(4, 5)], 2 * 6 * 5),
        (torch.fft.rfft, [(3, 16)], 3 * 2.5 * 16 * 4),
        (lambda x: torch.fft.fft2(x + 0j), [(3, 4, 8)], 3 * 5 * 32 * 5),
        (lambda x: torch.fft.irfft(x + 0j), [(3, 9)], 3 * 2.5 * 16 * 4),
        (lambda a: torch.linalg.cholesky(positive(a)), [(2, 6, 6)], 2 * 6**3 / 3),
        (lambda a: torch.linalg.inv(positive(a)), [(6, 6)], 2 * 6**3),
        (lambda a, b: torch.linalg.solve(positive(a), b), [(6, 6), (6, 4)], 2 / 3 * 6**3 + 2 * 36 * 4),
        (lambda a, b: torch.linalg.solve_triangular(a, b, upper=True), [(6, 6), (6, 4)], 36 * 4),
    ],
)
def test_an_operators_flops_equal_the_hand_formula(fn, shapes, flops, mode):
    with mode():
        assert counted(fn, *map(torch.randn, shapes)) == (flops, 0)


def test_the_backward_of_a_bilinear_layer_has_three_products_with_the_weight():
    batch, left, right, out = 2, 3, 5, 7
    backward = counted(F.bilinear, weights(batch, left), weights(batch, right), weights(out, left, right))[1]
    assert backward == 2 * batch * (3 * left * right * out + left * right + right * out)


def test_the_fused_encoder_layer_counts_as_much_as_the_plain_one():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    attention = 2 * 10 * 4 * 8 * 8 + 4 * 2 * 5 * 5 * 8
    with torch.no_grad():
        assert counted(layer, x) == (attention + 2 * 10 * 2 * 8 * 16, 0)
        assert counted(layer.self_attn, x, x, x) == (attention, 0)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_counts_as_attention():
    with torch.no_grad():
        run = profile(
            flex_attention, *[torch.randn(2, 3, 5, 8) for _ in "qkv"], backends=("eager",), memory=True
        )
    assert run.rollup().set_index("module").fwd_flops[""] == 4 * 2 * 3 * 5 * 5 * 8


@torch.library.custom_op("flops_test::unknown", mutates_args=())
def unknown(x: torch.Tensor) -> torch.Tensor:
    return x @ x


@torch.library.custom_op("flops_test::known", mutates_args=())
def known(x: torch.Tensor) -> torch.Tensor:
    return x @ x


unknown.register_fake(torch.empty_like)
known.register_fake(torch.empty_like)
register_flop_formula(torch.ops.flops_test.known)(lambda shape, **_: 2 * math.prod(shape) * shape[0])


class After(nn.Module):
    def __init__(self, operator):
        super().__init__()
        self.layer, self.operator = nn.Linear(4, 4), operator

    def forward(self, x):
        return self.operator(self.layer(x).relu())


@pytest.mark.parametrize(
    ("operator", "name"), [(unknown, "flops_test::unknown"), (torch.linalg.svdvals, "_linalg_svd")]
)
def test_a_total_that_lacks_an_operator_says_so_wherever_it_is_shown(operator, name):
    run = wb.estimate(After(operator).eval(), torch.randn(4, 4))
    modules = run.rollup().set_index("module")
    assert math.isnan(modules.fwd_flops[""]) and modules.fwd_flops["layer"] == 128
    assert (modules.counted_flops[""], modules.missing_flops[""]) == (128, name)
    for text in (run.meta["headline"], conclusions(run)[0].text):
        assert "at least 128 FLOP" in text and f"no formula for {name}" in text
    assert {"≥128 FLOP", name} <= set(sheets.memory.modules(run, 10).rows[0])
    assert flops_by_line(run).incomplete


def test_a_custom_operator_with_a_formula_and_pointwise_work_leave_the_total_whole():
    run = wb.estimate(After(known).eval(), torch.randn(4, 4))
    assert run.rollup().fwd_flops[0] == 256 and run.meta["headline"].endswith("for 256 FLOP a step.")


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Linear(3, 8), nn.LSTM(8, 16)

    def forward(self, x):
        x = self.embed(x)
        torch._dynamo.graph_break()
        return self.rnn(x)[0]


def test_a_layer_that_dynamo_leaves_out_of_its_graphs_is_in_the_total():
    run = profile(Tagger(), torch.randn(5, 2, 3), backends=("eager",), memory=True)
    embed, rnn = 2 * 10 * 3 * 8, 2 * 10 * 4 * 16 * 24
    modules = run.rollup().set_index("module")
    assert modules.fwd_flops.to_dict() == {"": embed + rnn, "embed": embed, "rnn": rnn}
    assert modules.bwd_flops[""] == embed + 2 * rnn and modules.missing_flops.isna().all()
    del run.meta["eager_flops"]  # As under capture, which has no whole step.
    assert run.rollup().missing_flops[0] == "any code outside the graphs"


class Renamed(Tagger):
    def forward(this, x):
        return this.embed(x), torch.compiler.disable(this.rnn.forward)(torch.ones(1, 8))


@pytest.mark.slow
def test_a_module_that_dynamo_knows_by_another_name_isnt_listed_twice():
    run = profile(Renamed(), torch.randn(5, 3), backends=("eager",), memory=True)
    flops = run.rollup().set_index("module").fwd_flops
    assert flops[""] == 2 * 5 * 3 * 8 + 2 * 4 * 16 * 24
    assert sum(module.endswith("embed") for module in flops.index) == 1
