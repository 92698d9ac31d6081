import pytest
import torch
from torch import nn

from tests.models import Block, Tower, assert_all_ok, finding, profile, statuses
from workbench.backends.cuda_graphs import _Graphed


@pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")
def test_without_a_gpu_the_further_labels_are_unavailable():
    run = profile(Block(), torch.randn(2, 8), post_graph=True)
    assert run.totals.backend.tolist() == ["eager", "aot_eager", "eager+cudagraph", "aot_eager+cudagraph"]
    assert [statuses(run, label) for label in run.totals.backend] == [{"ok"}] * 2 + [{"unavailable"}] * 2
    assert "need a GPU, and this machine has none" in run.totals.error[2]


@pytest.fixture
def recordings(monkeypatch):
    """Imitates make_graphed_callables: it does warm-up runs, and copies inputs to fixed addresses."""
    made = []

    def make_graphed_callables(function, samples, allow_unused_input):
        assert not torch.is_autocast_cache_enabled()
        assert all(isinstance(sample, torch.Tensor) and sample.is_leaf for sample in samples)
        for _ in range(3):
            assert all(isinstance(output, torch.Tensor) for output in function(*samples))

        def replay(*inputs):
            for sample, tensor in zip(samples, inputs, strict=True):
                if sample.data_ptr() != tensor.data_ptr():
                    sample.data.copy_(tensor)
            return function(*samples)

        made.append(replay)
        return replay

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    return made


def test_integers_and_writes_pass_through_a_recording(recordings):
    def graph(size, x, steps):
        steps.add_(1)
        return x.mul_(2) + size, size * 2

    graphed, steps = _Graphed(graph, [False, False, True]), torch.zeros(())
    for value in (1.0, 5.0):
        x = torch.full((2,), value)
        result, doubled = graphed(3, x, steps)
        assert (result.tolist(), doubled, x.tolist()) == ([2 * value + 3] * 2, 6, [2 * value] * 2)
    assert (len(recordings), steps.item()) == (1, 2)
    assert graphed(4, torch.zeros(2), steps)[1] == 8


def test_one_layers_weights_are_never_copied_over_anothers(recordings):
    graphed = _Graphed(lambda x, weight: (x * weight,), [False, True])
    weights = [nn.Parameter(torch.full((2,), value)) for value in (2.0, 3.0)]
    assert [graphed(torch.ones(2), weight)[0].tolist() for weight in weights * 2] == [[2, 2], [3, 3]] * 2
    assert [weight.tolist() for weight in weights] == [[2, 2], [3, 3]]
    assert len(recordings) == 2


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True])
def test_each_backend_as_a_cuda_graph_matches_eager(autocast):
    model, x = nn.Sequential(Tower(), nn.BatchNorm1d(2)).cuda(), torch.randn(16, 4, device="cuda")
    with torch.autocast("cuda", enabled=autocast):
        run = profile(model, x, backends=("eager", "inductor"), post_graph=True)
    assert_all_ok(run)
    assert run.totals.peak_bytes.isna().tolist() == [False, False, True, True]
    assert model[1].num_batches_tracked == 0


@pytest.mark.cuda
def test_a_cuda_graph_is_not_recorded_inside_another():
    run = profile(
        torch.sin, torch.ones(4, device="cuda"), backends=("inductor-reduce-overhead",), post_graph=True
    )
    assert "already" in finding(run, "backend-unavailable").message
