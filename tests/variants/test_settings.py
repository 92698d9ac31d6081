import copy

import pytest
import torch
from torch import nn

import workbench as wb
from tests.variants.test_benchmark import QUICK, Wrapped, network, totals


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def test_autocast_is_checked_at_its_precision_and_shows_its_error():
    model, x = network().eval(), torch.randn(32, 8)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = model(x)
    variants = {
        "plain": model,
        "bf16": wb.variant(autocast=torch.bfloat16),
        "inside": torch.autocast("cpu", torch.bfloat16)(lambda x: model(x)),
        "wrong": wb.variant(lambda x: model(x) * 1.1, autocast=torch.bfloat16),
        "cast": lambda x: model(x).bfloat16().float(),
    }
    run = wb.benchmark(variants, (x,), **QUICK)
    rows = run.totals.set_index("backend")
    assert rows["status"].tolist() == ["ok", "ok", "ok", "mismatch", "mismatch"]
    assert rows.loc["bf16", "precision"] == rows.loc["inside", "precision"] == "bfloat16"
    assert rows.loc["bf16", "relative_error"] == pytest.approx(relative_error(lowered, model(x)), rel=1e-3)
    assert "It casts to bfloat16" in rows.loc["cast", "error"]
    assert "lower-precision" in set(run.findings["code"])


def test_a_wrong_gradient_fails_under_autocast_too():
    model, x = network(), torch.randn(64, 8)
    wrong = wb.variant(lambda x: 1.25 * (y := model(x)) - 0.25 * y.detach(), autocast=True)
    rows = totals({"plain": model, "right": wb.variant(autocast=True), "wrong": wrong}, (x,))
    assert rows["status"].tolist() == ["ok", "ok", "mismatch"]


def test_a_baseline_in_a_lower_precision_accepts_a_more_precise_variant():
    model = network().eval()
    rows = totals({"bf16": wb.variant(model, autocast=True), "plain": model}, (torch.randn(32, 8),))
    assert rows["status"].tolist() == ["ok", "ok"]


@pytest.mark.filterwarnings("ignore")
def test_prepare_gets_a_copy_which_may_be_cast_or_quantised():
    # The weights outweigh the workspace that oneDNN takes for bfloat16 on some processors.
    model = nn.Sequential(nn.Embedding(4000, 64), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).eval()
    before, tokens = copy.deepcopy(model.state_dict()), torch.randint(50, (32,))

    def quantised(module):
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(module, Int8WeightOnlyConfig())

    def zeroed(module):
        module[3].weight.data[0] = 0

    variants = {"plain": model} | {
        label: wb.variant(prepare=prepare)
        for label, prepare in {"bf16": nn.Module.bfloat16, "int8": quantised, "zeroed": zeroed}.items()
    }
    with torch.no_grad():
        rows = totals(variants, (tokens,))
    assert rows["status"].tolist() == ["ok", "ok", "ok", "mismatch"]
    assert rows["precision"].dropna().tolist() == ["bfloat16", "int8"]
    assert rows.loc["bf16", "peak_bytes"] < 0.6 * rows.loc["plain", "peak_bytes"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_channels_last_copy_has_its_gradients_checked():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 40, 3))
    last = wb.variant(prepare=lambda module: module.to(memory_format=torch.channels_last))
    rows = totals({"plain": model, "last": last}, (torch.randn(4, 3, 8, 8),))
    assert rows.loc["last", "status"] == "ok" and rows.loc["last", "check"] != "partial"
    assert model[0].weight.is_contiguous()


def settings_now():
    return {
        "freezing": torch._inductor.config.freezing,
        "scalars": torch._dynamo.config.capture_scalar_outputs,
        "budget": torch._functorch.config.activation_memory_budget,
        "precision": torch.get_float32_matmul_precision(),
    }


