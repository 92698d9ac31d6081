"""Checks wb.max_batch against plain real steps: its batch must fit, and one that is 5% larger must not.

The peaks come from the profiler's allocation events. The models have their usual sizes and random weights.

python benchmarks/max_batch.py [CASE ...]
"""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from models import peak_bytes_of

from workbench.api.max_batch import max_batch


@dataclass(frozen=True)
class Case:
    model: torch.nn.Module
    make_args: Callable[[int], dict[str, torch.Tensor]]
    limits_mib: tuple[int, ...]
    optimizer: Callable[..., torch.optim.Optimizer] | None = None


def images(batch: int, size: int = 224) -> dict[str, torch.Tensor]:
    return {"pixel_values": torch.randn(batch, 3, size, size), "labels": torch.randint(1000, (batch,))}


def text(batch: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(30000, (batch, 64))
    return {"input_ids": tokens, "labels": tokens}


def gpt2() -> Case:
    """Training with AdamW, on 64 tokens."""
    return Case(hf.GPT2LMHeadModel(hf.GPT2Config()).train(), text, (2560, 3072, 4096), torch.optim.AdamW)


def resnet() -> Case:
    """ResNet-50, training with SGD and momentum, on images of 224 by 224."""
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)).train()
    return Case(model, images, (512, 1024, 2048), functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9))


def small_resnet() -> Case:
    """The same on images of 32 by 32, whose last convolutions have inputs smaller than their kernels."""
    case = resnet()
    return Case(case.model, functools.partial(images, size=32), (384, 512, 1024), case.optimizer)


def vit() -> Case:
    """ViT-Base in inference."""
    model = hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)).eval()
    return Case(model, images, (384, 448, 576))


CASES = {case.__name__: case for case in (gpt2, resnet, small_resnet, vit)}


def check(name: str) -> bool:
    case = CASES[name]()
    optimizer = case.optimizer(case.model.parameters()) if case.optimizer else None

    def step(inputs: dict[str, Any]) -> None:
        output = case.model(**inputs)
        if optimizer:
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    def peak_mib(batch: int) -> float:
        inputs, states = case.make_args(batch), optimizer.state.values() if optimizer else ()
        held = [*case.model.parameters(), *case.model.buffers(), *inputs.values()]
        return peak_bytes_of(lambda: step(inputs), held + [t for s in states for t in s.values()]) / 2**20

    results = []
    with torch.set_grad_enabled(optimizer is not None):
        step(case.make_args(2))  # The first step creates the optimizer's state.
        for limit_mib in case.limits_mib:
            start_s = time.perf_counter()
            batch = max_batch(case.model, case.make_args, f"{limit_mib}MiB", optimizer=case.optimizer)
            search_s, larger = time.perf_counter() - start_s, math.ceil(batch * 1.05)
            own_mib, larger_mib = peak_mib(batch), peak_mib(larger)
            results.append(own_mib <= limit_mib < larger_mib)
            print(
                f"{name:<12} limit {limit_mib:4} MiB: batch {batch:3} peaks at {own_mib:6.1f} MiB, and "
                f"{larger:3} at {larger_mib:6.1f} MiB; found in {search_s:.0f} s"
                + ("" if results[-1] else "  WRONG"),
                flush=True,
            )
    return all(results)


def main() -> None:
    hf.logging.set_verbosity_error()
    if wrong := [name for name in sys.argv[1:] or CASES if not check(name)]:
        sys.exit(f"Wrong: {', '.join(wrong)}.")


if __name__ == "__main__":
    main()
