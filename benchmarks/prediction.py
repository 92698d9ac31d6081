"""Compares wb.estimate with the measured peak of an eager training step, and times it on Llama-7B.

python benchmarks/prediction.py
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time

import torch
import transformers
from models import FAMILIES, build, checkpoint_every_block, measured_peak_bytes
from trace_import import peak_bytes

import workbench as wb


def accuracy(store: str) -> None:
    errors = []
    for family in FAMILIES:
        model, inputs = build(family)
        for mode in ("plain", "checkpointed"):
            if mode == "checkpointed":
                checkpoint_every_block(model)
            predicted = wb.estimate(model, (), inputs, store=store).totals["peak_bytes"][0]
            measured = measured_peak_bytes(model, inputs)
            errors.append(abs(predicted / measured - 1))
            print(
                f"{family:<7} {mode:<13} measured {measured / 2**20:6.1f} MiB, "
                f"predicted {predicted / measured - 1:+.2%}"
            )
    print(f"mean error {statistics.mean(errors):.2%}, worst {max(errors):.2%}")


def llama_7b(store: str) -> None:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).to(torch.bfloat16)
    tokens, start_s = torch.randint(32000, (1, 2048)), time.perf_counter()
    run = wb.estimate(model, (tokens,), {"labels": tokens}, optimizer="adamw", store=store)
    print(f"Llama-7B with AdamW: {time.perf_counter() - start_s:.1f} s, peak {peak_bytes() / 1e6:.0f} MB.")
    print(run.meta["headline"])


def main() -> None:
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as store:
        if sys.argv[1:]:
            llama_7b(store)
        else:
            accuracy(store)
            subprocess.run([sys.executable, __file__, "llama"], check=True)


if __name__ == "__main__":
    main()
