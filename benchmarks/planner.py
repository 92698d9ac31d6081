"""Times the checkpoint planner's solver, and compares its plans with checkpointing every block.

Each plan runs as `plan.apply(model)` and as its pasted source. With `compiled`, it runs both under aot_eager
and Inductor instead, on smaller models.

python benchmarks/planner.py [compiled [FAMILY ...]]
"""

from __future__ import annotations

import copy
import random
import re
import sys
import time
from typing import Any

import torch
import transformers as hf
from models import build, checkpoint_every_block, measured_peak_bytes
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from workbench.planning.chain import Chain, Stage
from workbench.planning.rotor import Solution


def solve() -> None:
    draw = random.Random(0).randint
    sizes = [(draw(1, 50), draw(50, 300)) for _ in range(100)]
    chain = Chain([Stage(draw(1, 99), 1, out, kept, kept, 2 * out, kept + out) for out, kept in sizes])
    start_s = time.perf_counter()
    schedule = Solution(chain, chain.cost(chain.plain()).peak_bytes // 8, 500).schedule(500)
    print(f"100 stages at 500 slots: {time.perf_counter() - start_s:.2f} s, {len(schedule or ())} entries")


def outcome(model: Any, inputs: dict[str, Any]) -> tuple[list[torch.Tensor], int, int]:
    """Runs a step, and returns its gradients and buffers, its peak, and the FLOPs of its matrix products."""
    start = copy.deepcopy(model.state_dict())
    with FlopCounterMode(display=False) as counter:
        model(**inputs).loss.backward()
    model.load_state_dict(start)
    torch.manual_seed(0)
    peak_bytes = measured_peak_bytes(model, inputs)
    results = [tensor.clone() for tensor in (*(p.grad for p in model.parameters()), *model.buffers())]
    model.load_state_dict(start)
    model.zero_grad()
    return results, peak_bytes, counter.get_total_flops()


def compare(name: str, model: Any, inputs: dict[str, Any]) -> None:
    expected, plain_bytes, plain_flops = outcome(model, inputs)
    checkpoint_every_block(everything := copy.deepcopy(model))
    _, least_bytes, most_flops = outcome(everything, inputs)
    print(
        f"{name}: plain {plain_bytes / 2**20:.0f} MiB; all checkpointed {least_bytes / 2**20:.0f} MiB, "
        f"with {most_flops / plain_flops - 1:.1%} more FLOPs"
    )
    for share in (0.25, 0.75):
        limit = int(least_bytes + share * (plain_bytes - least_bytes))
        start_s = time.perf_counter()
        plan = wb.plan_checkpoints(model, (), inputs, memory_limit=limit)
        planning_s = time.perf_counter() - start_s
        print(f"  limit {limit / 2**20:.0f} MiB: {len(plan.stages)} stages, planned in {planning_s:.0f} s")
        for label, planned, predicted in (
            ("applied", plan.apply(model), f"{plan.peak_bytes / 2**20:.0f} MiB"),
            ("pasted", pasted(plan.source, model), re.findall(r"[\d.]+ MiB", plan.source)[0]),
        ):
            results, peak_bytes, flops = outcome(planned, inputs)
            print(
                f"    {label}: predicted {predicted}, measured {peak_bytes / 2**20:.0f} MiB; "
                f"{flops / plain_flops - 1:.1%} more FLOPs; gradients and buffers differ by "
                f"{largest_difference(results, expected):g}",
                flush=True,
            )


def pasted(source: str, model: Any) -> Any:
    exec(source, {"model": (model := copy.deepcopy(model))})
    return model


def largest_difference(results: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    return max(float((a - b).abs().max()) for a, b in zip(results, expected, strict=True))


def compare_compiled(family: str) -> None:
    model, inputs = build(family)
    model.loss_type = "ForCausalLM"  # Otherwise GPT-2 logs a warning, which is a graph break.
    plain_bytes = measured_peak_bytes(model, inputs)
    limit = int((0.85 if family == "resnet" else 0.7) * plain_bytes)
    plan = wb.plan_checkpoints(model, (), inputs, memory_limit=limit)
    print(f"{family}: eager {plain_bytes / 2**20:.0f} MiB, limit {limit / 2**20:.0f} MiB")
    variants = {"plain": model, "applied": plan.apply(model), "pasted": pasted(plan.source, model)}
    for backend in ("aot_eager", "inductor"):
        expected: list[torch.Tensor] = []
        for label, each in variants.items():
            torch.compiler.reset()
            start = copy.deepcopy(each.state_dict())
            compiled = torch.compile(each, backend=backend, fullgraph=True)
            compiled(**inputs).loss.backward()
            each.load_state_dict(start)
            torch.manual_seed(0)
            peak_bytes = measured_peak_bytes(compiled, inputs)
            results = [tensor.clone() for tensor in (*(p.grad for p in each.parameters()), *each.buffers())]
            each.load_state_dict(start)
            expected = expected or results
            print(
                f"  {backend} {label}: {peak_bytes / 2**20:.0f} MiB; gradients and buffers differ from "
                f"plain's by {largest_difference(results, expected):g}",
                flush=True,
            )


def main() -> None:
    hf.logging.set_verbosity_error()
    if sys.argv[1:2] == ["compiled"]:
        for family in sys.argv[2:] or ("gpt2", "llama", "resnet"):
            compare_compiled(family)
        return
    solve()
    tokens = torch.randint(50257, (2, 256))
    gpt2 = hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    compare("GPT-2", gpt2.train(), {"input_ids": tokens, "labels": tokens})
    resnet = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    compare(
        "ResNet-50", resnet.train(), {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.arange(8)}
    )


if __name__ == "__main__":
    main()
