"""How the cost of storing a run grows with its graphs: the CPU time in `RunRecorder`, for 30 and for 300."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

import workbench as wb
from workbench.session.run_recorder import RunRecorder

_ENTRY_POINTS = ("announce", "add_captured", "add_split", "add_compared", "add_contrast", "_finish")
_spent_s: list[float] = []


def timed(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        start_s = time.process_time()
        try:
            return method(*args, **kwargs)
        finally:
            _spent_s.append(time.process_time() - start_s)

    return call


def bookkeeping_s(graphs: int) -> float:
    _spent_s.clear()
    with tempfile.TemporaryDirectory() as store, wb.capture(backends=("eager",), store=store):
        for number in range(graphs):
            source = f"def f(x):\n x = x.sin() * {number + 2}\n torch._dynamo.graph_break()\n return x"
            exec(compile(source, f"f{number}.py", "exec"), scope := {"torch": torch})
            torch.compile(scope["f"], backend="eager")(torch.ones(4))
    return sum(_spent_s)


if __name__ == "__main__":
    for name in _ENTRY_POINTS:
        setattr(RunRecorder, name, timed(getattr(RunRecorder, name)))
    bookkeeping_s(2)  # This pays for imports, which would flatter the ratio.
    few_s, many_s = bookkeeping_s(30), bookkeeping_s(300)
    print(f"30 graphs: {few_s:.2f} s; 300 graphs: {many_s:.2f} s; ratio {many_s / few_s:.1f}")
