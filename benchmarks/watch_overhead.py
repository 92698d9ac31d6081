"""How much watching slows a training step down, outside the window and inside it.

    python benchmarks/watch_overhead.py

One process alternates short blocks of plain steps and watched steps, in shuffled order, and the job times its
own steps. The model is a deep and narrow GPT, since the cost grows with the number of module calls.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Callable

import torch

from workbench.demo import VOCABULARY, SmallGPT
from workbench.options import Options
from workbench.record.statistics import paired_ratio
from workbench.watch.watcher import Watcher

ROUNDS, STEPS = 200, 8
_WINDOWS = {"plain": None, "outside the window": "1000:1003", "inside the window": "0:"}


def block_s(step: Callable[[], None], window: str | None) -> float:
    """Leaves out the first steps, in which the watcher meets the model and copies its sample."""
    watcher, times_s = Watcher(Options(steps=window, trace=False, memory=False)), []
    with contextlib.closing(watcher), watcher.watching() if window else contextlib.nullcontext():
        for _ in range(STEPS):
            start_s = time.perf_counter()
            step()
            times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s[4:])


def compare(title: str, is_compiled: bool) -> None:
    """The batch is the smallest with which a step takes 20 ms."""
    model = SmallGPT(layers=4, width=64)
    optimizer, call = torch.optim.AdamW(model.parameters()), model
    if is_compiled:
        call = torch.compile(model, dynamic=True)

    def step() -> None:
        call(tokens, tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    for batch in itertools.count(2):
        tokens = torch.randint(VOCABULARY, (batch, 32))
        if min(block_s(step, None) for _ in range(3)) >= 0.02:
            break
    times_s: dict[str, list[float]] = {name: [] for name in _WINDOWS}
    for _ in range(ROUNDS):
        for name in random.sample(list(_WINDOWS), len(_WINDOWS)):
            times_s[name].append(block_s(step, _WINDOWS[name]))
    plain_s = times_s.pop("plain")
    print(f"{title}, {1000 * statistics.median(plain_s):.1f} ms a step:")
    for name, watched_s in times_s.items():
        ratio = paired_ratio(watched_s, plain_s)
        print(f"  {name}: {ratio.value:.3f} ({ratio.low:.3f} to {ratio.high:.3f})", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    compare("Plain", False)
    compare("Compiled", True)
