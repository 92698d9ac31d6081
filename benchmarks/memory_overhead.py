"""Compares the peak memory of a GPT-2 training step with and without profiling, each in a fresh process.

python benchmarks/memory_overhead.py
"""

from __future__ import annotations

import resource
import subprocess
import sys
import tempfile

MODES = ("plain", "profile", "capture")


def run_step(mode: str) -> None:
    import torch
    import transformers

    import workbench as wb

    model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").train()
    tokens = torch.randint(model.config.vocab_size, (1, 256))
    if mode == "plain":
        model(tokens, labels=tokens).loss.backward()
        return
    with tempfile.TemporaryDirectory() as store:
        options = {"backends": ("eager", "aot_eager"), "store": store}
        if mode == "profile":
            run = wb.profile(model, (tokens,), {"labels": tokens}, **options)
        else:
            with wb.capture(**options) as recording:
                model(tokens, labels=tokens).loss.backward()
            run = recording.run
        if {*run.timings["status"], *run.totals["status"]} != {"ok"}:
            sys.exit(f"Not everything was measured:\n{run.findings.to_string()}")


def main() -> None:
    if len(sys.argv) > 1:
        run_step(sys.argv[1])
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        return
    peaks = {}
    for mode in MODES:
        child = subprocess.run(
            [sys.executable, __file__, mode], stdout=subprocess.PIPE, text=True, check=True
        )
        peaks[mode] = int(child.stdout.split()[-1])
        print(f"{mode:<8} {peaks[mode] / 2**20:6.0f} MiB peak resident, {peaks[mode] / peaks['plain']:.2f}×")


if __name__ == "__main__":
    main()
