"""Finds out which backends work on this machine, by running each on a small function."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.api.profiling import profile
from workbench.backends import cuda_graphs, registry
from workbench.compat.inductor import compilers
from workbench.record.schema import records


def _trial(x: Tensor) -> Tensor:
    return (x.sin() * x).sum()


def _usual_names() -> list[str]:
    """Returns the backends' names, except those that Dynamo registers for its own debugging."""
    hidden = set(compilers.registered_names()) - {"eager", "aot_eager", *torch.compiler.list_backends()}
    return [*(name for name in registry.names() if name not in hidden), f"eager{cuda_graphs.SUFFIX}"]


def try_backends(backends: str | None) -> tuple[Mapping[str, Any], list[dict[str, Any]]]:
    """Returns a description of the machine, and a row for each backend with its status and what it lacks."""
    names = list(registry.resolve(backends)) if backends else _usual_names()
    x = torch.ones(64, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)
    with tempfile.TemporaryDirectory() as store:
        quick: dict[str, Any] = {"trace": False, "memory": False, "end_to_end": False, "all_ranks": False}
        run = profile(_trial, (x,), backends=list(dict.fromkeys(["eager", *names])), store=store, **quick)
        timings, found = records(run.timings), records(run.findings)
    if not timings:
        why = " ".join(finding["message"] for finding in found)
        return run.meta, [{"backend": name, "status": "unavailable", "error": why} for name in names]
    without_graphs = [finding["message"] for finding in found if finding["code"] == "no-cuda-graphs"]
    rows = []
    for name in names:
        row = min((row for row in timings if row["backend"] == name), key=lambda row: row["status"] == "ok")
        lacks_cuda_graphs = any(message.startswith(f"{name} ") for message in without_graphs)
        note = "It runs without CUDA graphs." if lacks_cuda_graphs else ""
        rows.append({**row, "error": row["error"] or note})
    return run.meta, rows
