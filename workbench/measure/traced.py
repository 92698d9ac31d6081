"""The traced pass: one more execution under each backend, inside named ranges, and never timed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

import torch

from workbench.measure.workload import Runner, Workload
from workbench.transforms import ranges


def run_traced(workload: Workload, runs: Mapping[str, Runner]) -> dict[str, Exception]:
    """Ranges nest as graph, subgraph, backend, phase, node. Gives the errors of backends that raised."""
    errors: dict[str, Exception] = {}

    @contextlib.contextmanager
    def contained(label: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            errors[label] = error

    ranged = {}
    for label, run in runs.items():
        with contained(label):
            variant = Runner(workload, run.compiled.with_ranges())
            variant.with_backward = run.with_backward
            if variant.compiled is not run.compiled:
                variant()  # whatever it still compiles stays out of the ranges
            ranged[label] = variant

    @contextlib.contextmanager
    def phase(name: str) -> Iterator[None]:
        with ranges.named(f"phase {name}"):
            yield
            if (device := workload.footprint.device()).type == "cuda":
                torch.cuda.synchronize(device)

    # NVTX ranges nest within a thread, and on a GPU the backward pass would run in another.
    with contextlib.ExitStack() as stack, torch.autograd.set_multithreading_enabled(False):
        for name in workload.ranges():
            stack.enter_context(ranges.named(name, outermost=True))
        for label, variant in ranged.items():
            with contained(label), ranges.named(f"backend {label}"):
                variant(phase)
    return errors
