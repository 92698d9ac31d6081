"""Compares wb.estimate(world_size=2) with two real gloo ranks, and times it on Llama-7B for many ranks.

python benchmarks/sharded_prediction.py [accuracy | cost]
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.checkpoint import checkpoint

import workbench as wb

STRATEGIES = ("ddp", "fsdp", "fsdp-no-reshard")
BLOCKS = {
    "mlp": "Sequential",
    "gpt2": "GPT2Block",
    "llama": "LlamaDecoderLayer",
    "t5": "T5Block",
    "resnet": "ResNetBottleNeckLayer",
}
COLLECTIVES = (
    "all_gather_single",
    "all_gather_into_tensor",
    "reduce_scatter_single",
    "reduce_scatter_tensor",
)


class Mlp(nn.Module):
    """Its head is tied to its embedding, and its odd width doesn't divide evenly among the ranks."""

    def __init__(self, width: int, reentrant: bool | None = None) -> None:
        super().__init__()
        self.reentrant = reentrant
        self.embedding, self.head = nn.Embedding(301, width), nn.Linear(width, 301, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))
            for _ in range(4)
        )

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        x = self.embedding(input_ids)
        for block in self.blocks:
            x = x + (
                block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
            )
        return {"loss": nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())}


@dataclass
class Case:
    """A case's name lists a family, `few` or `many` tokens or pixels, and options: "gpt2 few frozen"."""

    model: nn.Module
    block: str
    """The name of the class that FSDP is applied to."""
    inputs: dict[str, torch.Tensor]
    words: list[str]

    @classmethod
    def of(cls, name: str) -> Case:
        family, *words = name.split()
        torch.manual_seed(0)
        tokens = torch.randint(300, (4, 128) if "many" in words else (1, 8))
        inputs = {"input_ids": tokens, "labels": tokens}
        if family == "mlp":
            model = Mlp(255, "reentrant" in words if "checkpointed" in words else None)
        else:
            from models import build, checkpoint_every_block

            model, own_inputs = build(family)
            if family == "resnet":
                side = 160 if "many" in words else 32
                inputs = {**own_inputs, "pixel_values": torch.randn(4, 3, side, side)}
            if "checkpointed" in words:
                checkpoint_every_block(model)
        case = cls(model.train("forward" not in words), BLOCKS[family], inputs, words)
        if "frozen" in words:
            case.blocks(model)[1].requires_grad_(False)
            next(case.blocks(model)[2].parameters()).requires_grad_(False)
        return case

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return [module for module in model.modules() if type(module).__name__ == self.block]

    def passes(self, model: nn.Module) -> Any:
        for _ in range(2 if "accumulating" in self.words else 1):
            with torch.set_grad_enabled("forward" not in self.words):
                output = model(**self.inputs)
            if "forward" not in self.words:
                output["loss"].backward()
        return output

    def predicted_peaks(self, store: str) -> dict[str, float]:
        optimizer = "adamw" if "adamw" in self.words else None
        run = wb.estimate(lambda: self.passes(self.model), optimizer=optimizer, world_size=2, store=store)
        return dict(zip(run.totals["backend"], run.totals["peak_bytes"], strict=True))

    def measured_peak_bytes(self, strategy: str) -> int:
        """Measures a step after warming up. Under DDP it is the third, when the buckets are final."""
        model, bucket_bytes = copy.deepcopy(self.model), 0
        if strategy == "ddp":
            with _levels() as levels:
                model = nn.parallel.DistributedDataParallel(model, init_sync=False)
            bucket_bytes = levels[-1]
        else:
            settings = {} if strategy == "fsdp" else {"reshard_after_forward": False}
            for unit in (*self.blocks(model), model):
                fully_shard(unit, mesh=init_device_mesh("cpu", (2,)), **settings)
        optimizer = torch.optim.AdamW(model.parameters())

        def step() -> None:
            output = self.passes(model)
            if "adamw" in self.words:
                optimizer.step()
            del output
            optimizer.zero_grad()
            for module in model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

        for _ in range(2 if strategy == "ddp" else 1):
            step()
        state = [tensor for values in optimizer.state.values() for tensor in values.values()]
        tensors = (*model.parameters(), *model.buffers(), *self.inputs.values(), *state)
        storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors]
        return bucket_bytes + sum({s.data_ptr(): s.nbytes() for s in storages}.values()) + _added_bytes(step)


