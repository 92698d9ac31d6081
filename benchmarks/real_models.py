"""Profiles public checkpoints as a user would, and checks each run against measurements by plain torch.

A case fails on a crash, on any status but `ok`, on a model that is left changed, or if eager's time or peak
memory is far from that of a plain loop or of the profiler's allocation events. Each case runs in a fresh
process.

python -m benchmarks.real_models [CASE ...] [--backends eager,inductor] [--store FOLDER]
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf

import workbench as wb
from benchmarks.models import peak_bytes_of

MOST_TIME_FACTOR = 1.5
MOST_MEMORY_ERROR = 0.05
TEXTS = ["A profiler that shows a wrong number is worse than none at all.", "Compile it, then measure."]


@dataclass(frozen=True)
class Case:
    model: torch.nn.Module
    fn: Callable[..., Any]
    inputs: dict[str, Any]
    needs_backward: bool = False
    optimizer: torch.optim.Optimizer | None = None

    def step(self) -> None:
        output = self.fn(**self.inputs)
        if self.needs_backward:
            output.loss.backward()

    def tensors(self) -> list[torch.Tensor]:
        states = self.optimizer.state.values() if self.optimizer else ()
        held = [*self.model.state_dict().values(), *self.inputs.values()]
        return [t for t in (*held, *(v for s in states for v in s.values())) if isinstance(t, torch.Tensor)]


def tokens(name: str) -> dict[str, Any]:
    return dict(hf.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt"))


def bert() -> Case:
    """Training, with dropout and a padded batch."""
    model = hf.BertForMaskedLM.from_pretrained(name := "google-bert/bert-base-uncased").train()
    inputs = tokens(name)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return Case(model, model, {**inputs, "labels": labels}, needs_backward=True)


def vit() -> Case:
    """Inference."""
    torch.set_grad_enabled(False)
    model = hf.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
    return Case(model, model, {"pixel_values": torch.randn(1, 3, 224, 224)})


def t5() -> Case:
    """Training, with an encoder, a decoder and tied weights."""
    model = hf.T5ForConditionalGeneration.from_pretrained(name := "google-t5/t5-small").train()
    inputs = tokens(name)
    return Case(model, model, {**inputs, "labels": inputs["input_ids"][:, :6].clone()}, needs_backward=True)


def whisper() -> Case:
    """Training, on 30 seconds of sound."""
    model = hf.WhisperForConditionalGeneration.from_pretrained(name := "openai/whisper-tiny").train()
    processor = hf.AutoProcessor.from_pretrained(name)
    sound = processor(torch.randn(16_000 * 30).numpy() / 10, sampling_rate=16_000, return_tensors="pt")
    labels = processor.tokenizer(TEXTS[0], return_tensors="pt").input_ids
    return Case(model, model, {**sound, "labels": labels}, needs_backward=True)


def resnet() -> Case:
    """A training function, with batch norm's statistics and SGD's momentum."""
    model = hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def train(**batch: torch.Tensor) -> torch.Tensor:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    batch = {"pixel_values": torch.randn(4, 3, 128, 128), "labels": torch.randint(1000, (4,))}
    return Case(model, train, batch, optimizer=optimizer)


def generate() -> Case:
    """Eight greedy tokens from GPT-2, with its cache."""
    model = hf.GPT2LMHeadModel.from_pretrained(name := "openai-community/gpt2").eval()
    inputs = hf.AutoTokenizer.from_pretrained(name)(TEXTS[0], return_tensors="pt")
    settings = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    return Case(model, model.generate, {**inputs, **settings})


CASES = {case.__name__: case for case in (bert, vit, t5, whisper, resnet, generate)}


def plain_time_us(case: Case) -> float:
    times_us = []
    for _ in range(7):
        case.model.zero_grad()
        start_s = time.perf_counter()
        case.step()
        times_us.append((time.perf_counter() - start_s) * 1e6)
    return statistics.median(times_us)


def faults(run: wb.Run, time_factor: float, memory_error: float) -> Iterator[str]:
    for table in (run.totals, run.timings):
        yield from dict.fromkeys(f"{r.backend}: {r.error}" for r in table.itertuples() if r.status != "ok")
    yield from run.findings.query("severity == 'error'").message
    if not 1 / MOST_TIME_FACTOR <= time_factor <= MOST_TIME_FACTOR:
        yield "Eager's time is far from that of a plain loop."
    if not abs(memory_error) <= MOST_MEMORY_ERROR:
        yield "Eager's peak is far from the peak of the profiler's allocation events."


def is_sound(name: str, backends: str, store: str) -> bool:
    torch.manual_seed(0)
    case = CASES[name]()
    before = [tensor.clone() for tensor in case.tensors()]
    run = wb.profile(case.fn, (), case.inputs, backends=backends, name=name, store=store)
    after = case.tensors()
    is_unchanged = len(before) == len(after) and all(map(torch.equal, before, after))
    del before
    eager = run.totals.set_index("backend").loc["eager"]
    time_factor = eager.step_us / plain_time_us(case)
    case.model.zero_grad()
    memory_error = eager.peak_bytes / peak_bytes_of(case.step, case.tensors()) - 1
    run.to_html(f"{store}/{name}.html")
    print(
        f"{name}: {len(run.graphs)} graphs, {len(run.subgraphs)} subgraphs, {run.meta['duration_s']:.0f} s. "
        f"Checks: {', '.join(run.totals.check.fillna('none'))}. "
        f"Eager's time is {time_factor:.2f}× a plain loop's, and its peak is off by {memory_error:+.2%}.\n"
        f"  {run.meta['headline']}"
    )
    found = list(faults(run, time_factor, memory_error))
    if not is_unchanged:
        found.append("The model is left changed.")
    print("".join(f"  FAULT: {fault}\n" for fault in found), end="", flush=True)
    return not found


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all"
    )
    parser.add_argument("--backends", default="eager,inductor", help="the backends, which must include eager")
    parser.add_argument("--store", help="a folder in which to keep the runs and their reports")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        names, store = arguments.cases or list(CASES), arguments.store or scratch
        if len(names) == 1:
            sys.exit(not is_sound(names[0], arguments.backends, store))
        command = [sys.executable, "-m", __spec__.name, "--backends", arguments.backends, "--store", store]
        if failed := [name for name in names if subprocess.run([*command, name]).returncode]:
            sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
