"""Compares what `workbench run` observes of real jobs with the same jobs run plainly.

    pip install accelerate peft pytorch-lightning
    python -m benchmarks.real_jobs [JOB[+compiled] ...]

Time: a machine's speed drifts by far more than 3% between two processes. So the plain job and the watched one
run at the same time, and take turns step by step. Each times its own turn, and the figure is the median ratio
of the workbench's `wall_us` to the plain job's time for the same step. By default, glibc returns freed memory
to the system according to the history of the heap, and the page faults that follow differ between processes
by several percent of a step. Both processes get fixed thresholds, unless `--default-malloc` is given.

Peak: a third process runs the job's first steps under torch's profiler, from its start, and adds up the
allocation events. Resident memory: the highest resident set of each process when its last step ends.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

JOBS = ("trainer", "lora", "lightning", "generate", "ddp")
FIRST, END = 6, 206
_PEAK_STEPS = range(FIRST, FIRST + 4)
_SAME_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}


def after_each_step(job: str, callback: Callable[[int], None]) -> None:
    """Uses nothing that the workbench uses, and nothing that Dynamo meets."""
    import transformers

    numbers = itertools.count()
    if job != "generate":
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(lambda *_: callback(next(numbers)))
        return
    update = transformers.GenerationMixin._update_model_kwargs_for_generation  # noqa: SLF001

    def updated(*args: Any, **kwargs: Any) -> Any:
        callback(next(numbers))
        return update(*args, **kwargs)

    transformers.GenerationMixin._update_model_kwargs_for_generation = updated  # noqa: SLF001


def take_turns(job: str, role: str, folder: Path) -> None:
    """Runs in a job's process. The other process's turn is waited for, and the wait is noted."""
    rank = os.environ.get("RANK", "0")
    pipes = {name: os.open(folder / f"{name}{rank}", os.O_RDWR) for name in ("plain", "watched")}
    other = "plain" if role == "watched" else "watched"
    turns_s, waits_s, started_s = {}, {}, [time.perf_counter()]

    def end_turn(step: int) -> None:
        ended_s = time.perf_counter()
        turns_s[step] = ended_s - started_s[0]
        if step == END - 1 and rank == "0":
            resident_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            result = {"turns_s": turns_s, "waits_s": waits_s, "resident_bytes": resident_bytes}
            (folder / f"{role}.json").write_text(json.dumps(result))
        if FIRST - 2 <= step < END and not (role == "plain" and step == FIRST - 2):
            os.write(pipes[other], b".")
        if FIRST - 2 <= step < END - 1:
            os.read(pipes[role], 1)
        started_s[0] = time.perf_counter()
        waits_s[step] = started_s[0] - ended_s

    after_each_step(job, end_turn)


def log_allocations(job: str, folder: Path, stack: contextlib.ExitStack) -> None:
    import torch

    profiler = stack.enter_context(torch.profiler.profile(profile_memory=True))

    def end_step(step: int) -> None:
        with torch.profiler.record_function(f"end {step}"):
            pass
        if step == _PEAK_STEPS[-1]:
            stack.close()
            if os.environ.get("RANK", "0") == "0":
                profiler.export_chrome_trace(str(folder / "trace.json"))
            sys.exit()

    after_each_step(job, end_step)


def peak_of_trace(path: Path) -> int:
    events = json.loads(path.read_text())["traceEvents"]
    start = next(event["ts"] for event in events if event["name"] == f"end {FIRST - 1}")
    allocations = sorted(
        (e["ts"], e["args"]["Addr"], e["args"]["Bytes"]) for e in events if e["name"] == "[memory]"
    )
    alive: dict[int, int] = {}
    peak_bytes = 0
    for time_us, address, size_bytes in allocations:
        # The profiler misses frees on gloo's threads. Such a block shows when its memory is used again.
        end = address + abs(size_bytes)
        alive = {at: size for at, size in alive.items() if at >= end or at + size <= address}
        if size_bytes > 0:
            alive[address] = size_bytes
            peak_bytes = max(peak_bytes, sum(alive.values())) if time_us > start else 0
    return peak_bytes


def child(role: str, job: str, mode: str, folder: Path) -> None:
    module = f"benchmarks.jobs.{job}"
    with contextlib.ExitStack() as stack:
        if role == "profiled":
            log_allocations(job, folder, stack)
        else:
            take_turns(job, role, folder)
        if role == "watched":
            from workbench.cli import main

            options = [
                "--steps",
                f"{FIRST}:{END + 1}",
                "--backends",
                "eager",
                "--shapes",
                "1",
                "--store",
                str(folder / "runs"),
            ]
            sys.argv[1:] = ["run", "-m", module, *options, "--", mode]
            main()
        else:
            sys.argv[1:] = [mode]
            runpy.run_module(module, run_name="__main__")


def run_together(roles: list[str], job: str, mode: str, folder: Path) -> None:
    launcher = (
        ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        if job == "ddp"
        else []
    )
    environment = {**_SAME_MALLOC, **os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with (folder / "output.txt").open("a") as output:
        processes = [
            subprocess.Popen(
                [
                    sys.executable,
                    *launcher,
                    "-m",
                    "benchmarks.real_jobs",
                    "--child",
                    role,
                    job,
                    mode,
                    str(folder),
                ],
                stdout=output,
                stderr=output,
                env=environment,
            )
            for role in roles
        ]
        while any(process.poll() is None for process in processes) and not any(p.poll() for p in processes):
            time.sleep(1)
    if any(process.poll() != 0 for process in processes):
        for process in processes:
            process.terminate()
        sys.exit((folder / "output.txt").read_text())


def compare(job: str, mode: str, folder: Path) -> str:
    import workbench as wb
    from workbench.record.statistics import paired_ratio

    for name in ("plain0", "plain1", "watched0", "watched1"):
        os.mkfifo(folder / name)
    run_together(["plain", "watched"], job, mode, folder)
    run_together(["profiled"], job, mode, folder)
    plain, watched = (json.loads((folder / f"{role}.json").read_text()) for role in ("plain", "watched"))
    run = wb.load(wb.runs(folder / "runs").id[0], folder / "runs").rank()
    steps = run.observed.set_index("step")
    observed_s, times_s = [], []
    for step in steps.index[~steps.profiled & (steps.compile_us == 0) & (steps.index < END - 1)]:
        # The wait lies just inside an optimizer's step, but just after a model's call.
        waited_s = watched["waits_s"][str(step - 1 if job == "generate" else step)]
        times_s.append(plain["turns_s"][str(step)])
        observed_s.append(steps.wall_us[step] / 1e6 - waited_s)
    ratio = paired_ratio(observed_s, times_s)
    peak_bytes, expected_bytes = (
        steps.peak_bytes[list(_PEAK_STEPS)].max(),
        peak_of_trace(folder / "trace.json"),
    )
    problems = set(run.findings.code[run.findings.severity == "error"]) | (
        {"replay-failed"} & set(run.findings.code)
    )
    return (
        f"| {job}, {mode} | {1000 * statistics.median(times_s):.0f} ms "
        f"| {ratio.value:.3f} ({ratio.low:.3f}–{ratio.high:.3f}) "
        f"| {expected_bytes / 2**20:.1f} MiB | {peak_bytes / expected_bytes:.4f} "
        f"| {watched['resident_bytes'] / plain['resident_bytes']:.2f} "
        f"| {len(run.graphs)} {' '.join(problems)}|"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        child(sys.argv[2], sys.argv[3], sys.argv[4], Path(sys.argv[5]))
        sys.exit()
    if "--default-malloc" in sys.argv:
        sys.argv.remove("--default-malloc")
        _SAME_MALLOC.clear()
    print("| Job | Plain step | Observed / plain | Peak by torch | Observed / torch | Resident | Graphs |")
    for case in sys.argv[1:] or [name + suffix for name in JOBS for suffix in ("", "+compiled")]:
        with tempfile.TemporaryDirectory() as scratch:
            print(
                compare(case.partition("+")[0], case.partition("+")[2] or "plain", Path(scratch)), flush=True
            )
