"""A widened run must equal a run of a copy of the model in float64."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from workbench.compat.runtime.widening import widened

_LAYERS = {
    "convolution": lambda: nn.Conv1d(8, 8, 3),
    "transposed convolution": lambda: nn.ConvTranspose1d(8, 8, 3),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "instance norm": lambda: nn.InstanceNorm1d(8, affine=True, track_running_stats=True),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "layer norm": lambda: nn.LayerNorm(8),
    "rms norm": lambda: nn.RMSNorm(8, eps=1e-6),
    "prelu": nn.PReLU,
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0),
    "dropout": nn.Dropout,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
}


@pytest.mark.parametrize("name", _LAYERS)
def test_a_widened_layer_computes_in_float64(name):
    model, x = nn.Sequential(nn.Linear(8, 8), _LAYERS[name]()), torch.randn(2, 8, 8)
    wide = copy.deepcopy(model).double()

    def step(model, x):
        torch.manual_seed(0)
        output = tree_leaves(model(x))[0]
        output.sin().sum().backward()
        return output, model[0].weight.grad.float()

    with widened(torch.float64):
        output, gradient = step(model, x)
    expected = step(wide, x.double())
    torch.testing.assert_close(output, expected[0], rtol=1e-12, atol=1e-12)
    torch.testing.assert_close(gradient.float(), expected[1])
