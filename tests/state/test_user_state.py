"""After `profile`, whatever the step could reach is as it was, or a finding names it."""

import functools
import gc
import itertools
import queue
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from tests.models import finding, profile
from tests.state.kinds import KINDS


def bits(value):
    if isinstance(value, torch.Tensor):
        value = value.detach().to_dense().numpy()
    return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value


class Trainer:
    def __init__(self, change):
        self.parts = {"callbacks": [types.SimpleNamespace(change=change)]}

    def __call__(self):
        self.parts["callbacks"][0].change()


# The ways in which a step may get hold of its state.
_ROUTES = (
    lambda change: change,
    lambda change: lambda: change(),
    lambda change: functools.partial(lambda held: held[0](), (change,)),
    Trainer,
    lambda change: Trainer(change).__call__,
)


@pytest.mark.parametrize("seed", range(10))
def test_a_step_with_random_kinds_of_state_leaves_all_of_it_bit_for_bit(seed):
    draw, names = random.Random(seed), list(KINDS)
    # Each kind takes its turn, beside three others that are drawn.
    chosen = draw.sample(names[seed::10], len(names[seed::10])) + draw.sample(names, 3)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    changes, reads = zip(*(KINDS[name](model) for name in chosen), strict=True)
    changes = [draw.choice(_ROUTES)(change) for change in changes]
    is_traced = draw.random() < 0.5

    def change_all():
        for change in changes:
            change()

    change_all = change_all if is_traced else torch.compiler.disable(change_all)

    def step(x):
        change_all()
        return model(x).detach()

    def state():
        weights = [(p, p.grad, p.requires_grad) for p in model.parameters()]
        generators = torch.get_rng_state(), random.getstate(), np.random.get_state()
        parts = [model.state_dict(), weights, model.training, generators, *(read() for read in reads)]
        return [repr(part) for part in tree_map(bits, parts)]

    x = torch.randn(3, 4)
    before = state()
    run = profile(step, x, backends=("eager",), split="graph")
    assert state() == before, chosen
    assert "state-changed" not in set(run.findings.code), chosen
    step(x)
    assert state() != before


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_state_really_changes(name):
    model = nn.Sequential(nn.Linear(4, 4))
    change, read = KINDS[name](model)

    def state():
        return repr(tree_map(bits, [read(), model.training, model[0].bias.requires_grad, random.getstate()]))

    before = state()
    change()
    assert state() != before


def test_gradients_survive_when_the_heap_is_frozen():
    model, x = nn.Linear(4, 1), torch.ones(2, 4)
    model(x).sum().backward()
    gradient = model.weight.grad
    gc.freeze()
    profile(model, x, backends=("eager",))
    assert model.weight.grad is gradient
    assert gradient.tolist() == [[2] * 4]


@pytest.mark.parametrize("kind", ["an iterator", "a generator", "a file", "a queue"])
def test_what_cannot_be_put_back_is_named(kind, tmp_path):
    with (tmp_path / "log").open("w") as file:
        resource, use = {
            "an iterator": (itertools.count(), next),
            "a generator": ((n for n in range(10**6)), next),
            "a file": (file, lambda file: file.write("a step\n")),
            "a queue": (queue.Queue(), lambda waiting: waiting.put(1)),
        }[kind]
        run = profile(lambda x: (use(resource), x.sin())[1], torch.ones(2), backends=("eager",))
    assert (
        f"`resource` ({kind.replace('a generator', 'an iterator')})" in finding(run, "state-changed").message
    )


def test_an_iterator_that_the_step_only_holds_is_not_named():
    batches = iter([1, 2])
    run = profile(lambda x: x.sin() if batches else x, torch.ones(2), backends=("eager",))
    assert "state-changed" not in set(run.findings.code)
