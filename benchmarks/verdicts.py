"""Counts the right verdicts of the workbench and of torch.utils.benchmark, on a noisy machine.

Each trial compares a baseline with an identical backend, and with one that does 5% more work. Meanwhile
another process keeps a core busy on and off. Both tools get about a second for each comparison.

    python benchmarks/verdicts.py [--trials 40] [--threads 1]
"""

from __future__ import annotations

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import benchmark

import workbench as wb
from workbench.measure import paired

REPEATS = 20
CASES = {"identical": REPEATS, "5% slower": REPEATS + 1}


def busy_on_and_off() -> None:
    spells = random.Random(0)
    memory = bytearray(64 * 2**20)
    while True:
        end = time.monotonic() + spells.uniform(0.1, 1.0)
        while time.monotonic() < end:
            bytes(memory)
        time.sleep(spells.uniform(0.1, 1.0))


def layer(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return (x @ weight).tanh()


def repeated(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        for _ in range(count - 1):
            fn(*inputs)
        return fn(*inputs)

    return run


def workbench_verdict(inputs: Sequence[torch.Tensor], count: int, store: str) -> tuple[str, float]:
    """Returns the verdict of a real profile, and the seconds that its rounds took."""
    run_rounds, spent_s = paired.run_rounds, []

    def timed_rounds(*args: Any, **kwargs: Any) -> paired.Rounds:
        start_s = time.perf_counter()
        rounds = run_rounds(*args, **kwargs)
        spent_s.append(time.perf_counter() - start_s)
        return rounds

    backends = {"a": lambda gm: repeated(gm.forward, REPEATS), "b": lambda gm: repeated(gm.forward, count)}
    paired.run_rounds = timed_rounds
    try:
        run = wb.profile(layer, inputs, backends=backends, end_to_end=False, store=store)
    finally:
        paired.run_rounds = run_rounds
    return str(run.timings["verdict"].iloc[1]), sum(spent_s)


def peer_verdict(inputs: Sequence[torch.Tensor], count: int, store: str) -> tuple[str, float]:
    """torch.utils.benchmark gives no verdict, so its medians are judged by the same 2% threshold."""
    start_s = time.perf_counter()
    a, b = (
        benchmark.Timer(
            "fn(*inputs)",
            globals={"fn": repeated(layer, n), "inputs": inputs},
            num_threads=torch.get_num_threads(),
        )
        .blocked_autorange(min_run_time=0.5)
        .median
        for n in (REPEATS, count)
    )
    verdict = "slower" if b / a > 1.02 else "faster" if a / b > 1.02 else "same"
    return verdict, time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trials", type=int, default=40)
    parser.add_argument(
        "--threads", type=int, default=1, help="torch's threads; 1 leaves the other core alone"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    inputs = torch.randn(64, 256), torch.randn(256, 256)
    tools = {"workbench": workbench_verdict, "torch.utils.benchmark": peer_verdict}
    results: dict[tuple[str, str], list[tuple[str, float]]] = {}

    neighbour = multiprocessing.Process(target=busy_on_and_off, daemon=True)
    neighbour.start()
    try:
        with tempfile.TemporaryDirectory() as store:
            for _ in range(arguments.trials):
                for case, count in CASES.items():
                    for tool, verdict_of in tools.items():
                        results.setdefault((case, tool), []).append(verdict_of(inputs, count, store))
    finally:
        neighbour.terminate()

    print(f"{'case':<11}{'tool':<23}{'faster':>7}{'slower':>7}{'same':>7}{'unclear':>8}  median s  longest s")
    for (case, tool), trials in results.items():
        counts, seconds = Counter(verdict for verdict, _ in trials), [spent_s for _, spent_s in trials]
        print(
            f"{case:<11}{tool:<23}{counts['faster']:>7}{counts['slower']:>7}{counts['same']:>7}"
            f"{counts['unclear']:>8}{statistics.median(seconds):>10.2f}{max(seconds):>11.2f}"
        )


if __name__ == "__main__":
    main()
