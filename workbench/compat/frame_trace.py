"""The record of one attempt of Dynamo's to compile a frame."""

from __future__ import annotations

import contextlib
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch

from workbench.compat import frame_values, guard_text, trace_log
from workbench.compat.frame_values import Naming, Value
from workbench.compat.graph_meta import SourceLine, function_name, parse_stack
from workbench.compat.guard_text import FailedGuard
from workbench.errors import describe

_RESUMED = "torch_dynamo_resume_in"


@dataclass(frozen=True)
class Failure:
    """An exception, without the frames and tensors that it holds."""

    description: str
    stack: list[SourceLine]
    """From the compiled frame to the line that was being traced."""
    is_break: bool
    is_backends: bool
    is_limit: bool
    exception_id: int

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        exc = torch._dynamo.exc
        return cls(
            describe(error),
            parse_stack(str(error).partition("from user code:")[2]),
            isinstance(error, exc.Unsupported),
            hasattr(error, "inner_exception"),
            isinstance(error, exc.FailOnRecompileLimitHit),
            id(error),
        )


@dataclass(eq=False)
class FrameTrace:
    """All but the first few fields are filled only by a route that observes."""

    code: CodeType
    compiled_code: weakref.ref[CodeType] | None = None
    """What runs in place of `code`. With none, the frame runs eagerly. While it lives, so do its graphs."""
    compile_id: str | None = None
    start_ns: int = 0
    end_ns: int = 0
    failure: Failure | None = None
    raised: bool = False
    """Whether the failure reached the user's code."""
    limit_hit: bool = False
    runs: int = 1
    is_users: bool = False
    """Whether the user's own ``torch.compile`` asked for it."""
    backend: str | None = None
    is_dynamic: bool = False
    """Whether ``dynamic=True`` was in force."""
    earlier_compiles: int = 0
    """How many entries the user's own cache had for this code, under the same backend."""
    wrapped_id: int | None = None
    """In the frame that torch puts around its own layers, which layer it is."""
    break_reports: list[str] = field(default_factory=list)
    failed_guards: list[FailedGuard] = field(default_factory=list)
    matched_by_id: list[str] = field(default_factory=list)
    values: dict[str, Value] = field(default_factory=dict)
    naming: Naming = Naming("", {})
    callers: list[SourceLine] = field(default_factory=list)
    """Outermost first."""
    eager_variants: set[object] = field(default_factory=set)
    """Past the limit, one item for each compile that a higher limit would have allowed."""

    @property
    def source(self) -> SourceLine:
        return SourceLine(self.code.co_filename, self.code.co_firstlineno, function_name(self.code.co_name))

    @property
    def is_resumed(self) -> bool:
        """Whether the frame is the rest of a function, after a break."""
        return self.code.co_name.startswith(_RESUMED)

    @contextlib.contextmanager
    def observing(self, frame: Any) -> Iterator[None]:
        """Around Dynamo's work on the frame, which hasn't run yet."""
        log = trace_log.DynamoLog()
        self.is_dynamic = not torch._dynamo.config.assume_static_by_default
        try:
            with log.listening():
                yield
        finally:
            self.break_reports = log.breaks
            self.failed_guards = [guard_text.read(account) for account in log.guards]
            if log.error is not None:
                self._note_swallowed(log.error)
                log.error = None
            self.values.update(self._values_of(frame))
            self.naming = frame_values.naming(frame)
            self.callers = [
                SourceLine(caller.f_code.co_filename, line, function_name(caller.f_code.co_name))
                for caller, line in traceback.walk_stack(None)
            ][::-1]

    def note_eager_call(self, frame: Any) -> None:
        values = self._values_of(frame)
        # Objects that only their identity tells apart can't be compared with those of other calls.
        is_known = all(
            g.subject in values and g.cause not in ("identity", "type") for g in self.failed_guards
        )
        self.eager_variants.add(frozenset(values.items()) if is_known and self.failed_guards else self.runs)

    def _values_of(self, frame: Any) -> dict[str, Value]:
        values = frame_values.of_frame(frame)
        for subject in {guard.subject for guard in self.failed_guards} - values.keys():
            if subject is not None and (value := frame_values.look_up(subject, frame)) is not None:
                values[subject] = value
        return values

    def _note_swallowed(self, error: BaseException) -> None:
        """Dynamo skips a frame without a word after some breaks, and any error under ``suppress_errors``."""
        failure = Failure.of(error)
        if not (failure.is_break or isinstance(error, torch._dynamo.exc.UserError)):
            self.failure = self.failure or failure
        elif not self.break_reports:
            stack = "".join(traceback.format_list(getattr(error, "real_stack", None) or []))
            self.break_reports.append(f"Graph Break Reason: {error}\n\nUser code traceback:\n{stack}\n\n")
