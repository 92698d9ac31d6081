"""How much of the traced time of a GPT-2 block has an FX node, and does the diff by node add up?

python benchmarks/attribution.py [BACKENDS]
"""

from __future__ import annotations

import sys
import tempfile

import torch
import transformers
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import workbench as wb


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backends = sys.argv[1] if sys.argv[1:] else "eager,inductor"
    block = GPT2Block(transformers.GPT2Config(attn_implementation="sdpa"), 0).to(device).train()
    states = torch.randn(2, 128, 768, device=device, requires_grad=True)
    with tempfile.TemporaryDirectory() as store:
        run = wb.profile(block, (states,), backends=backends, end_to_end=False, store=store)
        work = run.events[run.events["kind"].isin(["op", "kernel"])]
        for (backend, phase), rows in work.groupby(["backend", "phase"], sort=False):
            share = rows.dropna(subset="nodes")["self_us"].sum() / rows["self_us"].sum()
            print(f"{backend:<10} {phase:<9} {share:6.1%} of operator and kernel time has a node")
        diff = run.diff()
        whole = diff.ops[
            diff.ops["kind"].isin(["op", "kernel"] if device == "cpu" else ["kernel", "memcpy", "memset"])
        ]
        print(f"the rows by node add up to {diff.nodes['delta_us'].sum():,.1f} µs")
        print(f"the whole difference is    {(whole['self_us_b'] - whole['self_us_a']).sum():,.1f} µs")


if __name__ == "__main__":
    main()
