"""Injects faults at random nodes of pretrained models, and counts how many are traced to the right line.

    python -m benchmarks.fault_search [MODEL ...] [--faults 10] [--inductor]

Each fault gets a call of `wb.profile` of its own, with no other backend, whole step, trace or timeline. The
backend goes wrong wherever it meets a certain operator, from a certain line, with a certain shape. The line
is read here from Dynamo's stack trace. Every other fault is in the backward pass alone. A fault that the
check lets pass gives nothing to search for, so another is drawn, and those are counted.

With ``--inductor``, the faults are in Inductor itself instead, and the runs have the default options.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers as hf
from torch import Tensor
from torch._inductor import config, lowering
from torch.fx import GraphModule, Node

import workbench as wb
from benchmarks.faults import MODELS, FirstOutput, build, faults_of

_TORCH = str(Path(torch.__file__).parent)
_SHORTEST_RUN = {"end_to_end": False, "trace": False, "memory": False}
_BACKWARD = ("gradient", "no gradient", "fails backward")


@dataclass(frozen=True)
class Trial:
    is_backward: bool
    is_right: bool
    search_s: float
    run_s: float


def line_of(node: Node) -> tuple[str, int] | None:
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return next(
        ((file, int(line)) for file, line in reversed(frames) if not file.startswith(_TORCH + "/")), None
    )


def key_of(node: Node) -> tuple[Any, ...]:
    return node.target, line_of(node), str(getattr(node.meta.get("example_value"), "shape", None))


def _refuse(*args: Any, **kwargs: Any) -> Tensor:
    raise RuntimeError("there is no kernel for this")


class _FailsBackward(torch.autograd.Function):
    forward = staticmethod(lambda ctx, value: value.clone())
    backward = staticmethod(_refuse)


def kinds_of(node: Node) -> dict[str, Callable[..., Any]]:
    run = node.target
    failures = {
        "fails compiling": _refuse,
        "fails running": _refuse,
        "fails backward": lambda *args, **kwargs: _FailsBackward.apply(run(*args, **kwargs)),
    }
    wrong = dict(faults_of(node))
    return wrong and wrong | failures


def faulty(key: tuple[Any, ...], kind: str) -> Callable[..., Any]:
    def backend(module: GraphModule, inputs: Any) -> Callable[..., Any]:
        for node in module.graph.nodes:
            if key_of(node) == key and kind in (kinds := kinds_of(node)):
                node.target = kinds[kind]() if kind == "fails compiling" else kinds[kind]
        module.recompile()
        return module.forward

    return backend


def nodes_of(model: torch.nn.Module, inputs: dict[str, Tensor]) -> list[Node]:
    graphs = []
    torch.compile(model, backend=lambda module, _: graphs.append(module) or module, fullgraph=True)(**inputs)
    return list(graphs[0].graph.nodes)


def trial(name: str, model: Any, inputs: Any, backend: Any, line: Any, is_backward: bool) -> Trial | None:
    with tempfile.TemporaryDirectory() as store:
        start_s = time.perf_counter()
        options = {} if backend == "inductor" else {"backends": {"faulty": backend}, **_SHORTEST_RUN}
        run = wb.profile(model, (), inputs, store=store, **options)
        total_s = time.perf_counter() - start_s
        found = run.findings[run.findings.code.isin(["backend-mismatch", "backend-failed"])]
        if found.empty:
            print(f"{name}: the check lets it pass", flush=True)
            return None
        first, faults = found.iloc[0], run.faults
        is_right = set(faults.result) == {"found"} and (first.file, first.line) == line
        search_s = faults.drop_duplicates("status").search_s.sum()
    print(
        f"{name}: {'right' if is_right else f'WRONG, not {line}'}, {len(faults)} nodes, {faults.compiles[0]} "
        f"compiles, {search_s:.1f} s after {total_s - search_s:.1f} s\n    {first.message}",
        flush=True,
    )
    return Trial(is_backward, is_right, search_s, total_s - search_s)


def loaded(name: str) -> tuple[FirstOutput, dict[str, Tensor]]:
    torch.manual_seed(0)
    torch.compiler.reset()
    model, inputs = build(name)
    return FirstOutput(model), inputs


def injected(name: str, count: int) -> Iterator[Trial | None]:
    model, inputs = loaded(name)
    nodes, generator, done = [n for n in nodes_of(model, inputs) if kinds_of(n)], random.Random(name), 0
    while done < count:
        node, is_backward = generator.choice(nodes), done % 2 == 1
        kind = generator.choice([kind for kind in kinds_of(node) if (kind in _BACKWARD) == is_backward])
        backend = faulty(key_of(node), kind)
        result = trial(f"{name} {node.name} {kind}", model, inputs, backend, line_of(node), is_backward)
        done += result is not None
        yield result


@contextlib.contextmanager
def wrong_lowering() -> Iterator[None]:
    """Inductor takes the sine where it should take the hyperbolic tangent."""
    tanh, sin = torch.ops.aten.tanh.default, torch.ops.aten.sin.default
    with mock.patch.dict(lowering.lowerings, {tanh: lowering.lowerings[sin]}):
        yield


_IN_INDUCTOR: dict[str, tuple[str, Callable[[], Any]]] = {
    "t5": ("relu", lambda: config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"})),
    "gpt2": ("tanh", wrong_lowering),
}


def in_inductor(name: str) -> Iterator[Trial | None]:
    if name in _IN_INDUCTOR:
        (model, inputs), (operator, bug) = loaded(name), _IN_INDUCTOR[name]
        node = next(
            node
            for node in nodes_of(model, inputs)
            if node.name.startswith(operator) or getattr(node.target, "__name__", "") == operator
        )
        with bug():
            yield trial(f"{name} {operator}", model, inputs, "inductor", line_of(node), is_backward=False)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--faults", type=int, default=10, help="faults for each model")
    parser.add_argument("--inductor", action="store_true", help="put the faults into Inductor itself")
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    # Inductor's caches start empty, and keep no faulty code for later.
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict("os.environ", TORCHINDUCTOR_CACHE_DIR=cache):
        drawn = [
            each
            for name in arguments.models
            for each in (in_inductor(name) if arguments.inductor else injected(name, arguments.faults))
        ]
    print(f"The check let {drawn.count(None)} more faults pass.")
    print("| Faults | Count | Right line | Search / run, median | Search / run, worst |")
    for phase in ("forward", "backward"):
        if trials := [each for each in drawn if each and each.is_backward == (phase == "backward")]:
            ratios = [each.search_s / each.run_s for each in trials]
            right = sum(each.is_right for each in trials)
            print(
                f"| {phase} | {len(trials)} | {right} | {statistics.median(ratios):.2f} | {max(ratios):.2f} |"
            )


if __name__ == "__main__":
    main()
