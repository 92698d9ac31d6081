"""What the recording of CUDA graphs assumes about the allocator's pools and about Dynamo's fake tensors."""

from __future__ import annotations

from typing import Any

import torch

from workbench.compat.assumptions.compiling import with_graph
from workbench.compat.assumptions.registry import Skip, assumption, expect_attributes, expect_equal


@assumption("going on after a CUDA graph's capture has failed")
def pools_can_be_ended_and_released() -> None:
    if not torch.backends.cuda.is_built():
        raise Skip("this torch was built without CUDA")
    expect_attributes(torch._C, "_cuda_endAllocateToPool", "_cuda_releasePool")


def _adding_in_place(target: Any, source: Any) -> Any:
    return target.add_(source)


@assumption("recording a CUDA graph without changing the weights that it writes to")
def traced_writes_advance_the_examples_version() -> None:
    def examine(graph: Any) -> None:
        examples = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        written = {example.dim(): example._version > 0 for example in examples}
        expect_equal("whether each input is written, by its dimensions", written, {2: True, 1: False})

    with_graph(_adding_in_place, (torch.ones(2, 2), torch.ones(2).add_(1)), examine)
