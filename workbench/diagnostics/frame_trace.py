"""Records one attempt by Dynamo to compile a frame."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from types import CodeType

from workbench.diagnostics.guard_text import FailedGuard
from workbench.diagnostics.source_lines import SourceLine, function_name
from workbench.diagnostics.values import Naming, Value
from workbench.diagnostics.writers import Writer

_RESUMED = "torch_dynamo_resume_in"


@dataclass(frozen=True)
class CompileError:
    """Describes an exception without keeping its frames and tensors alive."""

    description: str
    stack: list[SourceLine]
    """The calls from the compiled frame down to the line that was being traced."""
    is_break: bool
    is_backends: bool
    is_limit: bool
    exception_id: int


@dataclass(eq=False)
class FrameTrace:
    """Most of these fields are filled in only if the `Route` has an observer."""

    code: CodeType
    compiled_code: weakref.ref[CodeType] | None = None
    """The code that runs in place of `code`, or None if the frame runs eagerly. It keeps its graphs alive."""
    compile_id: str | None = None
    start_ns: int = 0
    end_ns: int = 0
    failure: CompileError | None = None
    raised: bool = False
    """Whether the failure reached the user's code."""
    limit_hit: bool = False
    skip_strategy: object = None
    """Dynamo's mark on the code, if the job's own compile made it skip the frame from then on."""
    runs: int = 1
    is_users: bool = False
    """Whether the user's own ``torch.compile`` compiled the frame, as opposed to the workbench."""
    backend: str | None = None
    is_dynamic: bool = False
    """Whether ``dynamic=True`` was in force."""
    config: dict[str, object] = field(default_factory=dict)
    """The values that were in force for the settings of Dynamo that a cure may change."""
    earlier_compiles: int = 0
    """How many entries the user's own cache had for this code, under the same backend."""
    wrapped_id: int | None = None
    """The id of the wrapped layer, if this is the frame that Dynamo puts around torch's built-in layers."""
    break_reports: list[str] = field(default_factory=list)
    failed_guards: list[FailedGuard] = field(default_factory=list)
    matched_by_id: list[str] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    object_ids: dict[str, int] = field(default_factory=dict)
    """The id of the object in each of the frame's variables."""
    side_effects: str = ""
    """Dynamo's list of the objects that the traced code changes, each with the lines that do so."""
    writers: dict[str, Writer] = field(default_factory=dict)
    """For the subjects of failed guards, what sets them outside the traced code."""
    naming: Naming = Naming("", {})
    callers: list[SourceLine] = field(default_factory=list)
    """The lines that led to this frame, outermost first."""
    eager_variants: set[object] = field(default_factory=set)
    """After the recompile limit was hit, this has one item for each compile that a higher limit would add."""

    @property
    def source(self) -> SourceLine:
        return SourceLine(self.code.co_filename, self.code.co_firstlineno, function_name(self.code.co_name))

    @property
    def is_resumed(self) -> bool:
        """Whether the frame is the rest of a function, which resumes after a graph break."""
        return self.code.co_name.startswith(_RESUMED)
