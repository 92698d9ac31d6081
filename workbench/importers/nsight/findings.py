"""Adds the findings that are particular to an export, and corrects the advice meant for torch's profiler."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

import pandas as pd

from workbench import units
from workbench.analysis.steps import COMMUNICATION, matching
from workbench.record.schema import Finding

_HOW_TO_MARK_STEPS = (
    'Put each step in an NVTX range with its number, as in `with torch.cuda.nvtx.range(f"step {number}"):`.'
)
_HOW_TO_SKIP_THE_START = (
    "Record only the steps, because this recording includes the job's start. Run nsys with "
    "--capture-range=cudaProfilerApi, and call torch.cuda.profiler.start() after the warm-up."
)


@dataclass
class Recording:
    """What has been seen in the exports of one run."""

    pids: list[int] = field(default_factory=list)
    """The process of each rank. It is empty if each file has one process, whose rank is then the file's."""
    host_only: int = 0
    unclosed: int = 0
    replays: int = 0
    all_communicate: bool = True
    has_start: bool = False
    is_of_a_profile: bool = False

    def add(self, events: pd.DataFrame) -> None:
        self.replays += int((events["kind"] == "cuda_graph").sum())
        self.all_communicate &= bool(
            matching(events["name"][events["kind"] == "kernel"], COMMUNICATION).any()
        )
        self.has_start |= bool((events["name"] == "cuInit").any()) and bool(events["step"].isna().all())
        self.is_of_a_profile |= "subgraph" in events

    def revise(self, findings: list[Finding]) -> list[Finding]:
        return [*(self._reworded(each) for each in findings if self._applies(each.code)), *self._own()]

    def _applies(self, code: str) -> bool:
        if code == "straggler":  # Processes that run no collective needn't be waiting for each other.
            return self.all_communicate or not self.pids
        # While the workbench measures, the GPU mostly waits for compiles and comparisons.
        return not (self.is_of_a_profile and code in ("gpu-idle", "no-steps"))

    def _reworded(self, finding: Finding) -> Finding:
        fix = finding.fix
        if finding.code == "no-steps":
            fix = _HOW_TO_MARK_STEPS
        elif finding.code == "gpu-idle" and self.has_start:
            fix = _HOW_TO_SKIP_THE_START
        elif finding.code == "gpu-idle" and fix:
            fix = fix.replace("with with_stack=True", "with torch.profiler and with_stack=True")
        return finding if fix == finding.fix else dataclasses.replace(finding, fix=fix)

    def _own(self) -> Iterator[Finding]:
        if self.pids:
            names = [f"rank {rank_id} is process {pid}" for rank_id, pid in enumerate(self.pids)]
            message = (
                "An export doesn't record ranks, so its processes are numbered in the order of their GPUs: "
                f"{units.listed(names, 200)}."
            )
            yield Finding("rank-unknown", "info", message)
        if self.host_only:
            others = "1 process" if self.host_only == 1 else f"{self.host_only:,} processes"
            yield Finding(
                "processes-left-out", "info", f"The events of {others} that used no GPU were left out."
            )
        if self.replays:
            message = (
                f"The recording has {units.counted(self.replays, 'CUDA graph replay')}, without the kernels "
                "inside. All of a replay's time counts as compute."
            )
            fix = "To see those kernels, record with `nsys profile --cuda-graph-trace=node`."
            yield Finding("graph-replays", "info", message, fix)
        if self.unclosed:
            message = (
                f"The recording has {units.counted(self.unclosed, 'NVTX range')} without an end. Such a "
                "range is shown until its process's last event, and doesn't count as a step."
            )
            yield Finding("open-ranges", "info", message)
