"""Counts how often ``workbench check`` fails on unchanged code and on a slowed backend.

    python benchmarks/gate.py

It checks both by ratio and by absolute time. Every run is made in a fresh process, on one thread. During
every second run, another process is busy too.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile

import workbench as wb
from workbench.analysis.gate import checks
from workbench.analysis.gate.check import Limits

UNCHANGED, SLOWED = 20, 5
_PROFILE = """
import sys, time, torch, workbench as wb
from workbench.demo import Block
torch.set_num_threads(1)
store, name, extra = sys.argv[1:]

def compiled(gm, inputs):
    run = torch._dynamo.lookup_backend("inductor")(gm, inputs)
    def slowed(*arguments):
        start = time.perf_counter()
        outputs = run(*arguments)
        end = time.perf_counter() + float(extra) * (time.perf_counter() - start)
        while time.perf_counter() < end:
            pass
        return outputs
    return slowed

with torch.no_grad():
    backends = {"eager": None, "inductor": compiled}
    model, x = Block(128, 4), torch.randn(8, 128, 128)
    wb.profile(model, x, backends=backends, trace=False, name=name, store=store)
"""


def profiled(store: str, name: str, *, extra: float = 0.0, is_busy: bool = False) -> wb.Run:
    with subprocess.Popen([sys.executable, "-c", f"while {is_busy}: bytearray(2**24)"]) as neighbour:
        try:
            subprocess.run(
                [sys.executable, "-c", _PROFILE, store, name, str(extra)], check=True, capture_output=True
            )
        finally:
            neighbour.kill()
    return wb.load(name, store)


def main() -> None:
    with tempfile.TemporaryDirectory() as store:
        baseline = profiled(store, "baseline")
        for title, count, extra in (("unchanged", UNCHANGED, 0.0), ("25% slower", SLOWED, 0.25)):
            runs = [profiled(store, f"{title} {n}", extra=extra, is_busy=n % 2 == 1) for n in range(count)]
            for is_absolute in (False, True):
                limits = Limits(time=0.1, memory=0.02, absolute_time=is_absolute)
                outcomes = [checks(baseline, run, limits)[0].outcome for run in runs]
                counts = ", ".join(
                    f"{outcomes.count(each)} {each}" for each in ("failed", "unchecked", "passed")
                )
                print(f"{title}, by {'time' if is_absolute else 'ratio'}: {counts}")


if __name__ == "__main__":
    main()
