import functools
import importlib.util

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import workbench as wb
from tests.models import Tower, assert_all_ok, finding, profile
from tests.prediction.groups import one_rank  # noqa: F401
from workbench.measure.optimizers import state_sizes
from workbench.state import tensor_store
from workbench.views import sheets

needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="torchao is missing")
SHAPES = [(64, 128), (64, 128), (7,)]


@pytest.fixture
def torchao(monkeypatch):
    """Its optimizers, with a cheaper backend than Inductor for the step that they compile."""
    import torchao.optim

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    return torchao.optim


def weights_with_gradients(shapes=SHAPES, spread=lambda tensor: tensor):
    generator = torch.Generator().manual_seed(1)
    weights = [nn.Parameter(spread(torch.randn(shape, generator=generator))) for shape in shapes]
    for weight in weights:
        weight.grad = spread(torch.randn(weight.shape, generator=generator))
    return weights


def inside(tensor):
    if isinstance(tensor, DTensor):
        return inside(tensor.to_local())
    if hasattr(tensor, "__tensor_flatten__"):
        return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [tensor]


def state_of(optimizer):
    return [
        part for state in optimizer.state.values() for tensor in state.values() for part in inside(tensor)
    ]


def state_bytes(optimizer):
    return sum(part.nbytes for part in state_of(optimizer))


def bits(optimizer):
    weights = [part.detach() for weight in optimizer.param_groups[0]["params"] for part in inside(weight)]
    return [part.flatten().view(torch.uint8).tolist() for part in (*weights, *state_of(optimizer))]


def stepped(optimizer):
    optimizer.step()
    return optimizer


@pytest.mark.slow
@needs_torchao
@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("is_spread", [False, True], ids=["plain", "dtensor"])
@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit", "AdamWFp8"])
def test_capture_sees_a_low_bit_optimizer_and_changes_no_bit(torchao, name, is_spread):
    def spread(tensor):
        return distribute_tensor(tensor, init_device_mesh("cpu", (1,)), [Shard(0)]) if is_spread else tensor

    shapes = SHAPES if name == "AdamWFp8" and not is_spread else SHAPES[:2]
    alone, captured = (getattr(torchao, name)(weights_with_gradients(shapes, spread)) for _ in range(2))
    stepped(stepped(alone))
    with wb.capture(backends=("eager", "aot_eager"), trace=False) as recording:
        stepped(stepped(captured))
    run = recording.run
    assert bits(captured) == bits(alone)
    assert run.graphs.function.tolist() == ["single_param_adam"] * len(set(shapes))
    assert run.graphs.calls[0] == 4
    assert_all_ok(run)
    (row,) = run.optimizers.itertuples()
    plain = stepped(torch.optim.AdamW(weights_with_gradients(shapes, spread)))
    assert (row.optimizer, row.state_bytes, row.adamw_state_bytes) == (
        name,
        state_bytes(alone),
        state_bytes(plain),
    )
    assert f"{row.state_bytes / row.adamw_state_bytes:.0%}" in finding(run, "optimizer-state").message


@needs_torchao
def test_a_profiled_step_and_an_estimate_measure_a_low_bit_state_as_it_is(torchao):
    model, x = nn.Linear(128, 64, bias=False), torch.randn(2, 128)
    optimizer = torchao.AdamW4bit(model.parameters())

    def step():
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    runs = [wb.estimate(model, x, optimizer=torchao.AdamW4bit)]
    runs += [profile(step, backends=("eager",), memory=True, only="none")]
    assert not optimizer.state
    step()
    runs += [wb.estimate(step)]
    for run in runs:
        assert run.optimizers.state_bytes.tolist() == [state_bytes(optimizer)]
        assert (
            run.memory.query("category == 'optimizer state'")
            .groupby("source")
            .size_bytes.sum()
            .eq(state_bytes(optimizer))
            .all()
        )


@needs_torchao
def test_shards_too_small_to_quantize_keep_a_plain_state(torchao):
    run = wb.estimate(
        nn.Linear(128, 64, bias=False), torch.randn(2, 128), optimizer=torchao.AdamW8bit, world_size=4
    )
    whole, shard = (stepped(torchao.AdamW8bit(weights_with_gradients([(rows, 128)]))) for rows in (64, 16))
    assert run.optimizers.state_bytes.tolist() == [state_bytes(whole), state_bytes(shard)]


@pytest.mark.parametrize(
    ("make", "share"),
    [
        (torch.optim.AdamW, "100%"),
        (functools.partial(torch.optim.SGD, momentum=0.9), "50%"),
        (torch.optim.SGD, "0%"),
    ],
)
def test_adamws_state_is_that_of_a_real_one_for_the_parameters_in_training(make, share):
    model, x = Tower(width=128).to(torch.bfloat16), torch.randn(2, 4, dtype=torch.bfloat16)
    model.stem.requires_grad_(False)
    optimizer, plain = make(model.parameters()), torch.optim.AdamW(model.parameters())
    model(x).sum().backward()
    plain.step()
    with wb.capture(backends=()) as recording:
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    trained = list(plain.state)
    expected = [len(trained), sum(w.numel() for w in trained), sum(w.nbytes for w in trained)]
    for run in (recording.run, wb.estimate(model, x, optimizer=make)):
        assert run.optimizers.iloc[0, 1:6].tolist() == [*expected, state_bytes(optimizer), state_bytes(plain)]
        assert sheets.memory.optimizers(run).rows[0][-1] == share
        assert ("optimizer-state" in set(run.findings.code)) == (share != "100%")


def test_a_parameter_that_never_got_a_gradient_counts_for_neither():
    weights = weights_with_gradients()
    weights[0].grad = None
    optimizer = stepped(torch.optim.AdamW(weights))
    optimizer.zero_grad()
    assert state_sizes([optimizer])[0]["adamw_state_bytes"] == state_bytes(optimizer)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
def test_an_optimizer_that_wraps_another_is_listed_as_that_one():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    optimizer = ZeroRedundancyOptimizer(weights_with_gradients(), torch.optim.Adam)
    with wb.capture(backends=("eager",)) as recording:
        optimizer.step()
    rows = recording.run.optimizers[["optimizer", "state_bytes"]].values.tolist()
    assert rows == [["Adam", state_bytes(optimizer.optim)]]


class CompilingMomentum(torch.optim.Optimizer):
    def __init__(self, weights, backend):
        super().__init__(weights, {})
        self.update = torch.compile(lambda w, g, m: w.sub_(m.add_(g) * 0.1), backend=backend, dynamic=False)

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            self.update(weight.detach(), weight.grad, momentum)


def test_the_timeline_of_a_compiling_step_has_neither_the_compile_nor_our_copies(monkeypatch):
    def wasteful(graph, examples):
        torch.UntypedStorage(2**24)
        return graph

    monkeypatch.setattr(tensor_store.TensorStore, "has_memory_for", lambda self, size_bytes: False)
    optimizer, size_bytes = CompilingMomentum(weights_with_gradients(SHAPES[:2]), wasteful), 64 * 128 * 4
    with wb.capture(backends=("eager",), trace=False) as recording:
        optimizer.step()
    run = recording.run
    alive = run.alive_at_peak().groupby("category").size_bytes.sum() / size_bytes
    expected = {"parameters": 2, "gradients": 2, "optimizer state": 2, "temporaries": 1}
    assert alive.to_dict() == pytest.approx(expected, rel=0.001)
    assert run.totals.peak_bytes[0] == pytest.approx(7 * size_bytes, rel=0.001)
