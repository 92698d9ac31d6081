"""Profiles a training step of GPT-2 under bfloat16 autocast with dropout, and examines its traces."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterator
from pathlib import Path

import torch

import workbench as wb
from gpu_check import models, rows, run_tables
from gpu_check.rows import Row

_CUDA_GRAPHS = "inductor-reduce-overhead"
_SHARE_WITH_NODES = 0.95


def run(device: torch.device) -> Iterator[Row]:
    is_cuda = device.type == "cuda"
    model, tokens = models.gpt_with_tokens(device, dropout=0.1)
    backends = ["eager", "inductor", *([_CUDA_GRAPHS] if is_cuda else [])]
    with torch.autocast(device.type, torch.bfloat16):
        profiled = wb.profile(model, (tokens,), backends=backends, snapshot=True)

    for backend in backends:
        yield run_tables.statuses(profiled, backend)
    yield run_tables.no_findings(profiled, "missing-kernels", "no-cuda-graphs", "no-trace", "trace-failed")
    yield _generated_kernels_have_nodes(profiled, "triton" if is_cuda else "cpp")
    if is_cuda:
        for backend in backends:
            yield from _kernels_are_recorded(profiled, backend)
        yield _snapshot_has_a_history(profiled)
    else:
        yield rows.needs_cuda(f"Status of each row of {_CUDA_GRAPHS}")
        yield rows.needs_cuda("Launches without a kernel, and kernel_us")
        yield rows.needs_cuda("Allocations in eager's snapshot")


def _generated_kernels_have_nodes(profiled: wb.Run, prefix: str) -> Row:
    events = profiled.events
    kernels = events[
        (events.backend == "inductor") & (events.kind == "kernel") & events.name.str.startswith(prefix)
    ]
    has_nodes = kernels.nodes.fillna("") != ""
    print("Kernels without nodes:", sorted(set(kernels.name[~has_nodes])))
    share = kernels.duration_us[has_nodes].sum() / kernels.duration_us.sum() if len(kernels) else math.nan
    subject = f"Share of the time of Inductor's {prefix} kernels that has FX nodes"
    return rows.at_least(subject, _SHARE_WITH_NODES, share, "{:.1%}".format)


def _kernels_are_recorded(profiled: wb.Run, backend: str) -> Iterator[Row]:
    lost, launches = run_tables.launches_without_kernel(profiled.events[profiled.events.backend == backend])
    subject = f"Launches without a kernel under {backend}"
    yield rows.holds(subject, "0 of at least 1", f"{lost} of {launches}", launches and not lost)
    times_us = [run_tables.total(profiled, backend, "kernel_us")]
    times_us += profiled.timings[profiled.timings.backend == backend].kernel_us.tolist()
    yield rows.equal(f"Rows of {backend} that have a kernel_us", len(times_us), sum(t > 0 for t in times_us))


def _snapshot_has_a_history(profiled: wb.Run) -> Row:
    path = Path("eager.pickle")
    profiled.write_snapshot("eager", path)
    traces = pickle.loads(path.read_bytes())["device_traces"]
    allocations = sum(entry["action"] == "alloc" for trace in traces for entry in trace)
    return rows.at_least("Allocations in eager's snapshot", 1, allocations, str)
