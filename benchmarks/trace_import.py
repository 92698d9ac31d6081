"""Compares the time and peak memory of summarising a trace file's operators with those of two other tools.

    pip install HolisticTraceAnalysis
    python benchmarks/trace_import.py [TRACE]

The steps of TRACE, or else of a small GPT's training recorded here, are repeated to 110 MB and to ten times
that. Each tool runs in a fresh process, and its time includes its imports. The workbench's time also
includes storing the run and a copy of the trace.
"""

from __future__ import annotations

import gzip
import json
import re
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZE_BYTES = 110e6
REPEATS = 3
_SHIFTED = re.compile(r'("ts": ?|"(?:[Ee]xternal id|correlation|id|Sequence number)": ?|ProfilerStep#)(\d+)')


def store_of(trace: Path) -> Path:
    return trace.parent.with_suffix(".store")


def workbench(trace: Path) -> int:
    import workbench as wb

    return len(wb.import_trace(trace, name="trace", store=store_of(trace)).ops)


def reopen(trace: Path) -> int:
    import workbench as wb

    run = wb.load("trace", store=store_of(trace))
    return len(run.ops) + len(run.steps) + len(run.findings)


def tb_profiler(trace: Path) -> int:
    from torch_tb_profiler.profiler.data import RunProfileData

    return len(RunProfileData.parse("worker", None, str(trace), str(trace.parent)).op_list_groupby_name)


def holistic(trace: Path) -> int:
    from hta.common.trace import Trace

    loaded = Trace(trace_files={0: trace.name}, trace_dir=str(trace.parent))
    loaded.parse_traces(use_multiprocessing=False)
    return len(loaded.get_trace(0).groupby(["cat", "name"])["dur"].agg(["count", "sum"]))


def record(path: Path) -> int:
    import torch

    from workbench.demo import SmallGPT

    model, (tokens, targets) = SmallGPT(), torch.randint(512, (2, 1, 16))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, record_shapes=True) as profiler:
        for _ in range(4):
            model(tokens, targets).backward()
            optimizer.step()
            profiler.step()
    profiler.export_chrome_trace(str(path))
    return 1


TASKS = {task.__name__: task for task in (workbench, reopen, tb_profiler, holistic, record)}


def repeat(text: str, target: Path, size_bytes: float) -> None:
    """Writes copies of the trace's events in their original layout, each with later times and new ids."""
    start = text.index("[", text.index('"traceEvents"'))
    events, end = json.JSONDecoder().raw_decode(text, start)
    timed = [event for event in events if event["ph"] == "X"]
    span_us = int(max(e["ts"] + e["dur"] for e in timed) - min(e["ts"] for e in timed)) + 10
    parts = _SHIFTED.split(text[start + 1 : end - 1])
    numbers = [int(number) for number in parts[2::3]]
    strides = [span_us if "ts" in key else 1000 if "#" in key else 10**7 for key in parts[1::3]]
    target.parent.mkdir()
    with target.open("w") as file:
        file.write(text[: start + 1])
        for copy in range(int(size_bytes // (end - start)) + 1):
            parts[2::3] = [
                str(number + copy * stride) for number, stride in zip(numbers, strides, strict=True)
            ]
            file.write("," * bool(copy) + "".join(parts))
        file.write(text[end - 1 :])


def measure(task: str, trace: Path) -> tuple[float, float, float]:
    """Gives the wall time, the processor time of all threads, and the peak memory."""
    if task == "workbench":  # Otherwise, a later round would get the stored run.
        shutil.rmtree(store_of(trace), ignore_errors=True)
    start_s, start_cpu_s = time.perf_counter(), children_cpu_s()
    child = subprocess.run([sys.executable, __file__, task, trace], capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{task} failed:\n{child.stderr}")
    return time.perf_counter() - start_s, children_cpu_s() - start_cpu_s, float(child.stdout.split()[-1])


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def peak_bytes() -> int:
    # On Linux, ru_maxrss would start from the parent process's peak.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def compare(seed: Path, folder: Path) -> None:
    content = seed.read_bytes()
    text = (gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content).decode()
    small, large = (folder / name / f"{name}.pt.trace.json" for name in ("small", "large"))
    repeat(text, small, SIZE_BYTES)
    repeat(text, large, 10 * small.stat().st_size - len(text) / 2)
    cases = [(task, small) for task in ("workbench", "tb_profiler", "holistic", "reopen")]
    cases += [("workbench", large), ("reopen", large)]
    rounds = [[measure(*case) for case in cases] for _ in range(REPEATS)]
    medians = [
        [statistics.median(values) for values in zip(*each, strict=True)]
        for each in zip(*rounds, strict=True)
    ]
    for (task, trace), (time_s, cpu_s, peak) in zip(cases, medians, strict=True):
        print(
            f"{task:<12} {trace.stat().st_size / 1e6:6.0f} MB: "
            f"{time_s:6.2f} s ({time_s / medians[0][0]:5.2f}×), "
            f"processor {cpu_s:6.2f} s ({cpu_s / medians[0][1]:5.2f}×), "
            f"peak {peak / 1e6:5.0f} MB ({peak / medians[0][2]:.2f}×)"
        )


def main() -> None:
    if len(sys.argv) == 3:
        if not TASKS[sys.argv[1]](Path(sys.argv[2])):
            sys.exit("The summary is empty.")
        print(peak_bytes())
        return
    with tempfile.TemporaryDirectory() as name:
        seed = Path(sys.argv[1]) if sys.argv[1:] else Path(name, "seed.json")
        if not sys.argv[1:]:
            measure("record", seed)
        compare(seed, Path(name))


if __name__ == "__main__":
    main()
