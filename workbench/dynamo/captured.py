"""What capture hands to the later stages."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import GraphModule

from workbench.compat.graph_meta import SourceLine
from workbench.dynamo.gradients import GradientRecord
from workbench.record.schema import Finding
from workbench.state.ambient import Ambient
from workbench.state.snapshot import Snapshot


@dataclass
class GraphUse:
    """The calls of a graph at one set of input shapes. `inputs` are those of the first."""

    inputs: Snapshot
    ambient: Ambient
    floats: tuple[tuple[str, float], ...]
    """The Python floats that came in as tensors, by placeholder name."""
    calls: int = 0
    gradients: GradientRecord = field(default_factory=GradientRecord)


@dataclass(frozen=True)
class CapturedGraph:
    id: str
    module: GraphModule
    source: SourceLine
    uses: list[GraphUse]


@dataclass(frozen=True)
class GraphBreak:
    """A row of `breaks`."""

    file: str | None
    line: int | None
    reason: str
    detail: str | None
    code: str | None
    hits: int
    cost_us: float | None
    cause: str
    summary: str
    skipped: str | None
    """The functions that run eagerly from start to end, because Dynamo can't resume after the break."""
    library: str | None
    caller_file: str | None
    caller_line: int | None


@dataclass(frozen=True)
class Recompile:
    """A row of `recompiles`."""

    function: str
    guard: str | None
    limit_hit: bool
    compile_s: float | None
    file: str | None
    line: int | None
    cause: str
    summary: str
    argument: str | None
    old: str | None
    new: str | None
    eager_calls: int | None
    library: str | None


@dataclass(frozen=True)
class FrameCompile:
    """The time that one frame took to compile. `backend` is the user's; with none, it was only traced."""

    source: SourceLine
    graph: str | None
    backend: str | None
    phases_s: dict[str, float]


@dataclass(frozen=True)
class Capture:
    graphs: list[CapturedGraph]
    breaks: list[GraphBreak]
    recompiles: list[Recompile]
    findings: list[Finding]
    compiles: list[FrameCompile] = field(default_factory=list)
