import copy
import os
import signal

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from workbench.errors import OptionError

QUICK = {"trace": False, "memory": False}


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4))


def totals(variants, args, **options):
    return wb.benchmark(variants, args, **{**QUICK, **options}).totals.set_index("backend")


class Wrapped(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return self.body(x)


def test_a_benchmark_is_a_stored_run_with_peaks_traces_and_a_diff():
    x = torch.randn(256, 256)
    made = wb.benchmark({"twice": lambda x: x.sin() + x.sin(), "once": lambda x: x.sin().mul_(2)}, (x,))
    run = wb.load(made.id)
    rows = run.totals.set_index("backend")
    assert rows["status"].tolist() == ["ok", "ok"]
    assert rows.loc["twice", "verdict"] == "baseline" and rows.loc["once", "ratio_low"] > 0
    assert rows["peak_bytes"].tolist() == [4 * x.nbytes, pytest.approx(2 * x.nbytes, abs=64)]
    assert run.alive_at_peak("twice")["size_bytes"].sum() == 4 * x.nbytes
    steps = run.steps.groupby("backend").size()
    sines = run.ops.query("name == 'aten::sin'").set_index("backend")["calls"]
    assert (sines / steps).to_dict() == {"twice": 2, "once": 1}
    assert run.diff("twice", "once").ops.set_index("name").loc["aten::add", "change"] == "removed"


def test_what_is_put_back_between_steps_is_not_in_the_trace():
    run = wb.benchmark({"in place": lambda x: x.neg_()}, (torch.randn(64),))
    assert set(run.ops.query("kind == 'op'")["name"]) <= {"aten::neg_", "aten::neg"}


def test_wrong_outputs_gradients_and_buffers_get_no_verdict():
    model, x = network(), torch.randn(32, 8)
    other_momentum = copy.deepcopy(model)
    other_momentum[1].momentum = 0.5
    rows = totals(
        {
            "plain": model,
            "same": lambda x: model(x),
            "output": lambda x: model(x) * 1.01,
            "gradient": lambda x: 2 * (y := model(x)) - y.detach(),
            "buffer": other_momentum,
        },
        (x,),
    )
    assert rows["status"].tolist() == ["ok", "ok", "mismatch", "mismatch", "mismatch"]
    assert rows["ratio"].notna().tolist() == [True, True, False, False, False]
    assert rows.loc["output", "relative_error"] == pytest.approx(0.01, rel=0.01)
    assert rows.loc["gradient", "error"].startswith("the gradient of 0.weight differs from 'plain'")
    assert "1.running_mean" in rows.loc["buffer", "error"]


def test_copies_of_the_weights_under_other_names_are_checked():
    model, x = network(), torch.randn(32, 8)
    right, wrong = Wrapped(copy.deepcopy(model)), Wrapped(copy.deepcopy(model))
    wrong.body[3].bias.register_hook(lambda gradient: -gradient)  # It is all zeros, as another bias is.
    rows = totals({"plain": model, "right": right, "wrong": wrong}, (x,))
    assert rows.loc["right", ["status", "check"]].tolist() == ["ok", "elementwise"]
    assert rows.loc["wrong", "error"].startswith("the gradient of 3.bias differs")


def test_a_weight_that_a_rewrite_forgets_is_a_mismatch_even_if_it_is_zero():
    layer = nn.Linear(8, 8)
    nn.init.zeros_(layer.bias)
    rows = totals({"plain": layer, "no bias": lambda x: x @ layer.weight.T}, (torch.randn(4, 8),))
    assert rows.loc["no bias", "error"] == "the gradient of bias is missing."


def test_a_rewrite_with_fused_weights_is_checked_as_far_as_it_can_be():
    first, second, fused = (nn.Linear(8, n, bias=False) for n in (4, 4, 8))
    fused.weight.data = torch.cat([first.weight, second.weight]).detach()
    variants = {
        "apart": lambda x: torch.cat([first(x), second(x)], 1),
        "fused": fused,
        "wrong": lambda x: fused(2 * x - x.detach()),
    }
    run = wb.benchmark(variants, (torch.randn(4, 8, requires_grad=True),), **QUICK)
    assert run.totals["status"].tolist() == ["ok", "ok", "mismatch"]
    assert run.totals["check"][1] == "partial"
    assert set(run.findings["code"]) == {"partly-checked", "backend-mismatch"}


def test_steps_with_optimizers_are_compared_by_their_updates_and_undone():
    def trainer(learning_rate):
        optimizer = torch.optim.AdamW((own := copy.deepcopy(model)).parameters(), learning_rate)
        optimizers.append(optimizer)

        def step(x):
            optimizer.zero_grad()
            own(x).square().mean().backward()
            optimizer.step()

        return step

    model, optimizers = nn.Linear(8, 8), []
    rows = totals({"a": trainer(0.1), "b": trainer(0.1), "c": trainer(0.2)}, (torch.randn(4, 8),))
    assert rows["status"].tolist() == ["ok", "ok", "mismatch"]
    assert rows.loc["b", "check"] == "elementwise"
    assert all(
        not each.state and torch.equal(each.param_groups[0]["params"][0], model.weight) for each in optimizers
    )


def test_equal_weights_that_are_read_in_another_order_are_told_apart():
    norms, x = [nn.LayerNorm(8) for _ in range(4)], torch.randn(4, 8)

    def swapped(x):
        second = norms[2](x.cos())
        return norms[3](x) - 2 * second

    rows = totals({"a": lambda x: norms[0](x) - 2 * norms[1](x.cos()), "b": swapped}, (x,))
    assert rows.loc["b", ["status", "check"]].tolist() == ["ok", "elementwise"]


@pytest.mark.parametrize(("autocast", "rate"), [(None, 1e-5), (True, 1e-3)])
def test_a_small_update_in_the_wrong_direction_is_a_mismatch(autocast, rate):
    def trainer(**options):
        optimizer = torch.optim.SGD((own := copy.deepcopy(model)).parameters(), rate, **options)
        return lambda x: (own(x).float().square().mean().backward(), optimizer.step(), optimizer.zero_grad())

    model = nn.Linear(8, 8)
    others = {"same": trainer(), "ascent": trainer(maximize=True)}
    variants = {
        "plain": trainer(),
        **{label: wb.variant(fn, autocast=autocast) for label, fn in others.items()},
    }
    assert totals(variants, (torch.randn(64, 8),))["status"].tolist() == ["ok", "ok", "mismatch"]


def test_an_iterator_that_the_variants_use_up_is_named():
    batches = (torch.ones(2) * n for n in range(10**6))
    run = wb.benchmark({"a": lambda: next(batches)}, **QUICK)
    assert "state-changed" in set(run.findings["code"])


def test_another_structure_is_described_with_its_shapes():
    rows = totals({"one": torch.sin, "two": lambda x: (x.sin(), x[0])}, (torch.randn(2, 3),))
    assert rows.loc["two", "status"] == "mismatch"
    assert rows.loc["two", "error"] == (
        "its outputs differ in structure. It returns 2 values (output[0] of shape [2, 3], output[1] of shape "
        "[3]), and 'one' returns 1 value (output of shape [2, 3])."
    )


@pytest.mark.parametrize(
    ("right", "wrong"),
    [(np.arange(3.0), np.ones(3)), ("a cat", "a dog"), ({"n": 10**8}, {"n": 10**8 + 1})],
    ids=str,
)
def test_results_that_are_not_tensors_are_compared_too(right, wrong):
    rows = totals({"a": lambda: right, "b": lambda: copy.copy(right), "c": lambda: wrong}, ())
    assert rows["status"].tolist() == ["ok", "ok", "mismatch"]


def test_functions_without_results_are_unchecked():
    run = wb.benchmark({"a": lambda: None, "b": lambda: None}, **QUICK)
    assert run.totals["check"][1] == "unchecked" and "unchecked" in set(run.findings["code"])


def test_all_variants_do_a_backward_pass_only_if_the_first_does():
    model, x = network().eval(), torch.randn(4, 8)
    for variants in ({"a": model, "b": lambda x: model(x)}, {"a": lambda x: model(x), "b": model}):
        assert totals(variants, (x,))["status"].tolist() == ["ok", "ok"]


@pytest.mark.parametrize("form", ["module", "function", "inside", "in place"])
def test_code_that_is_compiled_already_runs_under_its_own_backend(form):
    calls = []

    def backend(graph, inputs):
        return lambda *values: calls.append(1) or graph(*values)

    class Sine(nn.Module):
        def forward(self, x):
            return x.sin()

    module, function = Sine(), torch.compile(lambda x: x.sin(), backend=backend)
    module.compile(backend=backend)
    forms = {"module": torch.compile(Sine(), backend=backend), "function": function, "in place": module}
    rows = totals({"plain": torch.sin, "own": forms.get(form, lambda x: function(x))}, (torch.randn(4),))
    assert rows.loc["own", "status"] == "ok" and rows.loc["own", "compile_s"] > 0
    assert len(calls) >= rows.loc["own", "rounds"]


def test_a_failing_variant_is_a_row_but_the_first_one_raises():
    def fails(x):
        raise KeyError("mine")

    rows = totals({"a": torch.sin, "b": fails, "c": torch.sin}, (torch.randn(4),))
    assert rows["status"].tolist() == ["ok", "failed", "ok"] and rows.loc["b", "error"] == "KeyError: 'mine'"
    with pytest.raises(KeyError, match="mine"):
        totals({"b": fails, "a": torch.sin}, (torch.randn(4),))


def test_the_metric_takes_the_output_and_maybe_the_first_variants():
    x, variants = torch.randn(16), {"a": lambda x: x * 2, "b": lambda x: x * 3}
    assert totals(variants, (x,), metric=lambda y: y.sum())["metric"].tolist() == pytest.approx(
        [2 * x.sum().item(), 3 * x.sum().item()]
    )
    distances = totals(variants, (x,), metric=nn.L1Loss())["metric"].tolist()
    assert distances == pytest.approx([0, x.abs().mean().item()])
    run = wb.benchmark(variants, (x,), metric=lambda y: y, **QUICK)
    assert run.totals["metric"].isna().all() and "metric-failed" in set(run.findings["code"])


def test_an_interrupt_keeps_the_points_so_far_and_restores_the_model():
    model = network()
    before = copy.deepcopy(model.state_dict())

    def interrupting(x):
        output = model(x)
        if len(x) == 8:
            os.kill(os.getpid(), signal.SIGINT)
        return output

    with pytest.raises(KeyboardInterrupt):
        wb.benchmark({"a": model, "b": interrupting}, lambda n: torch.randn(n, 8), sweep={"n": [4, 8]})
    run = wb.load(wb.runs()["id"][0])
    assert run.meta["status"] == "incomplete"
    assert run.sweep["status"].tolist() == ["ok", "ok", "skipped", "skipped"]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.benchmark([torch.sin]), "must be a dict from labels"),
        (lambda: wb.benchmark({}), "not an empty one"),
        (lambda: wb.benchmark({1: torch.sin}), "label must be a non-empty string"),
        (lambda: wb.benchmark({"a": "inductor"}), r"Write wb.variant\(backend='inductor'\)"),
        (lambda: wb.benchmark({"a": wb.variant(backend="eager")}), "No variant has a function"),
        (lambda: wb.benchmark({"a": wb.variant(torch.sin, prepare=id)}), "needs a module"),
        (lambda: wb.benchmark({"a": torch.sin}, backends="eager"), "benchmark takes no backends"),
        (lambda: wb.benchmark({"a": torch.sin}, metric=lambda a, b, c: 0), "needs 3 arguments"),
        (lambda: wb.variant(backend="inducter"), "Did you mean 'inductor'"),
        (lambda: wb.variant(config={"frezing": True}), "Did you mean 'freezing'"),
        (lambda: wb.variant(autocast=torch.int8), "autocast must be"),
        (lambda: wb.variant(config={"freezing_discard_parameters": True}), "destroys the module"),
        (lambda: wb.profile(torch.sin, backends={"a": wb.variant(torch.cos)}), "use wb.benchmark"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(call, message, store):
    with pytest.raises(OptionError, match=message):
        call()
    assert not list(store.glob("*/"))
