"""A test that takes `device` runs on an imitation of CUDA graphs, and on a GPU if there is one."""

import gc
import itertools
import runpy
import weakref

import pytest
import torch
from torch import nn

from tests.backends.cuda_on_the_cpu import Cuda
from tests.models import Block, Tower, assert_all_ok, finding, needs_thunder, profile, statuses
from workbench.backends import cuda_graphs, registry
from workbench.backends.cuda_graphs import _Graphed, _Owner
from workbench.backends.cuda_recording import Role
from workbench.compat.inductor import compilers
from workbench.compat.thunder.cuda_graphs import CudaGraphTransforms
from workbench.errors import UnavailableError

INPUT, WEIGHT = Role(is_weight=False), Role(is_weight=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")
def test_without_a_gpu_the_further_labels_are_unavailable():
    run = profile(Block(), torch.randn(2, 8), post_graph=True)
    assert run.totals.backend.tolist() == ["eager", "aot_eager", "eager+cudagraph", "aot_eager+cudagraph"]
    assert [statuses(run, label) for label in run.totals.backend] == [{"ok"}] * 2 + [{"unavailable"}] * 2
    assert "need a GPU, and this machine has none" in run.totals.error[2]


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "_device_of", lambda inputs: torch.device("cpu"))
    monkeypatch.setattr(compilers, "require_cuda", lambda device: None)
    return Cuda(monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def owner(device):
    yield (owner := _Owner())
    owner.release()


def test_integers_and_writes_pass_through_a_recording(device, owner):
    def graph(size, x, steps):
        steps.add_(1)
        return x.mul_(2) + size, size * 2

    graphed, steps = _Graphed(graph, [INPUT, INPUT, WEIGHT], owner), torch.zeros((), device=device)
    for value in (1.0, 5.0):
        x = torch.full((2,), value, device=device)
        result, doubled = graphed(3, x, steps)
        assert (result.tolist(), doubled, x.tolist()) == ([2 * value + 3] * 2, 6, [2 * value] * 2)
    assert steps.item() == 2
    assert graphed(4, torch.zeros(2, device=device), steps)[1] == 8


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_writes_that_change_no_value_at_first_or_that_autograd_misses_reach_the_input(device, owner, mode):
    graphed = _Graphed(lambda x, y: (x.relu_() + y.data.add_(1),), [INPUT, INPUT], owner)
    with mode():
        for value in (1.0, -1.0):
            x, y = torch.full((2,), value, device=device), torch.zeros(2, device=device)
            graphed(x, y)
            assert (x.tolist(), y.tolist()) == ([max(value, 0)] * 2, [1, 1])


def test_one_layers_weights_are_never_copied_over_anothers(device, owner):
    graphed = _Graphed(lambda x, weight: (x * weight,), [INPUT, WEIGHT], owner)
    weights = [nn.Parameter(torch.full((2,), value, device=device)) for value in (2.0, 3.0)]
    x = torch.ones(2, device=device)
    assert [graphed(x, weight)[0].tolist() for weight in weights * 2] == [[2, 2], [3, 3]] * 2
    assert [weight.tolist() for weight in weights] == [[2, 2], [3, 3]]


class Writing(nn.Module):
    """Writes to an input that requires grad, to one that doesn't yet, and to a buffer."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([2.0, -3.0]))
        self.cache = nn.Buffer(torch.zeros(2, 2))

    def forward(self, x, total):
        self.cache.add_(1)
        total.add_(self.weight)
        return (x.relu_() * self.weight).sin()


@pytest.mark.parametrize("name", ["eager", "aot_eager"])
def test_written_inputs_get_the_values_and_gradients_of_eager(device, name):
    def results(model, call):
        found = []
        for values in ([1.0, -2.0], [-3.0, 4.0]):
            leaf = torch.tensor(values, device=device, requires_grad=True)
            x, total = leaf * 1, torch.ones(2, device=device)
            loss = (call(x, total) + x.square() + total.square()).sum()
            gradients = torch.autograd.grad(loss, [leaf, model.weight])
            found.append([tensor.detach().clone() for tensor in (loss, x, total, model.cache, *gradients)])
        return found

    (backend,) = registry.resolve([name + "+cudagraph"]).values()
    model, reference = Writing().to(device), Writing().to(device)
    actual = results(model, torch.compile(model, backend=backend.compile, fullgraph=True))
    backend.release()
    torch.testing.assert_close(actual, results(reference, reference))


def test_backward_is_recorded_only_for_the_outputs_that_get_gradients(device, owner):
    graphed = _Graphed(lambda x, y: (x * 2, x.sqrt() + y), [INPUT, INPUT], owner)
    x, y = (torch.zeros(2, device=device, requires_grad=True) for _ in range(2))
    graphed(x, y)[0].sum().backward()
    # A gradient of zero for the second output would give 0 / 0 for x, and zeros for y.
    assert (x.grad.tolist(), y.grad) == ([2, 2], None)
    with pytest.raises(UnavailableError, match="differ between calls"):
        graphed(x, y)[1].sum().backward()


def test_recording_draws_no_random_numbers(device, owner):
    def graph(x):
        return (x * torch.rand_like(x),)

    def results(call):
        torch.manual_seed(0)
        x = torch.ones(4, device=device, requires_grad=True)
        call(x)[0].sum().backward()
        return x.grad.tolist(), torch.rand(4, device=device).tolist()

    assert results(_Graphed(graph, [INPUT], owner)) == results(graph)


def test_a_second_call_before_backward_is_refused_and_not_left_to_give_wrong_gradients(device, owner):
    graphed = _Graphed(lambda x: (x.sin(),), [INPUT], owner)
    x = torch.ones(2, device=device, requires_grad=True)
    with pytest.raises(UnavailableError, match="called again before its backward"):
        (graphed(x)[0] + graphed(x * 2)[0]).sum().backward()


def test_a_written_input_that_shares_memory_is_refused(device, owner):
    x = torch.ones(2, device=device)
    with pytest.raises(UnavailableError, match="shares its memory"):
        _Graphed(lambda x, view: (x.add_(1) + view,), [INPUT, INPUT], owner)(x, x[:])


def test_release_frees_everything_without_the_garbage_collector_and_the_code_records_again(cuda):
    made = []

    def graph(x):
        made.append(weakref.ref((y := x.exp()).untyped_storage()))
        return (y.sin(),)

    owner, x = _Owner(), torch.zeros(2, requires_grad=True)
    graphed = _Graphed(graph, [INPUT], owner)
    for _ in range(2):
        (kept,) = graphed(x)
        kept.sum().backward()
    assert cuda.collector_was_on == [False, False] and gc.isenabled()
    assert len(cuda.reserved_pools) == 1
    gc.disable()
    try:
        owner.release()
        assert not cuda.reserved_pools and not any(storage() for storage in made)
    finally:
        gc.enable()
    assert graphed(x)[0].tolist() == x.exp().sin().tolist()
    assert cuda.captures == 3


def reading_in_forward(x):
    return (x * x.sum().item(),)


def reading_in_backward(x):
    y = x * 2
    y.register_hook(lambda gradient: gradient * gradient.sum().item())
    return (y.sin(),)


@pytest.mark.parametrize(("graph", "captures"), [(reading_in_forward, 0), (reading_in_backward, 1)])
def test_code_that_waits_for_the_device_is_refused_before_its_capture(cuda, graph, captures):
    with pytest.raises(UnavailableError, match="waits for the GPU"):
        _Graphed(graph, [INPUT], _Owner())(torch.ones(2, requires_grad=True))[0].sum().backward()
    assert (cuda.captures, cuda.sync_check, cuda.stream) == (captures, None, cuda.default_stream)


def reading_in_call(number):
    calls = itertools.count(1)
    return lambda x: (x * (x.sum().item() if next(calls) == number else 2),)


def test_code_may_wait_for_the_device_while_it_compiles(device, owner):
    assert _Graphed(reading_in_call(1), [INPUT], owner)(torch.ones(1, device=device))[0].item() == 2


def assert_not_capturing(cuda):
    assert cuda.stream is cuda.default_stream and gc.isenabled()
    assert not cuda.generator_is_capturing and not cuda.allocating_to


def test_a_failed_capture_reports_its_cause_and_leaves_nothing_capturing(cuda):
    with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        _Graphed(reading_in_call(3), [INPUT], _Owner())(torch.ones(2))
    assert_not_capturing(cuda)
    assert not cuda.reserved_pools or torch.__version__ >= "2.14"


@needs_thunder
def test_thunders_graphs_are_released_and_its_failed_capture_is_contained(cuda, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr("tests.backends.cuda_on_the_cpu.Stream.synchronize", lambda self: None, raising=False)
    transforms = CudaGraphTransforms()
    runner = transforms.new().cuda_graph_runner
    runner.python_callables.update(sound=(lambda x: (x * 2,), None), reading=(reading_in_call(4), None))
    for captures in (1, 2):
        assert runner.call_cuda_graph("sound", torch.ones(1))[0].item() == 2
        assert (cuda.collector_was_on, len(cuda.reserved_pools)) == ([False] * captures, 1)
        transforms.release()
        assert not cuda.reserved_pools
    with pytest.raises(RuntimeError, match="during capture"):
        runner.call_cuda_graph("reading", torch.ones(1))
    assert_not_capturing(cuda)


def test_a_subgraph_that_writes_to_its_input_is_measured_and_has_a_script(device, tmp_path, capsys):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)).to(device)
    x = torch.randn(3, 4, device=device)
    run = profile(model, x, post_graph=True, split=lambda node: node.name)
    assert_all_ok(run)
    assert len(run.subgraphs) == 3
    script = run.write_repro("g0.s1", "aot_eager+cudagraph", tmp_path / "repro.py")
    with torch.autocast("cpu", enabled=False):  # On exit, this turns autocast's cache on again.
        runpy.run_path(script, run_name="__main__")
    assert "outputs 0, gradients 0" in capsys.readouterr().out


@pytest.mark.cuda
@pytest.mark.parametrize(("call", "error"), [(2, UnavailableError), (3, RuntimeError)])
def test_the_gpu_is_as_it_was_after_a_refused_or_failed_capture(call, error):
    torch.manual_seed(0)
    stream, expected = torch.cuda.current_stream(), torch.rand(4, device="cuda")
    torch.manual_seed(0)
    owner = _Owner()
    with pytest.raises(error):
        _Graphed(reading_in_call(call), [INPUT], owner)(torch.ones(2, device="cuda"))
    owner.release()
    assert torch.cuda.current_stream() == stream and torch.cuda.get_sync_debug_mode() == 0
    assert torch.equal(torch.rand(4, device="cuda"), expected)
    torch.cuda.empty_cache()  # This raises while the allocator takes a capture to be running.


@pytest.mark.cuda
def test_release_returns_the_pool_and_leaves_another_backends_graph_working():
    x, owners = torch.randn(2048, 2048, device="cuda"), [_Owner(), _Owner()]
    first, second = (_Graphed(lambda x: ((x @ x).sin(),), [INPUT], owner) for owner in owners)
    first(x), second(x)
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    owners[0].release()
    assert torch.cuda.memory_reserved() <= reserved - 2 * x.nbytes
    torch.testing.assert_close(second(x)[0], (x @ x).sin(), atol=1e-3, rtol=0)
    owners[1].release()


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
