"""Tests which module and line a node or a block of memory is attributed to."""

import inspect

import torch
from torch import nn

import workbench as wb
from tests.models import line_of, profile
from workbench.compat.runtime.frames import Locator


def test_equal_graphs_from_different_lines_keep_their_own_lines():
    def first(x):
        return x.sin()

    def second(x):
        return x.sin()

    parts = [torch.compile(fn, backend="eager") for fn in (first, second)]
    both = torch.compiler.disable(lambda x: [part(x) for part in parts])
    memory = profile(lambda x: both(x), torch.ones(4), backends=("dynamo-eager",), memory=True).memory
    assert memory.line.dropna().tolist() == [line_of(first, "sin"), line_of(second, "sin")]


def test_a_module_that_is_made_for_one_call_counts_under_its_caller():
    locator, seen = Locator(), []

    class Passing(nn.Module):
        def forward(self, x):
            seen.append(locator.place(inspect.currentframe()).module)

    class Making(nn.Module):
        def forward(self, x):
            return Passing()(x)

    nn.Sequential(*(Making() for _ in range(20)))(None)
    assert seen == [str(number) for number in range(20)]


def test_a_compiled_block_keeps_its_path():
    model = nn.Sequential(torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="eager"))
    assert wb.estimate(model, torch.ones(2, 4)).nodes.module.tolist() == ["0.0"]
