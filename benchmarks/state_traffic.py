"""Counts the bytes that profiling a step with AdamW reads and writes, in multiples of the model's weights.

python benchmarks/state_traffic.py [BACKEND]

The files' bytes come from the operating system. A first, tiny profile keeps imports out of them.
"""

from __future__ import annotations

import sys
import tempfile

import psutil
import torch

import workbench as wb
from workbench.state import tensor_store


def profile(width: int, layers: int, backend: str) -> int:
    """Gives the bytes of the weights."""
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x: torch.Tensor) -> torch.Tensor:
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    with tempfile.TemporaryDirectory() as store:
        run = wb.profile(step, (torch.randn(16, width),), backends=("eager", backend), store=store)
        if {*run.timings["status"], *run.totals["status"]} != {"ok"}:
            sys.exit(f"Not everything was measured:\n{run.findings.to_string()}")
    return sum(weight.nbytes for weight in model.parameters())


def file_bytes() -> int:
    counters = psutil.Process().io_counters()
    return counters.read_chars + counters.write_chars


def main() -> None:
    backend = sys.argv[1] if sys.argv[1:] else "aot_eager"
    profile(8, 1, backend)
    files_before, copied_before = file_bytes(), tensor_store.traffic["copied"]
    weight_bytes = profile(4096, 4, backend)
    copied_bytes = tensor_store.traffic["copied"] - copied_before
    print(f"The weights take {weight_bytes / 2**20:.0f} MiB.")
    print(f"Read from and written to files: {(file_bytes() - files_before) / weight_bytes:.1f} times that")
    print(f"Copied within memory: {copied_bytes / weight_bytes:.1f} times that")


if __name__ == "__main__":
    main()
