"""What a comparison finds out about one variant."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from workbench.diagnostics.cuda_graph_skips import Skip
from workbench.distributed.own_work import OwnWork
from workbench.measure.time_breakdown import Breakdown
from workbench.measure.traced_pass import Excerpts
from workbench.measure.workload import Fallback
from workbench.record.memory_history import History
from workbench.record.schema import Status
from workbench.record.statistics import Ratio


@dataclass
class Measurement:
    """The figures of one phase. What wasn't measured is None."""

    status: Status = "ok"
    error: str | None = None
    check: str | None = None
    max_error: float | None = None
    relative_error: float | None = None
    median_us: float | None = None
    kernel_us: float | None = None
    ratio: Ratio | None = None
    rounds: int | None = None
    compile_s: float | None = None
    compile_cached: bool | None = None
    peak_bytes: int | None = None


@dataclass
class Outcome:
    phases: dict[str, Measurement]
    code: str | None = None
    total_peak_bytes: int | None = None
    """The peak over all phases, including the parameters, buffers and inputs that are read."""
    history: History | None = None
    snapshot: dict[str, Any] | None = None
    without_cuda_graphs: bool = False
    """Whether the backend should have used CUDA graphs, and didn't."""
    cuda_graph_skips: list[Skip] = field(default_factory=list)
    """Torch's reasons for that."""
    fallbacks: list[Fallback] = field(default_factory=list)
    remark: str | None = None
    """Describes a result that passed the check although it is far from eager's."""
    output_summary: dict[str, Any] | None = None
    """For the first variant of a whole step, what a diff needs to compare the results of two runs."""
    lacks_reference: bool = False
    """Whether its results are unchecked because eager ran out of memory."""
    lacks_kernels: bool = False
    """Whether the profiler lost some of the kernels that it launched."""
    why_no_peak: str | None = None
    devices: tuple[str, ...] = ()
    trace_error: str | None = None
    excerpts: Excerpts = field(default_factory=dict)
    breakdown: Breakdown = field(default_factory=dict)
    rounds_us: Mapping[str, list[float]] = field(default_factory=dict)
    own_work: OwnWork | None = None
    compile_phases: Mapping[str, float] = field(default_factory=dict)
    communicates: bool = False
    precision: str | None = None
    """The lower precision at which it was checked."""
    lacks_counterparts: bool = False
    """Whether some of the baseline's results have no counterpart in it, and so weren't checked."""
    metric: float | None = None
    metric_error: str | None = None
    trace: dict[str, Any] | None = None
    """A Chrome trace of whole steps."""

    @classmethod
    def unmeasured(cls, phases: tuple[str, ...], status: Status, error: str) -> Outcome:
        return cls({phase: Measurement(status, error) for phase in phases})

    def first_problem(self) -> Measurement | None:
        """The first phase whose status isn't `ok`."""
        return next((phase for phase in self.phases.values() if phase.status != "ok"), None)


Outcomes = dict[str, Outcome]
"""By the label of each variant."""
