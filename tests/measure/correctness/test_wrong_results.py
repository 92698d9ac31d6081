"""Wrong results that a plain tolerance would pass."""

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Spy, assert_all_ok, distorting, finding, profile, statuses


def against(backend, fn, *args, **options):
    return profile(fn, *args, backends={"eager": None, "other": backend}, **options)


def replacing(target, replacement):
    def backend(gm, example_inputs):
        for node in gm.graph.nodes:
            if node.target is target:
                node.target = replacement
        return torch.fx.Interpreter(gm).run

    return backend


def test_a_tensor_that_is_wrongly_changed_in_place_is_named():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.output_sum = nn.Buffer(torch.ones(8)), nn.Buffer(torch.ones(8))

        def forward(self, x):
            self.calls.add_(1)
            self.output_sum.add_(torch.sin(x))
            return x * 2

    run = against(replacing(torch.sin, torch.cos), Counting(), torch.randn(8))
    for table in (run.totals, run.timings):
        assert "output_sum, which is changed in place," in table.query("backend == 'other'").error.iloc[0]
    assert len(run.meta["output_summary"]["outputs"]) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("mask", "masked"), [(-1e9, 1), (-1e4, 15), (-torch.inf, 8), (-3e38, 15)])
def test_a_mask_does_not_hide_wrong_signs(dtype, mask, masked):
    banned, x = torch.arange(16) < masked, torch.randn(32, 16, dtype=dtype)
    flipped = replacing(torch.sin, lambda x: -x.sin())
    run = against(flipped, lambda x: torch.sin(x).masked_fill(banned, mask), x, end_to_end=False)
    assert statuses(run, "other") == {"mismatch"}


@pytest.mark.parametrize("wrong", [(7,), (slice(None), 100)], ids=["row", "channel"])
def test_one_slice_that_is_a_tenth_off_is_seen_in_bfloat16(wrong):
    factors = torch.ones(256, 256, dtype=torch.bfloat16)
    factors[wrong] = 1.1
    x = torch.randn(256, 256, dtype=torch.bfloat16)
    run = against(distorting(lambda o: o * factors), torch.sin, x, end_to_end=False)
    assert statuses(run, "other") == {"mismatch"}


def test_a_dropped_term_is_seen_in_bfloat16_beside_an_outlier_channel():
    x = torch.randn(64, 64, dtype=torch.bfloat16)
    x[:, 0] = 3000
    without = replacing(torch.add, lambda a, b: a.clone())
    run = against(without, lambda x: torch.add(x, x.cos() / 4), x, end_to_end=False)
    assert statuses(run, "other") == {"mismatch"}


def test_zeros_do_not_pass_for_a_result_that_cancels_badly():
    x = torch.randn(64, 64)
    run = against(distorting(torch.zeros_like), lambda x: (x + 1e5) - 1e5, x, end_to_end=False)
    assert statuses(run, "other") == {"mismatch"}


def test_a_skipped_cast_passes_with_a_warning():
    def remainder(x):
        return (x - torch.Tensor.bfloat16(x).float()) * 256

    def skipping_casts(gm, example_inputs):
        return lambda x: [(x - x) * 256]

    run = against(skipping_casts, remainder, torch.randn(16, 16))
    assert run.totals[["status", "check"]].iloc[1].tolist() == ["ok", "far-from-eager"]
    assert "nearer to the result in" in finding(run, "far-from-eager").message
    assert finding(run, "far-from-eager").severity == "warning"


def test_the_relative_error_is_that_of_the_norm():
    x = torch.randn(32, 32)
    run = against(distorting(lambda o: o + 0.125), lambda x: x * 2, x)
    expected = float(torch.full_like(x, 0.125).norm() / (x * 2).norm())
    assert run.timings.relative_error.tolist() == pytest.approx([0, expected], rel=1e-4)
    assert run.totals.relative_error.tolist() == pytest.approx([0, expected], rel=1e-4)


def test_without_a_precise_reference_the_check_says_so():
    def with_bits(x):
        return x.cumsum(0) + (x.view(torch.int32) < 0)

    x = torch.randn(4096)
    backends = {
        "eager": None,
        "near": distorting(lambda o: o + 2e-4 * x),
        "far": distorting(lambda o: o * 1.01),
    }
    run = profile(with_bits, x, backends=backends)
    assert run.totals.status.tolist() == ["ok", "ok", "mismatch"]
    assert run.totals.check[1] == "eager-only"


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(16, 16)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


def test_each_equal_block_is_checked_on_its_own_values_and_compiled_once():
    model, spy = nn.Sequential(*(Gated() for _ in range(4))).eval(), Spy()
    model[3].linear.weight.data *= 100
    wrong_when_large = replacing(torch.tanh, lambda h: h.tanh() * (h.abs() < 20))
    with torch.no_grad():
        run = profile(
            model, torch.randn(8, 16), backends={"spy": spy, "other": wrong_when_large}, end_to_end=False
        )
    assert len(set(run.subgraphs.measured_as)) == len(spy.graphs) == 1
    assert run.timings.query("backend == 'other'").status.tolist() == ["ok", "ok", "ok", "mismatch"]
    assert "g0.s3" in finding(run, "backend-mismatch").message
    assert run.totals.status.tolist() == ["ok", "mismatch"]


