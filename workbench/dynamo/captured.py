"""The data that capture passes to the later stages."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import GraphModule

from workbench.compat.dynamo.tracing import Compiler
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.graph_breaks import GraphBreak
from workbench.diagnostics.recompile_findings import CompiledCall
from workbench.diagnostics.recompiles import Recompile
from workbench.diagnostics.source_lines import SourceLine
from workbench.dynamo.gradients import GradientRecord
from workbench.record.schema import Finding
from workbench.state.ambient import Ambient
from workbench.state.snapshot import Snapshot


@dataclass
class GraphUse:
    """The calls of a graph with one set of input shapes. `inputs` holds the inputs of the first call."""

    inputs: Snapshot
    ambient: Ambient
    floats: tuple[tuple[str, float], ...]
    """The Python floats that Dynamo passed in as tensors, by placeholder name."""
    elements: int
    """The number of elements in the inputs that aren't weights."""
    calls: int = 0
    gradients: GradientRecord = field(default_factory=GradientRecord)

    @property
    def work(self) -> int:
        """Ranks the uses of a graph by cost, without running them."""
        return self.elements * (self.calls + 2 * self.gradients.passes)


@dataclass(frozen=True)
class CapturedGraph:
    id: str
    module: GraphModule
    source: SourceLine
    uses: list[GraphUse]
    own_backend: Compiler | None = None
    """The backend of the user's own ``torch.compile``, if the graph comes from one."""
    callers: tuple[SourceLine, ...] = ()
    """The lines of the step that led to the graph's function at its first call, outermost first."""


@dataclass(frozen=True)
class FrameCompile:
    """The time that one frame took to compile. `backend` is the user's, or None if it was only traced."""

    source: SourceLine
    graph: str | None
    backend: str | None
    phases_s: dict[str, float]


@dataclass(frozen=True)
class Compiles:
    """The frames that Dynamo worked on, either in a real job or in the workbench's own calls."""

    traces: list[FrameTrace] = field(default_factory=list)
    """In order of time. For a job, this has the frames outside the window too."""
    calls: dict[FrameTrace, CompiledCall] = field(default_factory=dict)
    """The frames that are to be reported, each with the call in which it was traced."""
    phases_s: dict[FrameTrace, dict[str, float]] = field(default_factory=dict)
    later: frozenset[FrameTrace] = frozenset()
    """The frames of a job that came after the window."""


@dataclass(frozen=True)
class Capture:
    graphs: list[CapturedGraph]
    breaks: list[GraphBreak]
    recompiles: list[Recompile]
    findings: list[Finding]
    compiles: list[FrameCompile] = field(default_factory=list)
    replayed: Capture | None = None
    """For a job, what its replays alone have shown. The trial of a cure is compared with this."""
