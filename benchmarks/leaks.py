"""Compares how much a process grows over fifty captures, and over fifty plain compiles with resets.

    python benchmarks/leaks.py

Each capture or compile gets a new model with a graph break and 12 MiB of weights. The script needs Linux,
where it reads the resident memory.
"""

from __future__ import annotations

import gc
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import workbench as wb
from workbench.demo import Block

WARM_UP, CAPTURES = 10, 50


class BlockWithBreak(Block):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.attention(x)
        print(end="")
        return self.mlp(x).sum()


def once(tool: str, store: str) -> None:
    model, x = BlockWithBreak(512, 4), torch.randn(1, 8, 512)
    if tool == "capture":
        with wb.capture(backends=("eager",), store=store):
            model(x).backward()
    else:
        torch.compile(model, backend="eager")(x).backward()
        torch.compiler.reset()


def resident_mib(tool: str, store: str, times: int) -> float:
    for _ in range(times):
        once(tool, store)
        gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main() -> None:
    if len(sys.argv) == 1:
        for tool in ("capture", "torch.compile"):
            subprocess.run([sys.executable, __file__, tool], check=True, stderr=subprocess.DEVNULL)
        return
    with tempfile.TemporaryDirectory() as store:
        before, after = (resident_mib(sys.argv[1], store, times) for times in (WARM_UP, CAPTURES))
    print(f"{sys.argv[1]}: {before:.0f} MiB to {after:.0f} MiB, {(after - before) / CAPTURES:+.2f} MiB each")


if __name__ == "__main__":
    main()
