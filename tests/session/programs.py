"""Unusual programs that plain PyTorch and `torch.compile` both run. Each gives a callable and inputs."""

import torch
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops import map as map_rows
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


class Around(nn.Module):
    """Calls `middle(self, x)` between two layers, so that a split by module has something to cut."""

    def __init__(self, middle, inner=None):
        super().__init__()
        self.first, self.inner, self.last = nn.Linear(8, 8), inner or nn.Linear(8, 8), nn.Linear(8, 2)
        self.middle = middle

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def around(middle, inner=None):
    return Around(middle, inner), (torch.randn(4, 8),)


def jagged_rows(requires_grad=False):
    rows = [torch.randn(4, 8), torch.randn(2, 8)]
    return torch.nested.nested_tensor(rows, layout=torch.jagged, requires_grad=requires_grad)


@program
def cond():
    return around(lambda m, x: torch.cond(x.sum() > 0, lambda x: m.inner(x).sin(), torch.cos, (x,)))


@program
def while_loop():
    def middle(m, x):
        return torch.while_loop(
            lambda i, x: i < 3, lambda i, x: (i + 1, m.inner(x).tanh()), (torch.tensor(0), x)
        )[1]

    return around(middle)


@program
def while_loop_in_inference():
    model, args = while_loop()
    return model.requires_grad_(False), args


@program
def scan_of_a_layer():
    def middle(m, x):
        def combine(state, row):
            state = (m.inner(state) + row).tanh()
            return state, state.clone()

        return scan(combine, torch.zeros(8), x)[1]

    return around(middle)


@program
def associative():
    return around(lambda m, x: associative_scan(lambda a, b: a + b, x, 0, combine_mode="generic"))


@program
def mapped_rows():
    return around(lambda m, x: map_rows(lambda row: m.inner(row).sin(), x))


class Region(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return self.linear(x).relu() + x


@program
def regions():
    return nn.Sequential(Region(), Region()), (torch.randn(4, 8),)


@program
def regions_between_layers():
    return around(lambda m, x: m.inner(x), nn.Sequential(Region(), Region()))


@program
def checkpointed_batch_norm():
    block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    return around(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), block)


@program
def reentrant_batch_norm_with_dropout():
    block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())
    return around(lambda m, x: checkpoint(m.inner, x, use_reentrant=True), block)


@program
def jagged_input():
    layer = nn.Linear(8, 8)
    return lambda rows: layer(rows).relu().values(), (jagged_rows(),)


@program
def jagged_output():
    return nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 4)), (jagged_rows(requires_grad=True),)


@program
def jagged_inside():
    offsets = torch.tensor([0, 3, 4])
    return around(lambda m, x: m.inner(torch.nested.nested_tensor_from_jagged(x, offsets)).values())


@program
def strided_nested_output():
    layer = nn.Linear(8, 8)
    return lambda rows: layer(rows), (torch.nested.nested_tensor([torch.randn(4, 8), torch.randn(2, 8)]),)


@program
def sparse_output():
    layer = nn.Linear(8, 8)
    return lambda x: layer(x).relu().to_sparse(), (torch.randn(4, 8),)


@program
def compressed_sparse_output():
    layer = nn.Linear(8, 8)
    return lambda x: layer(x).relu().to_sparse_csr(), (torch.randn(4, 8),)


@program
def sparse_adjacency():
    adjacency = torch.eye(4).to_sparse().requires_grad_()
    return around(lambda m, x: m.inner(torch.sparse.mm(adjacency, x)))


@program
def complex_scalar():
    layer = nn.Linear(8, 8)
    return lambda x: torch.fft.fft(layer(x)).sum(), (torch.randn(4, 8),)


@program
def complex_weights():
    model = nn.Sequential(nn.Linear(8, 8, dtype=torch.cfloat), nn.Tanh(), nn.Linear(8, 2, dtype=torch.cfloat))
    return model, (torch.randn(4, 8, dtype=torch.cfloat).conj(),)


@program
def negative_view():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh()), (torch.randn(4, 8, dtype=torch.cfloat).conj().imag,)


@program
def flex():
    def middle(m, x):
        heads = x.view(1, 1, 4, 8)
        return flex_attention(heads, heads.sin(), heads.cos(), lambda score, b, h, q, k: score + q - k)[0, 0]

    model, args = around(middle)
    return model.requires_grad_(False), args


@program
def function_transforms():
    return around(lambda m, x: torch.vmap(torch.func.grad(lambda row: m.inner(row).sin().sum()))(x))


@program
def quantized_values():
    return lambda x: torch.quantize_per_tensor(x.sin(), 0.1, 0, torch.qint8), (torch.randn(4, 8),)


@program
def float8_output():
    layer = nn.Linear(8, 8)
    return lambda x: layer(x).to(torch.float8_e4m3fn), (torch.randn(4, 8),)


@program
def empty_batch():
    return Around(lambda m, x: m.inner(x)), (torch.randn(0, 8),)
