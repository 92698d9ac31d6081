"""Recipes are pasted and run here without any of the workbench."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from tests.tuning.test_search import PLAIN
from workbench.tuning.choices import Choices, CompilerChoice
from workbench.tuning.model_access import find_blocks, find_model, with_copied_models
from workbench.tuning.recipe import code_of

SPY = CompilerChoice("spy", "backend=spy", is_inductor=True, takes_memory_budget=True)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x):
        return x + self.conv(x).relu()


def pasted(choices, fn, **facts):
    access, model = find_model(fn)
    facts = dataclasses.replace(PLAIN, device_type="cpu", model=access, blocks=find_blocks(model), **facts)
    seen = []

    def spy(graph, inputs):
        config = torch._inductor.config.freezing, torch._functorch.config.activation_memory_budget
        convolutions = sum("conv2d" in str(node.target) for node in graph.graph.nodes)
        seen.append((convolutions, *config, torch.is_grad_enabled(), torch.backends.cuda.flash_sdp_enabled()))
        return graph.forward

    source = code_of(choices, facts)
    assert "workbench" not in source
    exec(source, namespace := {"spy": spy})
    return namespace["optimize"](fn), seen


def test_every_setting_is_in_force_while_compiling_and_none_afterwards():
    model, x = nn.Sequential(Block(), Block()), torch.randn(2, 4, 8, 8)
    choices = Choices(
        SPY, freezing=True, channels_last=True, attention="MATH", autocast="bfloat16", memory_budget=0.25
    )
    fast, seen = pasted(choices, nn.Sequential(*model, nn.Conv2d(4, 4, 1)))
    assert fast(x).dtype == torch.bfloat16
    assert seen == [(3, True, 0.25, False, False)]
    assert model[0].conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert not torch._inductor.config.freezing and torch.is_grad_enabled()


def torchs_block():
    return nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU())


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(Block(), Block()),
        lambda: nn.Sequential(nn.Conv2d(4, 4, 1), Block(), Block()),
        lambda: nn.Sequential(nn.Sequential(Block(), Block()), nn.Sequential(Block(), Block())),
        lambda: nn.Sequential(torchs_block(), torchs_block()),
    ],
)
def test_regional_compiling_compiles_one_block_and_keeps_the_results(build):
    model, x = build(), torch.randn(2, 4, 8, 8, requires_grad=True)
    expected, keys = model(x), list(model.state_dict())
    fast, seen = pasted(Choices(SPY, is_regional=True), model)
    torch.testing.assert_close(fast(x), expected)
    assert seen and {convolutions for convolutions, *_ in seen} == {1}
    assert list(model.state_dict()) == keys


def test_a_name_with_quotes_stays_text():
    model = nn.Sequential()
    model.add_module('it\'s "a"\nstage', nn.Sequential(Block(), Block()))
    fast, seen = pasted(Choices(SPY, is_regional=True), model)
    fast(torch.randn(2, 4, 8, 8))
    assert seen


def test_the_model_is_reached_through_a_closure_a_global_or_a_method():
    def closing_over(model):
        return lambda x: model(x)

    for make in (closing_over, lambda model: eval("lambda x: net(x)", {"net": model}), lambda m: m.forward):
        pasted(Choices(channels_last=True), make(model := Block()))
        assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)


def test_a_copied_function_trains_its_own_model_with_its_own_optimizer():
    model, x = Block(), torch.randn(2, 4, 8, 8)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    (copied := with_copied_models(step))(x)
    torch.testing.assert_close(model.state_dict(), before)
    step(x)
    torch.testing.assert_close(find_model(copied)[1].state_dict(), model.state_dict())
