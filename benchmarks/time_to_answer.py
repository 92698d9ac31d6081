"""Times a comparison of eager with Inductor, forward and backward, by the workbench and by ThunderFX's tools.

The model is a GPT-2 of width 256 with a vocabulary of 2,000, on 2 by 64 tokens. Each time is from a fresh
process with an empty Inductor cache, and the tools take turns. The times leave out importing torch,
transformers and Thunder, and building the model. They include importing the workbench and storing the run.

python benchmarks/time_to_answer.py peer [--rounds 3]    12 layers, against fx_report and run_benchmark
python benchmarks/time_to_answer.py depth [--rounds 3]   48 layers against 12
python benchmarks/time_to_answer.py families             when the first verdict comes, on other models
"""

from __future__ import annotations

import argparse
import compileall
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
from unittest import mock

OPTIONS: dict[str, dict[str, Any]] = {"subgraphs": {"split": "module", "end_to_end": False}, "defaults": {}}
MOST_OVER_THUNDERFX = {"subgraphs": 0.5, "defaults": 0.85}
FIRST_OVER_THUNDERFX, FIRST_OVER_OWN = 1 / 3, 0.5
FAMILIES = ("llama", "bert", "resnet")
MOST_OVER_12_LAYERS = 1.5


def build(layers: int, family: str = "gpt2") -> tuple[Any, dict[str, Any]]:
    import torch
    import torch._dynamo
    import transformers as hf

    torch.manual_seed(0)
    tokens = torch.randint(2000, (2, 64))
    if family == "resnet":
        config = hf.ResNetConfig(depths=[3, 3, 3], hidden_sizes=[32, 64, 128], layer_type="basic")
        images = {"pixel_values": torch.randn(4, 3, 64, 64), "labels": torch.randint(2, (4,))}
        return hf.ResNetForImageClassification(config).train(), images
    if family != "gpt2":
        widths = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "vocab_size": 2000}
        config = hf.AutoConfig.for_model(family, num_hidden_layers=layers, use_cache=False, **widths)
        kind = hf.AutoModelForMaskedLM if family == "bert" else hf.AutoModelForCausalLM
        return kind.from_config(config).train(), {"input_ids": tokens, "labels": tokens}
    sizes = {"n_layer": layers, "n_embd": 256, "n_head": 4, "vocab_size": 2000}
    config = hf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    return hf.GPT2LMHeadModel(config).train(), {"input_ids": tokens, "labels": tokens}


def thunderfx(model: Any, inputs: dict[str, Any]) -> dict[str, float]:
    import torch

    import workbench as wb

    wb.load_thunder()
    from thunder.dynamo import benchmark_utils as ways
    from thunder.dynamo.report import fx_report

    # run_benchmark repeats one backward pass, which donated buffers forbid.
    torch._functorch.config.donated_buffer = False  # noqa: SLF001
    start_s = time.perf_counter()
    for graph in fx_report(model)(**inputs).fx_graph_reports:
        for way in (ways.TorchEagerSpecification(), ways.TorchInductorSpecification()):
            _, forward, backward = graph.run_benchmark(way, ways.WallTime)
            assert forward.median > 0 and backward.median > 0
    return dict.fromkeys(("wait_s", "first_s"), time.perf_counter() - start_s)


def workbench(model: Any, inputs: dict[str, Any], options: dict[str, Any]) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as store:
        start_s = time.perf_counter()
        import workbench as wb
        from workbench.views import progress

        verdicts_s, lines = [], progress.verdict_lines

        def noting_verdicts(title: str, rows: Any) -> Any:
            if any(row.get("verdict") for row in rows):
                verdicts_s.append(time.perf_counter() - start_s)
            return lines(title, rows)

        with mock.patch.object(progress, "verdict_lines", noting_verdicts):  # The terminal prints these.
            run = wb.profile(model, (), inputs, backends=("eager", "inductor"), store=store, **options)
        wait_s = time.perf_counter() - start_s
        for table in (run.timings, run.totals):
            if table.empty or (table["status"] != "ok").any():
                sys.exit(f"Not everything was measured:\n{table.to_string()}")
        trace_s = run.compiles.query("scope == 'capture'")["compile_s"].sum()
        times = {"first_s": verdicts_s[0], "compile_s": run.totals["compile_s"].iloc[-1]}
    return {"wait_s": wait_s, **times, "trace_s": trace_s, "beyond_s": wait_s - trace_s}


