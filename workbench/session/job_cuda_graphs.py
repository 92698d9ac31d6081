"""Reports it if a watched job's own ``torch.compile`` asked for CUDA graphs and ran without them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from workbench.compat.inductor import compilers
from workbench.diagnostics.cuda_graph_skips import Skip, skip_findings
from workbench.dynamo.captured import CapturedGraph
from workbench.record.schema import Finding


def job_skip_findings(
    graphs: Sequence[CapturedGraph], skips: Sequence[Skip], device: torch.device
) -> Iterator[Finding]:
    """`skips` are those that happened while the job was watched."""
    asks = any(compilers.uses_cuda_graphs(graph.own_backend) for graph in graphs if graph.own_backend)
    if skips or (asks and device.type != "cuda"):
        yield from skip_findings("The job's own torch.compile", skips, str(device))
