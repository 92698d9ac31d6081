import math

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Tower, profile


def uses(run, kind):
    edges = run.edges[run.edges.kind == kind]
    return list(zip(edges.source, edges.target, edges["shape"], edges.dtype, edges.size_bytes, strict=True))


def halves(x):
    first, second = x.split([1, 3], dim=1)
    wide = second.double()
    return first * wide + wide


def test_each_use_of_a_value_has_a_row_with_the_shape_of_the_part_that_is_used():
    run = profile(halves, torch.ones(2, 4), backends=("eager",))
    assert uses(run, "node") == [
        ("split", "first", "[2, 1]", "float32", 8),
        ("split", "second", "[2, 3]", "float32", 24),
        ("second", "wide", "[2, 3]", "float32", 24),
        ("first", "mul", "[2, 1]", "float32", 8),
        ("wide", "mul", "[2, 3]", "float64", 48),
        ("mul", "add", "[2, 3]", "float64", 48),
        ("wide", "add", "[2, 3]", "float64", 48),
    ]
    assert uses(run, "input") == [("l_x_", "split", "[2, 4]", "float32", 32)]
    assert uses(run, "output") == [("add", "output", "[2, 3]", "float64", 48)]
    assert wb.load(run.id).edges.equals(run.edges)


def test_edges_cross_subgraphs_and_name_the_weights():
    tower = Tower()
    run = profile(tower, torch.ones(5, 4), backends=("eager",))
    inner, order = run.edges[run.edges.kind == "node"], list(run.subgraphs.subgraph)
    crossing = inner[inner.source_subgraph != inner.subgraph]
    assert len(order) == 5
    assert set(zip(crossing.source_subgraph, crossing.subgraph, strict=True)) == set(
        zip(order, order[1:], strict=False)  # noqa: RUF007
    )
    weights = run.edges[run.edges.kind == "weight"]
    assert dict(zip(weights.argument, weights.size_bytes, strict=True)) == {
        name: weight.nbytes for name, weight in tower.named_parameters()
    }


def test_a_dynamic_graph_has_the_real_shapes_of_each_of_its_calls():
    def doubled(x):
        return torch.cat([x, x]).sin()

    compiled = torch.compile(doubled, dynamic=True, backend="eager")
    with wb.capture(backends=("eager",), trace=False, memory=False) as recording:
        for rows in (3, 7):
            compiled(torch.ones(rows, 5))
    assert len(recording.run.graphs) == 1
    assert uses(recording.run, "node") == [
        ("cat", "sin", "[6, 5]", "float32", 120),
        ("cat", "sin", "[14, 5]", "float32", 280),
    ]


def test_a_size_that_depends_on_values_is_unknown():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = profile(lambda x: x.nonzero().sum(), torch.ones(4), backends=("eager",))
    _, _, shape, dtype, size_bytes = next(use for use in uses(run, "node") if use[1] == "sum_1")
    assert (shape[:2], dtype, math.isnan(size_bytes)) == ("[u", "int64", True)


@pytest.mark.parametrize("device", [None, "cuda"], ids=["for the CPU", "for a GPU"])
def test_an_estimate_follows_values_through_writes_and_tells_buffers_from_inputs(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", torch.ones(4))

        def forward(self, x):
            y = (x * self.scale).contiguous()
            y.relu_()
            y[0] = x.sum(0)
            return y.sin()

    run = wb.estimate(Model(), (torch.ones(2, 4),), device=device)
    assert [use[:3] for use in uses(run, "node")] == [
        ("mul", "relu", "[2, 4]"),
        ("relu", "setitem", "[2, 4]"),
        ("sum", "setitem", "[4]"),
        ("setitem", "sin", "[2, 4]"),
    ]
    assert [use[1:] for use in uses(run, "weight")] == [("mul", "[4]", "float32", 16)]
    assert [use[:2] for use in uses(run, "input")] == [("input_0", "mul"), ("input_0", "sum")]
    assert [use[:2] for use in uses(run, "output")] == [("sin", "output")]
