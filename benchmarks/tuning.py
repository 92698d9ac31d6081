"""Tunes real models, and holds each recipe to its claim in fresh processes that don't import the workbench.

    python benchmarks/tuning.py [resnet gpt2 minilm gpt2-memory]

The model runs plain, under default torch.compile and under the recipe, in plain loops of about a second that
take turns. This is done in two ways at once: with separate processes for the three, and with all three in one
process. In that one, eager's page faults depend on what the other two have left in the heap. Peaks come from
the profiler's allocation events.
"""

from __future__ import annotations

import argparse
import contextlib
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
WAYS = ("eager", "default", "recipe")
TURNS, LOOP_S, MEMORY_SHARE = 12, 1.0, 0.6
EAGER_PROCESSES = 3  # Its page faults differ between equal processes.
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


def serve_loops(case: str, recipe: Path, ways: list[str]) -> None:
    """Reads the name of a way from each line of input, and answers with its time for a step, or its peak."""
    exec(recipe.read_text(), namespace := {})
    known = {"eager": lambda fn: fn, "default": torch.compile, "recipe": namespace["optimize"]}
    steps = {way: step_of(case, known[way]) for way in ways}

    def loop_s(way: str, calls: int) -> float:
        start_s = time.perf_counter()
        for _ in range(calls):
            steps[way][0]()
        return (time.perf_counter() - start_s) / calls

    calls = {way: loop_s(way, 3) and max(round(LOOP_S / loop_s(way, 2)), 3) for way in ways}
    assert "workbench" not in sys.modules
    for way in map(str.strip, sys.stdin):
        print(peak_bytes(*steps["recipe"]) if way == "peak" else loop_s(way, int(calls[way])), flush=True)


def start(folder: str, *arguments: str) -> subprocess.Popen[str]:
    environment = {"WORKBENCH_STORE": f"{folder}/runs", **os.environ, "TORCHINDUCTOR_CACHE_DIR": folder}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, __file__, *arguments], text=True, env=environment, **pipes)


def ask(process: subprocess.Popen[str], way: str) -> float:
    print(way, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def gains(case: str, recipe: str, folder: str) -> dict[str, dict[str, float]]:
    """How many times as fast the recipe is as each way, `apart` and `together`."""
    with contextlib.ExitStack() as stack:
        shared = stack.enter_context(start(folder, case, "--paste", recipe, "--ways", *WAYS))
        ask(shared, "eager")  # It has filled the cache for the others.

        def own(way: str) -> subprocess.Popen[str]:
            return stack.enter_context(start(folder, case, "--paste", recipe, "--ways", way))

        apart = {way: [own(way) for _ in range(EAGER_PROCESSES if way == "eager" else 1)] for way in WAYS}
        places = {"apart": apart, "together": {way: [shared] for way in WAYS}}
        turns = [
            {(p, way): ask(each[n % len(each)], way) for p in places for way, each in places[p].items()}
            for n in range(EAGER_PROCESSES + TURNS)
        ][EAGER_PROCESSES:]
    return {
        place: {way: statistics.median(t[place, way] / t[place, "recipe"] for t in turns) for way in WAYS}
        for place in places
    }


def is_met(case: str, over_default: list[float]) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        found = json.loads(start(folder, case, "--tune").communicate()[0].splitlines()[-1])
        Path(recipe := f"{folder}/recipe.py").write_text(found["recipe"])
        print(f"{found['recipe']}\n{case}: took {found['search_s']:.0f} s, claimed {found['claim']:.3f}×")
        if found["limit"] is not None:
            with start(folder, case, "--paste", recipe, "--ways", "recipe") as process:
                peak = ask(process, "peak")
            print(f"Its peak is {peak / 2**20:.1f} MiB, of {found['limit'] / 2**20:.1f} MiB.", flush=True)
            return peak <= found["limit"]
        measured = gains(case, recipe, folder)
    for place, gain in measured.items():
        against = f"{gain['eager']:.3f}× eager ({gain['eager'] / found['claim'] - 1:+.1%})"
        print(f"  {place}: {against}, {gain['default']:.3f}× default torch.compile", flush=True)
    gain = measured["apart"]
    over_default.append(gain["default"])
    return abs(gain["eager"] / found["claim"] - 1) <= MOST_DEVIATION and min(gain.values()) >= 1 - NOISE


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--tune", action="store_true", help="only tune, in this process")
    parser.add_argument("--paste", type=Path, help="only serve loops with this recipe, in this process")
    parser.add_argument("--ways", nargs="+", choices=WAYS)
    arguments = parser.parse_args()
    if arguments.tune:
        print(json.dumps(tuned(*arguments.cases)))
    elif arguments.paste:
        serve_loops(*arguments.cases, arguments.paste, arguments.ways)
    else:
        over_default: list[float] = []
        met = [is_met(case, over_default) for case in arguments.cases]
        if not all(met) or max(over_default, default=LEAST_OVER_DEFAULT) < LEAST_OVER_DEFAULT:
            sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