def in_fresh_process(way: str, layers: int, family: str = "gpt2") -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps precompiled headers under the temporary folder, wherever its cache is.
        empty = {"TORCHINDUCTOR_CACHE_DIR": folder, "TMPDIR": folder}
        command = [sys.executable, __file__, way, "--layers", str(layers), "--family", family]
        child = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **empty})
    if child.returncode:
        sys.exit(child.stderr)
    times = json.loads(child.stdout.splitlines()[-1])
    print(
        f"{way}, {family}, {layers} layers:", ", ".join(f"{k} {v:.1f}" for k, v in times.items()), flush=True
    )
    return times


def in_turns(cases: list[tuple[str, int]], rounds: int) -> list[list[dict[str, float]]]:
    """Runs the cases in rotating order, and returns the times of each case in each round."""
    # Torch is installed with its bytecode. A checkout may have none, which would slow our import.
    compileall.compile_dir(Path(__file__).parent.parent / "workbench", quiet=1)
    times: dict[tuple[str, int], list[dict[str, float]]] = {case: [] for case in cases}
    for turn in range(rounds):
        for case in cases[turn % len(cases) :] + cases[: turn % len(cases)]:
            times[case].append(in_fresh_process(*case))
    return list(times.values())


def is_met(
    title: str, own: list[dict[str, float]], base: list[dict[str, float]], key: str, most: float
) -> bool:
    ratios = [a[key] / b[key] for a, b in zip(own, base, strict=True)]
    own_s, base_s = (statistics.median(times[key] for times in side) for side in (own, base))
    ratio = statistics.median(ratios)
    print(
        f"{title}: {own_s:.1f} s against {base_s:.1f} s, {ratio:.2f}× ({min(ratios):.2f}–{max(ratios):.2f}); "
        f"the target is {most:.2g}× in every round"
    )
    return max(ratios) <= most


def peer(rounds: int) -> bool:
    theirs, *ours = in_turns([(way, 12) for way in ("thunderfx", *OPTIONS)], rounds)
    met = [
        is_met(f"{way} against ThunderFX", own, theirs, "wait_s", MOST_OVER_THUNDERFX[way])
        for way, own in zip(OPTIONS, ours, strict=True)
    ]
    first = is_met(
        "The first verdict against ThunderFX's answer", ours[-1], theirs, "first_s", FIRST_OVER_THUNDERFX
    )
    return all(met) and first


def families(rounds: int) -> bool:
    """Makes one round, whatever `rounds` is."""
    times = [in_fresh_process("defaults", 12, family) for family in FAMILIES]
    shares = [each["first_s"] / each["wait_s"] for each in times]
    print("The first verdict comes after", ", ".join(f"{share:.0%}" for share in shares), "of the wait.")
    return max(shares) <= FIRST_OVER_OWN


def depth(rounds: int) -> bool:
    shallow, deep = in_turns([("subgraphs", 12), ("subgraphs", 48)], rounds)
    return is_met(
        "Time beyond Dynamo's trace, 48 layers against 12", deep, shallow, "beyond_s", MOST_OVER_12_LAYERS
    )


def main() -> None:
    questions: dict[str, Callable[[int], bool]] = {"peer": peer, "depth": depth, "families": families}
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=[*questions, "thunderfx", *OPTIONS])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=12, help="the depth, when one tool runs alone")
    parser.add_argument("--family", choices=["gpt2", *FAMILIES], default="gpt2")
    arguments = parser.parse_args()
    if arguments.what == "thunderfx":
        print(json.dumps(thunderfx(*build(arguments.layers))))
    elif arguments.what in OPTIONS:
        print(json.dumps(workbench(*build(arguments.layers, arguments.family), OPTIONS[arguments.what])))
    elif not questions[arguments.what](arguments.rounds):
        sys.exit("A target is missed.")


if __name__ == "__main__":
    main()
