"""The clock here advances only when a backend says so, which makes every time exact."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.exact_clock import Costed, use_exact_clock
from tests.models import Tower, distorting, finding, profile


@pytest.fixture(autouse=True)
def exact_clock(monkeypatch):
    use_exact_clock(monkeypatch)


def measured(call_us=0, **options):
    backends = {"a": Costed(10, 50, call_us), "b": Costed(30, 5, call_us), "wrong": distorting(torch.neg)}
    model = Tower()
    with torch.no_grad():
        return model, backends, profile(model, torch.randn(3, 4), backends=backends, **options)


def test_the_best_backend_is_the_fastest_correct_one():
    best = measured(end_to_end=False)[2].best_backends()
    assert best[["label", "backend", "time_us", "baseline_us", "runner_up"]].to_numpy().tolist() == [
        ["stem", "b", 5, 50, "a"],
        *([f"blocks.{number}", "a", 10, 10, "b"] for number in range(3)),
        ["head", "b", 5, 50, "a"],
    ]


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_mix_applies_that_choice_with_neighbours_in_one_subgraph(dynamic):
    model, backends, run = measured(end_to_end=False)
    for backend in (backends["a"], backends["b"]):
        backend.compiled.clear()
    compiled = torch.compile(model, backend=wb.mixed_backend(run), dynamic=dynamic)

    for batch in (5, 7) if dynamic else (3,):
        x = torch.randn(batch, 4)
        gradients = [
            torch.autograd.grad(fn(x).square().sum(), list(model.parameters())) for fn in (compiled, model)
        ]
        torch.testing.assert_close(*gradients)
    assert (backends["a"].compiled, backends["b"].compiled) == ([(3, 0)], [(0, 1), (0, 1)])


def test_the_gain_of_the_mix_is_measured_against_the_best_single_backend():
    run = measured(mix=True)[2]
    (row,) = run.contrasts.itertuples()
    assert (row.kind, row.against, row.verdict) == ("mix", "b", "faster")
    assert (row.median_us, row.against_us) == pytest.approx((40, 100))
    assert "gains over b alone" in finding(run, "best-mix").message


def test_a_mix_that_loses_to_its_own_cuts_is_reported_too():
    run = measured(call_us=100, mix=True)[2]
    assert run.contrasts.ratio[0] == pytest.approx(340 / 200)
    assert "gains nothing" in finding(run, "best-mix").message


def test_when_one_backend_wins_everywhere_there_is_no_mix():
    with torch.no_grad():
        run = profile(Tower(), torch.randn(3, 4), backends={"a": Costed(2, 2), "b": Costed(1, 1)}, mix=True)
    assert "b is the fastest for every subgraph" in finding(run, "best-mix").message


def test_a_loaded_run_needs_its_functions_back_and_knows_its_named_backends():
    model, backends, run = measured()
    with pytest.raises(wb.WorkbenchError, match="Pass it in backends="):
        wb.mixed_backend(wb.load(run.id))
    named = profile(model, torch.randn(3, 4), backends={"label": "aot_eager"}, end_to_end=False)

    x = torch.randn(3, 4)
    for backend in (wb.mixed_backend(wb.load(run.id), backends), wb.mixed_backend(wb.load(named.id))):
        torch._dynamo.reset()
        torch.testing.assert_close(torch.compile(model, backend=backend)(x), model(x))


def test_a_graph_that_the_run_never_saw_goes_to_the_best_single_backend_with_a_warning():
    _, backends, run = measured()
    backends["b"].compiled.clear()
    with pytest.warns(UserWarning, match="all of it goes to b"):
        torch.compile(lambda x: x.sin().cos(), backend=wb.mixed_backend(run))(torch.ones(2))
    assert backends["b"].compiled == [(0, 0)]


def test_a_run_without_a_correct_backend_has_no_mix():
    run = profile(nn.Linear(2, 2), torch.ones(2), backends={"wrong": distorting(torch.neg)})
    assert run.best_backends().backend.isna().all()
    with pytest.raises(wb.WorkbenchError, match="No backend was correct"):
        wb.mixed_backend(run)
