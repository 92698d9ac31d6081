"""The settings of a comparison that don't depend on its variants."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from workbench.distributed import lockstep
from workbench.measure.outcome import Outcomes
from workbench.measure.paired import LONGEST_S_FOR_EACH
from workbench.measure.workload import Runner

OUT_OF_BUDGET = "budget_s was spent"
HEADLINE_PATIENCE = 10
"""The verdict on the whole step is the one that people act on, so it gets more rounds if it is close."""


@dataclass(frozen=True)
class Settings:
    deadline_s: float = math.inf
    snapshots: bool = False
    patience: float = 1
    """A close comparison gets this many times the usual time."""
    is_timed: bool = True
    """If it is false, the variants are only compiled, checked and measured for their peak memory."""
    measures_peak: bool = True
    wants_breakdown: bool = False
    """Whether to trace the timed code again, to learn how much of it is library calls, guards and so on."""
    may_profile: bool = True
    """If it is false, what needs the profiler on a GPU is left to `profile_after_timing`."""
    announce: Callable[[str], None] = lambda activity: None
    log: Callable[[str], None] = lambda text: None
    quiet: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
    """Inside this context, nothing compiles in the background."""
    on_timed: Callable[[Outcomes], None] = lambda outcomes: None
    """Is called as soon as the verdicts exist, before any trace."""
    with_runs: Callable[[Mapping[str, Runner], Outcomes], None] = lambda runs, outcomes: None
    """Is called after that, while the variants can still be run."""
    least_s: float = 0
    most_s: float = LONGEST_S_FOR_EACH
    """Each variant is timed for a time between these, or for the fewest rounds that give an interval."""
    kernel_build_s: dict[int, float] = field(default_factory=dict)
    """How long each kernel took to build, as its share of the compile that built it."""
    counts_earlier_kernels: bool = False
    """Whether a compile time includes building the kernels that an earlier comparison has built."""
    startup_s: dict[str, float] = field(default_factory=dict)
    """How long each backend took to start, by label. The first comparison to use a backend fills it in."""
    warmup_s: Mapping[str, float] = field(default_factory=dict)
    """The part of each backend's start that a background thread has done already."""

    def is_out_of_time(self) -> bool:
        return lockstep.anyone("the budget", time.perf_counter() >= self.deadline_s)
