"""Stores the text of each subgraph, and what a repro script needs of it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from workbench.compat.fx.graph_meta import example_value
from workbench.measure.correctness.tolerances import default_rtol, least_precise
from workbench.record.sources import quoted_lines
from workbench.record.writer import RunWriter
from workbench.repro.blueprint import blueprint
from workbench.split.subgraphs import Subgraph
from workbench.state.ambient import is_cudnn_work


def store_subgraphs(
    subgraphs: Iterable[Subgraph], writer: RunWriter, *, with_blueprints: bool
) -> set[tuple[str, int]]:
    """Gives the source lines that the texts quote, each as its file and number."""
    texts: dict[object, str] = {}
    for subgraph in subgraphs:
        if subgraph.fx not in texts:
            texts[subgraph.fx] = subgraph.fx.module.print_readable(print_output=False)
        writer.write_code(subgraph.id, None, texts[subgraph.fx])
        if with_blueprints:
            writer.write_blueprint(subgraph.id, blueprint_of(subgraph))
    return {line for text in texts.values() for line in quoted_lines(text)}


def blueprint_of(subgraph: Subgraph) -> dict[str, Any]:
    module = subgraph.fx.module
    tensors = [v for v in map(example_value, module.graph.nodes) if isinstance(v, torch.Tensor)]
    devices = {tensor.device for tensor in tensors}
    with_cudnn = any(is_cudnn_work(str(node.target), devices) for node in subgraph.fx.nodes)
    rtol = default_rtol(
        least_precise({tensor.dtype for tensor in tensors}, subgraph.ambient, with_cudnn=with_cudnn)
    )
    # This is wider than our own, because a script can't tell rounding from error as the workbench does.
    tolerance = min(10 * rtol, 0.1)
    return {
        **blueprint(module, subgraph.recipes, subgraph.ambient, subgraph.gradient_outputs),
        "tolerance": tolerance,
    }
