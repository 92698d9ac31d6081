"""Kinds of state that a step may change.

Each function takes a model, and gives a function that changes some state and one that reads all of it.
"""

import array
import collections
import dataclasses
import random
import types

import numpy as np
import torch
from torch import nn

KINDS = {}
STEPS_SO_FAR = 0


def kind(build):
    KINDS[build.__name__] = build
    return build


def _stepping(model, optimizer):
    def step():
        optimizer.zero_grad()
        model(torch.ones(3, 4)).square().sum().backward()
        optimizer.step()

    return step


@kind
def momentum(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    return _stepping(model, optimizer), optimizer.state_dict


@kind
def scheduled_adam(model):
    optimizer = torch.optim.Adam(model.parameters())
    scheduler, step = torch.optim.lr_scheduler.StepLR(optimizer, 1), _stepping(model, optimizer)
    step()
    return lambda: (step(), scheduler.step()), lambda: (optimizer.state_dict(), scheduler.state_dict())


@kind
def sparse_gradient(model):
    table = nn.Embedding(9, 2, sparse=True)
    table(torch.tensor([1])).sum().backward()
    return lambda: table(torch.tensor([2, 5])).sum().backward(), lambda: table.weight.grad


@kind
def accumulated_gradient(model):
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.full((2,), 3.0)
    return lambda: (weight * 2).sum().backward(), lambda: weight.grad


@kind
def mode(model):
    return model.eval, lambda: None


@kind
def frozen_bias(model):
    return lambda: model[0].bias.requires_grad_(False), lambda: None


@kind
def new_hook(model):
    return lambda: model.register_forward_hook(lambda *_: None), lambda: len(model._forward_hooks)


@kind
def moving_average(model):
    average = torch.zeros(4)
    return lambda: average.lerp_(model[0].bias.detach(), 0.1), lambda: (average, average._version)


@kind
def swapped_data(model):
    weight = nn.Parameter(torch.ones(2))
    return lambda: setattr(weight, "data", weight.data + 1), lambda: (weight, weight.data_ptr())


@kind
def growing_cache(model):
    cache = types.SimpleNamespace(keys=torch.zeros(1))
    return lambda: setattr(cache, "keys", torch.cat([cache.keys, cache.keys[:1]])), lambda: cache.keys


@kind
def enclosed_counter(model):
    count = 0

    def change():
        nonlocal count
        count += 1

    return change, lambda: count


@kind
def global_counter(model):
    def change():
        global STEPS_SO_FAR
        STEPS_SO_FAR += 1

    return change, lambda: STEPS_SO_FAR


@kind
def class_attribute(model):
    class Meter:
        total = 0

        def add(self):
            Meter.total += 1

    return Meter().add, lambda: Meter.total


@kind
def slots(model):
    @dataclasses.dataclass(slots=True)
    class Progress:
        tokens: int = 0

    progress = Progress()
    return lambda: setattr(progress, "tokens", progress.tokens + 1), lambda: progress.tokens


@kind
def containers(model):
    log = collections.defaultdict(list, seen={1}, last=collections.deque([1, 2], maxlen=2), best=[[0]])

    def change():
        log["loss"].append(1.0)
        log["seen"].add(2)
        log["last"].append(3)
        log["best"][0][0] += 1

    return change, lambda: repr(log)


@kind
def default_argument(model):
    def change(history=[]):  # noqa: B006
        history.append(1)

    return change, lambda: change.__defaults__


@kind
def arrays(model):
    counts, times = np.zeros(3), array.array("d")
    return lambda: (np.add(counts, 1, out=counts), times.append(1)), lambda: (counts, list(times))


@kind
def global_generators(model):
    return lambda: (random.random(), np.random.rand(), torch.rand(1)), lambda: None


@kind
def own_generators(model):
    ours, pythons, numpys = torch.Generator(), random.Random(1), np.random.default_rng(1)
    return (
        lambda: (torch.rand(1, generator=ours), pythons.random(), numpys.random()),
        lambda: (ours.get_state(), pythons.getstate(), numpys.bit_generator.state),
    )


@kind
def loss_scale(model):
    scaler, weight = torch.amp.GradScaler("cpu", growth_interval=1), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)

    def change():
        scaler.scale(weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    return change, lambda: (scaler.state_dict(), weight, weight.grad)
