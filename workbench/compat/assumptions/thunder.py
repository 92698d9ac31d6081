"""What ``compat/thunder`` assumes about lightning-thunder."""

from __future__ import annotations

import importlib.util
import linecache
from typing import Any

import torch

from workbench.compat.assumptions.compiling import with_graph
from workbench.compat.assumptions.registry import (
    Skip,
    assumption,
    expect,
    expect_accepts,
    expect_attributes,
    expect_equal,
    find,
)

_BACKENDS = "the Thunder backends"
_RANGES = "the nodes and source lines of Thunder's operations"


def _thunder() -> Any:
    """Thunder can't be imported on a newer torch without the workbench's loader."""
    if importlib.util.find_spec("thunder") is None:
        raise Skip("Thunder isn't installed")
    return find("workbench.compat.thunder.loader.load_thunder")()


@assumption(_BACKENDS)
def executors_and_transforms_exist() -> None:
    names = [executor.name for executor in _thunder().get_default_executors()]
    expect(any(name.startswith("torchcompile") for name in names), f"the executors are named {names}")
    expect_accepts(find("thunder.transforms.cudagraph.CUDAGraphTransform"))


@assumption("freeing the CUDA graphs of thunder-cudagraph")
def cuda_graph_runner_builds_into_a_cache() -> None:
    _thunder()
    runner = find("thunder.transforms.cudagraph.CUDAGraphTransform")().cuda_graph_runner
    expect_accepts(runner.build_cuda_graph, "function", "arguments", "is_static")
    expect(runner.cuda_graph_cache == {}, "the runner's cache isn't an empty dict")
    expect(runner.mem_pool is None and runner.stream is None, "the runner's graphs share a pool by default")


@assumption(_BACKENDS)
def checkpoints_can_be_converted() -> None:
    utils = _thunder().dynamo.utils
    expect_accepts(utils.checkpoint_converter, "graph", "subgraph")
    expect_accepts(utils._checkpoint_function_converter, "graph")


@assumption("splitting graphs at what Thunder doesn't support")
def unsupported_nodes_have_a_reason() -> None:
    is_supported = _thunder().dynamo.utils.is_node_supported_by_thunder

    def examine(graph: Any) -> None:
        first, second = (is_supported(node, {}) for node in graph.graph.nodes if node.op == "call_function")
        expect_equal("whether sin and sinc are supported", (first[0], second[0]), (True, False))
        expect_attributes(second[1], "exception")
        expect("automatic torch fallback" in second[1].info, f"the reason for sinc is {second[1].info!r}")

    with_graph(lambda x: torch.sinc(torch.sin(x)), (torch.ones(2),), examine)


@assumption("Thunder's generated code, and the nodes and source lines of its operations")
def traces_show_the_line_of_each_symbol() -> None:
    def step(x: Any) -> Any:
        return torch.sin(x)

    thunder, module = _thunder(), torch.fx.symbolic_trace(step)
    jitted = thunder.jit(module, executors=[])
    jitted(torch.ones(2))
    expect(jitted._lc_cd.fn is module, "_lc_cd.fn isn't the function that was compiled")
    expect_accepts(thunder.last_backward_traces, jitted)
    sine = next(bound for bound in thunder.last_traces(jitted)[0].bound_symbols if bound.sym.name == "sin")
    expect_attributes(sine, "subsymbols", "tags", "flat_proxy_args", "flat_proxy_outs")
    expect_attributes(sine.sym, "is_fusion", "id")
    line = linecache.getline(sine.source_filename, sine.source_positions.lineno)
    expect("sin = " in line, f"the symbol's line is {line!r}")


@assumption(_RANGES)
def traces_can_be_transformed() -> None:
    _thunder()
    transforms = find("thunder.core.transforms")
    expect_accepts(transforms.add_transform, "jitted", transform=None)
    expect_attributes(
        transforms.Transform, "transform_traces_pre_prologue", "transform_trace_post_optimization"
    )
    expect_accepts(find("thunder.core.trace.from_trace"), "trace")
    expect_attributes(find("thunder.dev_utils.utils"), "NON_COMPUTATION_PRIMS")
    expect_accepts(
        find("thunder.extend.OperatorExecutor").register_operator, "self", "name", meta=None, fn=None
    )
