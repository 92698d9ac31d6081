"""Compares the time of capture alone with the first call of torch.compile(backend="eager").

The model is a 12-layer GPT-2. Each time is from a fresh process, and the three modes take turns. The times
leave out importing torch, transformers and Dynamo, and building the model. They include importing the
workbench and storing the run.

python benchmarks/capture_overhead.py [--rounds 5] [--inference]
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODES = ("compile", "capture", "profile")
MOST_RATIO = 1.25


def first_call(mode: str, inference: bool) -> dict[str, float]:
    import torch
    import torch._dynamo
    import transformers

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=12)).train(not inference)
    tokens = torch.randint(model.config.vocab_size, (1, 128))
    inputs = {"input_ids": tokens} if inference else {"input_ids": tokens, "labels": tokens}

    def step(fn: torch.nn.Module) -> None:
        output = fn(**inputs)
        if not inference:
            output.loss.backward()

    with tempfile.TemporaryDirectory() as store, torch.no_grad() if inference else contextlib.nullcontext():
        start_s, start_cpu_s, import_s = time.perf_counter(), time.process_time(), 0.0
        if mode == "compile":
            step(torch.compile(model, backend="eager"))
        else:
            import workbench as wb
            import workbench.api

            import_s = time.perf_counter() - start_s
            if mode == "profile":
                run = wb.profile(model, (), inputs, backends=(), store=store)
            else:
                with wb.capture(backends=(), store=store) as recording:
                    step(model)
                run = recording.run
        times = {"wall": time.perf_counter() - start_s, "cpu": time.process_time() - start_cpu_s}
        times["wall without imports"] = times["wall"] - import_s
        if mode != "compile" and run.graphs.empty:
            sys.exit(f"Nothing was captured:\n{run.findings.to_string()}")
    return times


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--inference", action="store_true", help="a forward pass, in place of a training step"
    )
    parser.add_argument("--mode", choices=MODES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.mode:
        print(json.dumps(first_call(arguments.mode, arguments.inference)))
        return
    # Torch is installed with its bytecode. A checkout may have none, which would slow our import.
    compileall.compile_dir(Path(__file__).parent.parent / "workbench", quiet=1)
    times: dict[str, list[dict[str, float]]] = {mode: [] for mode in MODES}
    for turn in range(arguments.rounds):
        for mode in MODES[turn % 3 :] + MODES[: turn % 3]:
            command = [sys.executable, __file__, "--mode", mode, *["--inference"] * arguments.inference]
            child = subprocess.run(command, capture_output=True, text=True)
            if child.returncode:
                sys.exit(child.stderr)
            times[mode].append(json.loads(child.stdout.splitlines()[-1]))
    medians = {}
    for mode in MODES:
        for clock in times[mode][0]:
            ratios = [
                own[clock] / base[clock] for own, base in zip(times[mode], times["compile"], strict=True)
            ]
            medians[mode, clock] = statistics.median(ratios)
            print(
                f"{mode:<8} {clock:<22} {statistics.median(own[clock] for own in times[mode]):6.2f} s  "
                f"{medians[mode, clock]:.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
            )
    if medians["capture", "wall"] > MOST_RATIO:
        sys.exit(f"capture takes more than {MOST_RATIO} times as long.")


if __name__ == "__main__":
    main()
