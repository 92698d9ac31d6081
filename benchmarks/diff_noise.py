"""How often does a diff rank a change where there is none, and how often does it rank a planted one first?

python benchmarks/diff_noise.py [TRIALS] [STORE]

Each trial profiles a 12-layer GPT under four eager backends. Two are identical, and under each of the
others one node is slower by 3% of the step: a node of the block, which is traced 12 times, or one after the
final norm, in a subgraph that has no equal. Each trial also imports traces of 6 real steps, with and without
those delays. Only findings are read, so this measures any version of the workbench. The counts so far are
printed after each trial.
"""

from __future__ import annotations

import dataclasses
import statistics
import sys
import tempfile
import time
import timeit
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import workbench as wb
from workbench import demo
from workbench.backends import torch_backends
from workbench.measure import paired

CAUSES = ("nodes-changed", "nodes-rewritten", "op-changed")
LAYERS, STEPS, PLANTED_SHARE = 12, 6, 0.03
SITES = {"block": LAYERS, "final norm": 1}
"""Where a delay is planted, and how often a step gets there."""
state: dict[str, Any] = {"site": None, "step_s": 0.0, "addition_s": 0.0}


@torch.library.custom_op("planted::copy", mutates_args=())
def planted(x: torch.Tensor, site: str) -> torch.Tensor:
    # The delay is real work. Reading a clock in a loop would invite the scheduler to preempt this operator.
    if site == state["site"]:
        sum(range(int(PLANTED_SHARE * state["step_s"] / SITES[site] / state["addition_s"])))
    return x.clone()


planted.register_fake(lambda x, site: torch.empty_like(x))
planted.register_autograd(lambda context, gradient: (gradient, None))


class Planted(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module, site: str) -> None:
        super().__init__()
        self.inner, self.site = inner, site

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return planted(self.inner(x), self.site)


def slowly(function: Callable[..., Any], site: str) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        state["site"] = site
        try:
            return function(*inputs)
        finally:
            state["site"] = None

    return call


def register_slow_backends() -> None:
    """A function as a backend would have no ranges around its nodes, so this adds names to the registry."""
    create, names = torch_backends.create, torch_backends.names()
    plain = create("dynamo-eager")

    def slow(site: str) -> Any:
        return dataclasses.replace(
            plain,
            compile=lambda *graph: slowly(plain.compile(*graph), site),
            with_node_ranges=lambda *graph: slowly(plain.with_node_ranges(*graph), site),
        )

    torch_backends.names = lambda: [*names, *SITES]
    torch_backends.create = lambda name: slow(name) if name in SITES else create(name)


def build() -> tuple[Any, dict[str, Any]]:
    model = demo.SmallGPT(LAYERS)
    for block in model.blocks:
        block.mlp_norm = Planted(block.mlp_norm, "block")
    model.norm = Planted(model.norm, "final norm")
    tokens = torch.randint(demo.VOCABULARY, (2, 32))
    return model, {"tokens": tokens, "targets": tokens}


def imported(step: Callable[[], object], store: Path) -> wb.Run:
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=STEPS, repeat=1)
    with torch.profiler.profile(schedule=schedule) as profiler:
        for _ in range(STEPS + 1):
            step()
            profiler.step()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        return wb.import_trace(path, store=store)


def ranked(diff: Any) -> list[str]:
    return diff.findings.loc[diff.findings["code"].isin(CAUSES), "message"].tolist()


def main(trials: int, store: Path) -> None:
    torch.set_num_threads(1)
    paired.PATIENCE_S = 0.0  # The timed rounds aren't what is measured here.
    register_slow_backends()
    model, inputs = build()

    def step() -> float:
        start_s = time.thread_time()
        model(**inputs).backward()
        model.zero_grad()
        return time.thread_time() - start_s

    state["step_s"] = statistics.median(step() for _ in range(7))
    state["addition_s"] = min(timeit.repeat(lambda: sum(range(10_000)), number=1, repeat=50)) / 10_000
    print(f"A step takes {1000 * state['step_s']:.0f} ms, and {PLANTED_SHARE:.0%} of that is planted.")
    backends = {"a": "dynamo-eager", "b": "dynamo-eager", **{site: site for site in SITES}}
    options = {"backends": backends, "end_to_end": False, "memory": False, "store": store}
    counts, earlier = defaultdict(list), None
    for _ in range(trials + 1):
        run, traces = wb.profile(model, (), inputs, **options), {"b": imported(step, store)}
        for side in ("b", *SITES) if earlier else ():
            traces[side] = traces.get(side) or imported(slowly(step, side), store)
            diffs = {
                "two backends": run.diff("a", side),
                "two runs": wb.diff(earlier[0], run, backends=("a", side)),
                "two imported traces": wb.diff(earlier[1], traces[side]),
            }
            for kind, diff in diffs.items():
                if side in SITES:
                    is_first = "planted" in next(iter(ranked(diff)), "")
                    counts[kind, f"planted in the {side}, and ranked first"].append(is_first)
                else:
                    counts[kind, "identical, and a change is ranked"].append(bool(ranked(diff)))
        earlier = run, traces["b"]
        for (kind, question), answers in sorted(counts.items()):
            print(f"{kind:<20} {question:<45} {sum(answers):>3} of {len(answers)}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if sys.argv[1:] else 20, Path(sys.argv[2] if sys.argv[2:] else scratch))
