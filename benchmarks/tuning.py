"""Tunes real models, and holds each recipe to its claim in a fresh process that doesn't import the workbench.

    python benchmarks/tuning.py [resnet gpt2 minilm gpt2-memory]

The fresh process has three copies of the model: plain, under default torch.compile, and under the recipe.
They take turns in plain loops of about a second. Peaks come from the profiler's allocation events.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

CASES = ("resnet", "gpt2", "minilm", "gpt2-memory")
TURNS, LOOP_S, MEMORY_SHARE = 12, 1.0, 0.6
MOST_DEVIATION, LEAST_OVER_DEFAULT, NOISE = 0.05, 1.15, 0.02


def build(case: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    torch.manual_seed(0)
    if case == "resnet":
        model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        return model.eval(), {"pixel_values": torch.randn(2, 3, 224, 224)}
    if case == "minilm":
        model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        return model.eval(), {"input_ids": torch.randint(30_000, (8, 64))}
    config = transformers.GPT2Config(
        n_layer=6, n_embd=256, n_head=4, vocab_size=2000, n_positions=128, use_cache=False
    )
    tokens = torch.randint(2000, (4, 128))
    return transformers.GPT2LMHeadModel(config).train(), {"input_ids": tokens, "labels": tokens}


def step_of(case: str, optimize: Callable[[Any], Any]) -> tuple[Callable[[], None], int]:
    """Gives the step, and the bytes of its weights and inputs."""
    model, inputs = build(case)
    tensors = {*model.parameters(), *model.buffers(), *inputs.values()}
    fn = optimize(model)

    def step() -> None:
        with torch.set_grad_enabled(model.training):
            output = fn(**inputs)
        if model.training:
            output.loss.backward()
            model.zero_grad()

    return step, sum(tensor.nbytes for tensor in tensors)


def peak_bytes(step: Callable[[], None], resident_bytes: int) -> int:
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return resident_bytes + max(itertools.accumulate(changes))


def tuned(case: str) -> dict[str, Any]:
    import workbench as wb

    limit = int(MEMORY_SHARE * peak_bytes(*step_of(case, lambda fn: fn))) if case.endswith("memory") else None
    model, inputs = build(case)
    run = wb.tune(model, (), inputs, memory_limit=limit, store=os.environ.get("WORKBENCH_STORE"))
    rows = run.totals.set_index("backend")
    print(rows[["ratio", "peak_bytes", "compile_s", "dropped"]].to_string(), file=sys.stderr)
    claim = 1 / rows.loc[run.meta["tune"]["winner"], "ratio"]
    return {"recipe": run.recipe, "claim": claim, "limit": limit, "search_s": run.meta["duration_s"]}


def pasted(case: str, recipe: str) -> dict[str, Any]:
    exec(recipe, namespace := {})
    ways = {"eager": lambda fn: fn, "default": torch.compile, "recipe": namespace["optimize"]}
    if case.endswith("memory"):
        del ways["default"]
    steps = {name: step_of(case, optimize) for name, optimize in ways.items()}

    def loop_s(name: str, calls: int) -> float:
        start_s = time.perf_counter()
        for _ in range(calls):
            steps[name][0]()
        return (time.perf_counter() - start_s) / calls

    for name in steps:
        loop_s(name, 3)
    calls = max(round(LOOP_S / loop_s("eager", 2)), 3)
    turns = [{name: loop_s(name, calls) for name in steps} for _ in range(TURNS)]
    assert "workbench" not in sys.modules
    gains = {name: statistics.median(turn[name] / turn["recipe"] for turn in turns) for name in steps}
    return {**gains, "peak": peak_bytes(*steps["recipe"])}


def in_fresh_process(*arguments: str, folder: str) -> dict[str, Any]:
    environment = {"WORKBENCH_STORE": f"{folder}/runs", **os.environ, "TORCHINDUCTOR_CACHE_DIR": folder}
    command = [sys.executable, __file__, *arguments]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=True)
    return json.loads(child.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--tune", action="store_true", help="only tune, in this process")
    parser.add_argument("--paste", type=Path, help="only time this recipe, in this process")
    arguments = parser.parse_args()
    if arguments.tune or arguments.paste:
        (case,) = arguments.cases
        return print(json.dumps(tuned(case) if arguments.tune else pasted(case, arguments.paste.read_text())))
    met, over_default = [], []
    for case in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            found = in_fresh_process(case, "--tune", folder=folder)
            (recipe := Path(folder, "recipe.py")).write_text(found["recipe"])
            plain = in_fresh_process(case, "--paste", str(recipe), folder=folder)
        deviation = plain["eager"] / found["claim"] - 1
        print(f"{found['recipe']}\n{case}, searched for {found['search_s']:.0f} s:", end=" ")
        print(f"claimed {found['claim']:.3f}×, in a plain loop {plain['eager']:.3f}× ({deviation:+.1%})")
        if found["limit"] is None:
            print(f"The recipe is {plain['default']:.3f}× as fast as default torch.compile.", flush=True)
            met += [abs(deviation) <= MOST_DEVIATION, min(plain["eager"], plain["default"]) >= 1 - NOISE]
            over_default.append(plain["default"])
        else:
            print(f"Its peak is {plain['peak'] / 2**20:.1f} MiB, of {found['limit'] / 2**20:.1f} MiB.")
            met.append(plain["peak"] <= found["limit"])
    if not all(met) or max(over_default, default=LEAST_OVER_DEFAULT) < LEAST_OVER_DEFAULT:
        sys.exit("A target is missed.")
    return None


if __name__ == "__main__":
    main()