def _added_bytes(step: Callable[[], None]) -> int:
    """Returns the step's peak. The step frees all it allocates, so it is repeated if a free was missed."""
    for _ in range(10):
        with _levels() as levels:
            step()
        dist.all_reduce(missed := torch.tensor(abs(levels[-1])))
        if not missed:
            return max(levels)
    raise RuntimeError(f"The profiler saw no free for {missed} bytes.")


@contextlib.contextmanager
def _levels() -> Iterator[list[int]]:
    levels: list[int] = []
    with torch.profiler.profile(profile_memory=True) as profiler:
        yield levels
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    levels += itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda event: event.start_ns()))


def _run_and_hold(collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Keeps the work alive until gloo's thread has released it. The profiler misses that thread's frees."""
    work = collective(*args, **{**kwargs, "async_op": True})
    work.wait()
    time.sleep(0.005)


def run_rank(rank: int, folder: str, names: Sequence[str]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/group", rank=rank, world_size=2)
    waiting = {n: functools.partial(_run_and_hold, getattr(dist, n)) for n in COLLECTIVES if hasattr(dist, n)}
    with mock.patch.multiple(dist, **waiting):
        cases = ((name, Case.of(name)) for name in names)
        peaks = {name: {s: case.measured_peak_bytes(s) for s in STRATEGIES} for name, case in cases}
    Path(folder, f"{rank}.json").write_text(json.dumps(peaks))
    dist.barrier()
    dist.destroy_process_group()


def compare(names: Sequence[str], folder: str, timeout_s: float) -> list[tuple[str, str, int, float]]:
    """Returns rows of case, strategy, the greater of the two ranks' peaks, and the estimate's error."""
    with contextlib.ExitStack() as stack:
        log, ranks = stack.enter_context(Path(folder, "log").open("w")), []
        for rank in range(2):
            command = [sys.executable, __file__, "rank", str(rank), folder, *names]
            ranks.append(
                subprocess.Popen(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"}, stderr=log)
            )
            stack.callback(ranks[-1].kill)
        predicted = {name: Case.of(name).predicted_peaks(f"{folder}/store") for name in names}
        if any(process.wait(timeout_s) for process in ranks):
            raise RuntimeError(Path(folder, "log").read_text()[-4000:])
    peaks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]
    return [
        (
            name,
            strategy,
            measured := max(p[name][strategy] for p in peaks),
            predicted[name][strategy] / measured - 1,
        )
        for name in names
        for strategy in STRATEGIES
    ]


def accuracy(folder: str) -> None:
    variants = ["few", "many", "few adamw", "many adamw", "many checkpointed", "few frozen", "few forward"]
    names = [f"{family} {variant}" for family in ("mlp", "gpt2", "llama") for variant in variants]
    names += ["mlp many checkpointed reentrant", "mlp few accumulating adamw"]
    names += [f"{family} {size}" for family in ("t5", "resnet") for size in ("few", "many")]
    rows = compare(names, folder, timeout_s=1800)
    for name, group in itertools.groupby(rows, lambda row: row[0]):
        print(f"{name:<32}", *(f"{s} {peak / 2**20:6.1f} MiB {error:+.2%}  " for _, s, peak, error in group))
    errors = [abs(row[-1]) for row in rows]
    print(f"mean error {sum(errors) / len(errors):.2%}, worst {max(errors):.2%}")


def cost(folder: str) -> None:
    import transformers

    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig()).to(torch.bfloat16)
    tokens = torch.randint(32000, (1, 2048))
    for world_size in (1, 1, 8, 4096):  # The first also pays for imports.
        start_s = time.process_time()
        run = wb.estimate(model, (tokens,), {"labels": tokens}, "adamw", world_size=world_size, store=folder)
        print(f"{time.process_time() - start_s:.1f} s of CPU time.", run.meta["headline"])


def main() -> None:
    if sys.argv[1:2] == ["rank"]:
        return run_rank(int(sys.argv[2]), sys.argv[3], sys.argv[4:])
    for part in (accuracy, cost):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                part(folder)
    return None


if __name__ == "__main__":
    main()