def test_settings_hold_for_the_lazy_backward_compile_and_reach_no_other_variant():
    from torch._dynamo.backends.common import aot_autograd

    seen, usual = {}, settings_now()

    def noting(label):
        def compiler(phase):
            return lambda graph, inputs: seen.update({(label, phase): settings_now()}) or graph.forward

        return aot_autograd(fw_compiler=compiler("forward"), bw_compiler=compiler("backward"))

    def sets_globals(module):
        torch._inductor.config.freezing = True
        torch.set_float32_matmul_precision("high")

    config = {"dynamo.capture_scalar_outputs": True, "torch._functorch.config.activation_memory_budget": 0.5}
    variants = {
        "configured": wb.variant(nn.Linear(4, 4), backend=noting("configured"), config=config),
        "prepared": wb.variant(backend=noting("prepared"), prepare=sets_globals),
        "plain": wb.variant(backend=noting("plain")),
    }
    assert set(totals(variants, (torch.randn(2, 4),))["status"]) == {"ok"}
    expected = {
        "configured": {**usual, "scalars": True, "budget": 0.5},
        "prepared": {**usual, "freezing": True, "precision": "high"},
        "plain": usual,
    }
    assert seen == {
        (label, phase): each for label, each in expected.items() for phase in ("forward", "backward")
    }
    assert settings_now() == usual


def test_settings_that_prepare_changes_in_place_or_by_the_newer_api_are_undone():
    def prepare(module):
        torch._inductor.config.post_grad_fusion_options["batch_linear"] = {}
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"

    def now():
        return dict(
            torch._inductor.config.post_grad_fusion_options
        ), torch.backends.mkldnn.matmul.fp32_precision

    class Noting(nn.Module):
        def forward(self, x):
            seen.append(torch.backends.mkldnn.matmul.fp32_precision)
            return x + 1

    usual, seen = now(), []
    totals({"plain": lambda x: x + 1, "changed": wb.variant(Noting(), prepare=prepare)}, (torch.ones(2),))
    assert now() == usual and set(seen) <= {"bf16"}


@pytest.mark.filterwarnings("ignore")
def test_a_prepared_copy_keeps_gradients_computed_weights_and_its_compiled_code():
    class Trains(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.utils.weight_norm(nn.Linear(4, 4))
            self.inner = Wrapped(nn.Linear(4, 4))

        def forward(self, x):
            self.inner(self.layer(x)).sum().backward()

    model, x = Trains(), torch.randn(2, 4)
    model.inner.compile(backend="eager")
    model(x)
    rows = totals({"plain": model, "copy": wb.variant(prepare=lambda module: module)}, (x,))
    assert rows["status"].tolist() == ["ok", "ok"] and rows.loc["copy", "compile_s"] > 0


def test_dynamic_is_each_variants_own():
    def noting(label):
        def backend(graph, inputs):
            symbolic[label] = any(isinstance(value, torch.SymInt) for value in inputs)
            return graph.forward

        return backend

    symbolic = {}
    variants = {str(on): wb.variant(lambda x: x + 1, backend=noting(on), dynamic=on) for on in (True, False)}
    totals(variants, (torch.randn(5),))
    assert symbolic == {True: True, False: False}


def test_freezing_takes_effect_and_its_folded_weights_count_toward_the_peak():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)).eval()
    with torch.no_grad():
        run = wb.benchmark(
            {"plain": model, "frozen": wb.variant(config={"freezing": True})}, (torch.randn(1, 64, 4, 4),)
        )
    assert set(run.totals["status"]) == {"ok"}
    assert run.ops.query("backend == 'frozen'")["name"].str.contains("mkldnn::_convolution_pointwise").any()
    held = run.alive_at_peak("frozen").query("category == 'parameters'")["size_bytes"].sum()
    assert held >= 2 * model[0].weight.nbytes


def test_a_variant_without_a_function_is_a_backend_of_profile():
    backends = {
        "eager": None,
        "bf16": wb.variant(backend="aot_eager", autocast=torch.bfloat16),
        "zeroed": wb.variant(prepare=lambda module: nn.init.zeros_(module[0].bias) is None or module),
    }
    run = wb.profile(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), (torch.randn(32, 8),), backends=backends)
    assert run.totals["status"].tolist() == ["ok", "ok", "mismatch"]
    assert run.totals["precision"].fillna("").tolist() == ["", "bfloat16", ""]
    parts = run.timings.groupby("backend")
    assert parts["status"].agg(set).to_dict() == {"eager": {"ok"}, "bf16": {"ok"}, "zeroed": {"skipped"}}
    assert parts["relative_error"].min()["bf16"] > 1e-4