def test_a_backend_that_folds_weights_into_its_code_is_not_blamed_for_equal_blocks():
    def folding(gm, examples):
        return lambda *now: gm(
            *(e if isinstance(e, nn.Parameter) else v for e, v in zip(examples, now, strict=True))
        )

    with torch.no_grad():
        assert_all_ok(against(folding, nn.Sequential(Gated(), Gated()), torch.randn(8, 16), end_to_end=False))


@pytest.mark.parametrize("factor", [1, 1.1])
@pytest.mark.parametrize("watches", [False, True])
def test_the_backend_that_the_code_compiles_with_is_checked(watches, factor):
    compiled, x = torch.compile(Gated(), backend=distorting(lambda o: o * factor)), torch.randn(8, 16)
    if watches:
        with wb.capture(backends=("eager",), trace=False, memory=False) as recording:
            compiled(x)
    run = recording.run if watches else profile(compiled, x, backends=("eager",))
    messages = run.findings.query("code == 'backend-mismatch'").message
    assert ["that your code compiles with" in message for message in messages] == [True] * (factor != 1)


@pytest.mark.parametrize("from_call", [1, 5])
def test_a_write_to_a_large_weight_is_a_mismatch_and_is_undone(from_call):
    def writing(gm, example_inputs):
        calls = []

        def run(*inputs):
            outputs = gm(*inputs)
            calls.append(None)
            if len(calls) >= from_call:
                next(value for value in inputs if value.shape == (600, 600)).data[-1, -1] += 1
            return outputs

        return run

    model = nn.Linear(600, 600)
    before = model.weight.detach().clone()
    with torch.no_grad():
        run = against(writing, model, torch.randn(2, 600))
    assert statuses(run, "other") == {"mismatch"}
    assert torch.equal(model.weight, before)


@pytest.mark.parametrize(
    ("rewrite", "scale", "code"),
    [
        (lambda x: x / x.square().mean(-1, keepdim=True).sqrt(), 1, "outputs-agree"),
        (lambda x: x * 1.0, 1, "outputs-differ"),
        (lambda x: x * x.square().mean(-1, keepdim=True).rsqrt().detach(), 1, "outputs-differ"),
        (lambda x: x * 1.0, 2, "outputs-not-compared"),
    ],
)
def test_a_diff_says_whether_two_runs_compute_the_same(rewrite, scale, code):
    x = 3 * torch.randn(16, 32)

    def measured(fn, x):
        return profile(fn, x.requires_grad_(), backends=("eager",), trace=True)

    old = measured(lambda x: x * x.square().mean(-1, keepdim=True).rsqrt(), x.clone())
    found = wb.diff(old, measured(rewrite, x * scale)).findings
    assert [each for each in found.code if each.startswith("outputs-")] == [code], found.message[0]


def test_an_index_that_is_computed_in_floats_does_not_loosen_the_check():
    table = torch.randn(8, 64)

    def bucketed(x):
        buckets = (torch.arange(1, 65).log() / torch.tensor(2).log()).long()
        return x + table[buckets]

    run = against(distorting(lambda o: o * 1.002), bucketed, torch.randn(64, 64), end_to_end=False)
    assert statuses(run, "other") == {"mismatch"}


def test_numpys_random_numbers_which_dynamo_draws_with_torch_are_checked_in_distribution():
    def masked(x):
        return x * torch.from_numpy(np.random.rand(256) < 0.5)

    backends = {"eager": None, "right": "aot_eager", "wrong": distorting(lambda output: output * 2)}
    run = profile(masked, torch.ones(256), backends=backends)
    assert run.totals.status.tolist() == ["ok", "ok", "mismatch"]


@pytest.mark.slow
def test_layers_that_are_skipped_at_random_are_checked_in_distribution():
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.shifts = nn.ParameterList(torch.ones(4) for _ in range(9))

        def forward(self, x):
            draws = torch.from_numpy(np.random.rand(8))
            return self.drop((x + self.shifts[8]).sin(), draws)

        @torch.compiler.disable
        def drop(self, x, draws):
            return sum((shift for shift, draw in zip(self.shifts, draws, strict=False) if draw < 0.7), x)

    np.random.seed(0)
    torch.manual_seed(0)
    backends = {"eager": None, "right": Spy(), "wrong": distorting(lambda output: output * 3)}
    run = profile(Dropping(), torch.ones(4), backends=backends)
    assert run.totals.status.tolist() == ["ok", "ok", "mismatch"]
