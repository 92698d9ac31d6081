"""What a step is, and that the user's state survives any number of them."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Block, Tower, assert_all_ok, finding, profile, statuses


@pytest.mark.parametrize(
    ("training", "options", "words"),
    [
        (True, {}, "from seeded random gradients"),
        (True, {"loss": lambda output: output.square().mean()}, "from loss(output)"),
        (True, {"backward": False}, "forward only (backward=False)"),
        (False, {}, "forward only (the module is in eval mode)"),
        (False, {"backward": True}, "from seeded random gradients"),
    ],
)
def test_whether_a_step_has_a_backward_pass(training, options, words):
    run = profile(Block().train(training), torch.randn(2, 8), backends=("eager",), **options)
    assert words in run.meta["step"]
    assert ("backward" in set(run.timings.phase)) == words.startswith("from")


def test_a_forward_that_autograd_records_needlessly_is_pointed_out():
    model, x = Block().eval(), torch.randn(2, 8)
    assert "no_grad" in finding(profile(model, x, backends=()), "grad-enabled").fix
    with torch.no_grad():
        assert profile(model, x, backends=()).findings.empty


@pytest.mark.parametrize(
    "wrap", [lambda loss: loss, lambda loss: {"loss": loss, "other": loss * torch.ones(2)}]
)
def test_backward_starts_from_the_outputs_own_loss(wrap):
    x, gradients = torch.ones(3, requires_grad=True), set()
    x.register_hook(lambda gradient: gradients.add(tuple(gradient.tolist())))
    run = profile(lambda x: wrap((2 * x).sum()), x)
    assert "own loss" in run.meta["step"]
    assert gradients == {(2.0, 2.0, 2.0)}


def test_backward_without_gradients_is_refused():
    with pytest.raises(wb.WorkbenchError, match="no output needs gradients"):
        profile(torch.sin, torch.ones(2), backward=True)


def test_a_loss_that_is_no_scalar_is_refused():
    with pytest.raises(wb.WorkbenchError, match=r"shape \[2, 8\]"):
        profile(Block(), torch.randn(2, 8), loss=lambda output: output)


def test_parameters_gradients_and_generators_are_as_before():
    model = nn.Sequential(Tower(), nn.Dropout(), nn.BatchNorm1d(2))
    x, own = torch.randn(5, 4, requires_grad=True), torch.Generator().manual_seed(5)
    model[0].stem(x.detach()).sum().backward()
    grads = [(p.grad, None if p.grad is None else p.grad.clone()) for p in (*model.parameters(), x)]
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    generators = torch.get_rng_state(), own.get_state(), random.getstate(), np.random.get_state()[1:3]

    def noisy(x):
        return model(x) + torch.rand(2, generator=own) + torch.tensor(random.random() + np.random.rand())

    profile(noisy, x)

    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0)
    for tensor, (grad, values) in zip((*model.parameters(), x), grads, strict=True):
        assert tensor.grad is grad
        assert grad is None or torch.equal(grad, values)
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert torch.equal(own.get_state(), generators[1])
    assert random.getstate() == generators[2]
    np.testing.assert_equal(np.random.get_state()[1:3], generators[3])


@pytest.mark.parametrize("warm", [False, True])
def test_a_whole_training_step_with_its_optimizer_is_undone(warm):
    model, x = Tower(layers=1), torch.randn(5, 4)
    optimizer = torch.optim.AdamW(model.parameters())

    def train_step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    def everything():
        moments = [value for state in optimizer.state.values() for value in state.values()]
        return [
            None if t is None else t.clone() for t in (*model.parameters(), *moments, model.head.bias.grad)
        ]

    if warm:
        train_step(x)
    before = everything()
    run = profile(train_step, x)

    assert_all_ok(run)
    assert "its own backward" in run.meta["step"]
    assert "backward" in set(run.timings.phase)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)


def test_rebound_buffers_counters_and_a_growing_cache_are_put_back():
    class Cache:
        def __init__(self):
            self.keys = [torch.ones(1)]

    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(1))
            self.calls = 0

        def forward(self, x, cache):
            self.calls += 1
            self.total = self.total + x.sum()
            cache.keys.append(x * self.calls)
            return torch.cat(cache.keys) + self.total

    model, cache = Stateful(), Cache()
    total = model.total
    assert_all_ok(profile(model, torch.ones(2), cache))
    assert (model.calls, len(cache.keys)) == (0, 1)
    assert model.total is total


def test_changes_to_an_inputs_shape_and_data_are_put_back():
    x, weight = torch.arange(6.0).view(2, 3), nn.Parameter(torch.ones(2))

    def rude(x):
        y = x.t_() * weight
        weight.data = weight.data + 1
        return y

    profile(rude, x, backends=("eager",), backward=False)
    assert (x.tolist(), weight.tolist()) == ([[0, 1, 2], [3, 4, 5]], [1, 1])


def test_state_is_put_back_when_the_function_raises():
    def spoil(x):
        x.zero_()
        raise ValueError("mine")

    x = torch.ones(2)
    with pytest.raises(ValueError, match="mine"):
        profile(spoil, x)
    assert x.tolist() == [1, 1]


def test_the_users_pending_backward_still_runs():
    source, model = torch.randn(4, 8, requires_grad=True), nn.Sequential(nn.BatchNorm1d(8), Block())
    hidden = source.exp()
    pending = model(hidden).sum()

    assert_all_ok(profile(model, hidden))
    assert source.grad is None
    pending.backward()
    assert source.grad is not None


def test_a_closure_over_a_tensor_with_history_is_refused_and_unharmed():
    source = torch.randn(3, requires_grad=True)
    hidden = source.exp()
    with pytest.raises(wb.WorkbenchError, match="autograd history"):
        profile(lambda x: x * hidden, torch.ones(3))
    hidden.sum().backward()


def test_a_lazy_module_is_refused_before_it_is_initialised():
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(wb.WorkbenchError, match="Call the model once"):
        profile(model, torch.ones(1, 3))
    assert model[0].has_uninitialized_params()


def test_a_step_that_keeps_recompiling_gets_no_time():
    names = iter(range(10**6))

    @torch.compiler.disable
    def next_name():
        return f"name {next(names)}"

    def restless(x):
        return x * len(next_name()[:1])

    run = profile(restless, torch.ones(2))
    assert statuses(run, "eager") == {"ok"}
    assert "keeps recompiling" in run.totals.error[1]
    assert run.totals.step_us.isna().tolist() == [False, True]
