"""Finds the frames that Dynamo compiled more than once, and what had changed each time."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from workbench.diagnostics import source_lines, source_usage, writers
from workbench.diagnostics.frame_trace import FrameTrace
from workbench.diagnostics.guard_text import FailedGuard
from workbench.diagnostics.source_lines import is_torch_file
from workbench.diagnostics.values import GRAD_MODE, PythonValue, TensorValue, Value
from workbench.diagnostics.writers import Writer

# The first aspect that differs is the cause. For example, a new number of dimensions is also a new shape.
_ASPECTS: dict[str, Callable[[TensorValue], str]] = {
    "type": lambda tensor: tensor.kind,
    "device": lambda tensor: tensor.device,
    "dtype": lambda tensor: tensor.dtype,
    "requires-grad": lambda tensor: str(tensor.requires_grad),
    "dimensions": lambda tensor: str(len(tensor.shape)),
    "placement": lambda tensor: str(tensor.placements),
    "shape": TensorValue.sizes,
    "strides": lambda tensor: str(list(tensor.strides or ())),
}
SIZE_CAUSES = ("shape", "dimensions", "placement", "size-one", "size-condition", "equal-sizes", "view")
_SUMMARIES = {
    "shape": "the shape of {} changed",
    "dimensions": "the number of dimensions of {} changed",
    "size-one": "a size of {} changed to or from 0 or 1",
    "size-condition": "a condition on a size of {} had a different result",
    "equal-sizes": "sizes of {} that had been equal are now different",
    "view": "{} is a view of a differently shaped tensor",
    "placement": "the placement of {} changed",
    "dtype": "the dtype of {} changed",
    "device": "the device of {} changed",
    "strides": "the strides of {} changed",
    "requires-grad": "requires_grad of {} changed",
    "python-value": "the Python value of {} changed",
    "training-mode": "the module switched between train() and eval()",
    "length": "the length or the keys of {} changed",
    "attribute": "{} was set in one call but not in another",
    "hooks": "a hook was added to {} or removed from it",
    "missing-gradient": "{} was None in one call but not in another",
    "dynamic-marks": "a tensor had other marks, such as mark_dynamic's, than in the earlier call",
    "type": "the type of {} changed",
    "identity": "{} is a different object",
    "shared-wrapper": "several functions share one decorator's wrapper",
    "aliasing": "two arguments were the same tensor in one call but not in another",
    "grad-mode": "grad mode changed",
    "autocast": "autocast changed",
    "global-state": "torch's global setting {} changed",
    "backend": "it was compiled with another backend or other options",
    "other": "a guard failed, for a reason that the workbench doesn't know",
}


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
    observed: bool
    """Whether it happened in code that the user compiled. If not, it would happen if they did."""
    changed_by: str | None = None
    """The line or the scheduler that sets the value."""


@dataclass(frozen=True)
class Change:
    """A recompile, with the details that are needed to choose its fix."""

    row: Recompile
    trace: FrameTrace
    earlier: FrameTrace
    """The earlier compile that is most similar to this one."""
    compiles: int
    """How many times the function's code had been compiled before."""
    guard: FailedGuard
    writer: Writer | None

    @property
    def subject(self) -> str | None:
        return self.guard.subject

    @property
    def is_of_another_object(self) -> bool:
        """Whether the value belongs to another object than before, such as the next layer of a model."""
        return _is_of_another_object(self.subject or "", self.earlier, self.trace)

    @property
    def is_only_computed_with(self) -> bool:
        """Whether it is a number that a tensor could stand in for, as far as the guard's line shows."""
        use = (
            source_usage.use_of(self.row.argument or "", self.guard.code or "") if self.row.argument else None
        )
        return self.row.cause == "python-value" and self.kind() in ("int", "float") and use == "arithmetic"

    @property
    def has_grown(self) -> bool:
        old, new = self.values()
        return (
            isinstance(old, TensorValue)
            and isinstance(new, TensorValue)
            and len(old.shape) == len(new.shape)
            and old.shape != new.shape
            and all(was <= now for was, now in zip(old.shape, new.shape, strict=True))
        )

    @property
    def is_growing_kv_cache(self) -> bool:
        file = (
            source_lines.with_slashes(self.writer.source.file) if self.writer and self.writer.source else ""
        )
        return self.has_grown and file.endswith("/transformers/cache_utils.py")

    def values(self) -> tuple[Value | None, Value | None]:
        return self.earlier.values.get(self.subject or ""), self.trace.values.get(self.subject or "")

    def tensors(self) -> Iterator[tuple[str, TensorValue, TensorValue]]:
        """Yields the name, old value and new value of each changed tensor. A guard names only the first."""
        for name, old, new in _changed_tensors(self.earlier, self.trace):
            yield self.trace.naming(name), old, new

    def kind(self) -> str | None:
        """The name of the new value's type."""
        new = self.trace.values.get(self.subject or "")
        return None if new is None else new.kind


def changes(
    traces: Sequence[FrameTrace],
    runs: Mapping[FrameTrace, int],
    phases_s: Mapping[FrameTrace, dict[str, float]],
    most_compared: int = 0,
) -> Iterator[Change]:
    """With `most_compared`, only that many of a function's latest compiles are searched for the nearest."""
    compiled: dict[object, list[FrameTrace]] = defaultdict(list)
    for trace in traces:
        same_code = compiled[id(trace.code), trace.is_users]
        # All of torch's built-in layers enter Dynamo through one function, so Dynamo counts each new layer as
        # a recompile of that function.
        latest = same_code[-most_compared:]
        same_layer = [earlier for earlier in latest if earlier.wrapped_id == trace.wrapped_id]
        if candidates := same_layer or (latest if trace.limit_hit else []):
            earlier, guard = _nearest(trace, candidates)
            guard = _refined(guard, earlier, trace)
            compile_s = None if trace.limit_hit else sum(phases_s.get(trace, {}).values())
            eager_calls = (0 if trace.raised else runs.get(trace)) if trace.limit_hit else None
            writer = _writer(guard, earlier, trace)
            row = _row(guard, earlier, trace, compile_s, eager_calls)
            row = dataclasses.replace(row, changed_by=str(writer) if writer else None)
            yield Change(row, trace, earlier, len(same_code), guard, writer)
        if trace.compiled_code is not None:
            same_code.append(trace)


def summary(cause: str, argument: str | None, subject: str | None = None) -> str:
    unnamed = "a result from before the graph break" if (subject or "").startswith("___stack") else "an input"
    return _SUMMARIES[cause].format(f"`{argument}`" if argument else unnamed)


def _is_of_another_object(subject: str, earlier: FrameTrace, trace: FrameTrace) -> bool:
    for name, now in trace.object_ids.items():
        if subject.startswith(f"{name}.") and trace.naming(name) == "self":
            return earlier.object_ids.get(name, now) != now
    return False


def _writer(guard: FailedGuard, earlier: FrameTrace, trace: FrameTrace) -> Writer | None:
    # These change by a call, such as eval() or backward(), and not by an assignment to the subject.
    is_assigned = guard.cause not in ("training-mode", "requires-grad", "hooks", "missing-gradient", "view")
    if guard.subject is None or not is_assigned or _is_of_another_object(guard.subject, earlier, trace):
        return None
    return writers.in_traced_code(guard.subject, earlier.side_effects) or trace.writers.get(guard.subject)


def _nearest(trace: FrameTrace, candidates: Sequence[FrameTrace]) -> tuple[FrameTrace, FailedGuard]:
    """Picks the most similar earlier compile. All have a failed guard, but this one's shows what changed."""
    guards = {guard.compile_id: guard for guard in trace.failed_guards}

    def distance(earlier: FrameTrace) -> tuple[bool, bool, int]:
        guard = guards.get(earlier.compile_id)
        differing = sum(_differences(earlier.values.get(name), new) for name, new in trace.values.items())
        return _wrap_different_things(earlier, trace), guard is None or guard.cause == "backend", differing

    earlier = min(reversed(candidates), key=distance)
    if earlier.compile_id in guards:
        return earlier, guards[earlier.compile_id]
    # Dynamo gives no reason if it cached the compiles under different objects.
    subject = next(iter(earlier.matched_by_id), None)
    return earlier, FailedGuard(None, "", "identity" if subject else "other", subject)


def _wrap_different_things(earlier: FrameTrace, trace: FrameTrace) -> bool:
    return trace.naming.is_wrapper and earlier.naming.function != trace.naming.function


def _differences(old: Value | None, new: Value) -> int:
    if old != new and isinstance(old, TensorValue) and isinstance(new, TensorValue):
        return sum(aspect(old) != aspect(new) for aspect in _ASPECTS.values()) - (old.shape != new.shape)
    return old != new


def _changed_tensors(
    earlier: FrameTrace, trace: FrameTrace
) -> Iterator[tuple[str, TensorValue, TensorValue]]:
    for name, new in trace.values.items():
        old = earlier.values.get(name)
        if isinstance(old, TensorValue) and isinstance(new, TensorValue) and old != new:
            yield name, old, new


def _refined(guard: FailedGuard, earlier: FrameTrace, trace: FrameTrace) -> FailedGuard:
    """Refines the cause from the frame's values. They say more than a guard, especially for subclasses."""
    if _wrap_different_things(earlier, trace):
        return FailedGuard(
            None, guard.text, "shared-wrapper", None, earlier.naming.function, trace.naming.function
        )
    cause, subject = guard.cause, guard.subject
    is_enclosed = (subject or "").removesuffix(".__code__") in trace.code.co_freevars
    if trace.naming.is_wrapper and cause == "identity" and is_enclosed:
        return FailedGuard(None, guard.text, "shared-wrapper")  # One function has the decorator twice.
    changed = {name: (old, new) for name, old, new in _changed_tensors(earlier, trace)}
    if cause in ("placement", "other") or (cause in _ASPECTS and cause != "type" and subject not in changed):
        holders = (name for name in changed if subject is None or subject.startswith(f"{name}."))
        subject = next(holders, subject)
    if subject in changed and (cause in _ASPECTS or cause == "other"):
        old, new = changed[subject]
        differing = [name for name, aspect in _ASPECTS.items() if aspect(old) != aspect(new)]
        is_kept = guard.is_symbolic if cause == "strides" else cause in differing and cause != "shape"
        cause = cause if is_kept else differing[0]
        if cause == "shape":
            cause = _cause_of_new_shape(old, new, is_dynamic=trace.is_dynamic)
    elif cause == "size-one" and subject in changed and not has_size_gone_to_or_from_one(*changed[subject]):
        cause = "size-condition"  # One guard checks both bounds, but describes only the lower one.
    elif cause == "device" and earlier.values.get(GRAD_MODE) != trace.values.get(GRAD_MODE):
        cause, subject = "grad-mode", GRAD_MODE  # Inference mode shows in a tensor's dispatch keys.
    elif cause in ("identity", "python-value") and subject is not None:
        cause = _cause_by_values(guard, earlier.values.get(subject), trace.values.get(subject))
    if cause == "type" and (subject or "").endswith(".grad"):
        cause = "missing-gradient"
    return dataclasses.replace(guard, cause=cause, subject=subject)


def _cause_of_new_shape(old: TensorValue, new: TensorValue, *, is_dynamic: bool) -> str:
    """Picks out the new shapes that ``dynamic=True`` doesn't cover."""
    pairs = list(zip(old.shape, new.shape, strict=True))
    changed = [(was, now) for was, now in pairs if was != now]
    if changed and all(min(pair) < 2 for pair in changed):
        return "size-one"
    # Equal sizes get one symbol, which is static if the code needs any of them to be.
    was_tied = any((was, was) in pairs for was, _ in changed)
    return "equal-sizes" if is_dynamic and was_tied and new.kind != "Parameter" else "shape"


def has_size_gone_to_or_from_one(old: TensorValue, new: TensorValue) -> bool:
    return any(was != now and min(was, now) < 2 for was, now in zip(old.shape, new.shape, strict=False))


def _cause_by_values(guard: FailedGuard, old: Value | None, new: Value | None) -> str:
    """Tells a change of value, of type and of object apart, which the guard alone can't do.

    Dynamo guards some constants by identity, and a new type fails whichever guard is checked first.
    """
    if (guard.subject or "").endswith(".training"):
        return "training-mode"
    if isinstance(new, PythonValue) and new.is_constant:
        return "type" if isinstance(old, TensorValue) else "python-value"
    is_new_type = new is not None and (
        guard.text.endswith("is None") or (old is not None and old.kind != new.kind)
    )
    return "type" if is_new_type else guard.cause


def _row(
    guard: FailedGuard,
    earlier: FrameTrace,
    trace: FrameTrace,
    compile_s: float | None,
    eager_calls: int | None,
) -> Recompile:
    subject = guard.subject or ""
    is_named = subject and not subject.startswith(("<", "___stack"))
    # Messages put the name between backticks, by which a report without source finds it.
    argument = (guard.variable or trace.naming(subject)).replace("`", "'") if is_named else None
    old = _as_text(earlier.values.get(subject), guard.cause) or guard.old
    new = _as_text(trace.values.get(subject), guard.cause) or guard.new
    if old == new or guard.cause == "hooks":
        old = new = None
    where = guard.source if guard.source and not source_lines.is_machinery(guard.source.file) else None
    where = where or source_lines.innermost_own(trace.callers) or trace.source
    return Recompile(
        function=trace.naming.function if trace.naming.is_wrapper else trace.source.function,
        guard=guard.text or None,
        limit_hit=trace.limit_hit,
        compile_s=compile_s,
        file=where.file,
        line=where.line,
        cause=guard.cause,
        summary=summary(guard.cause, argument, subject),
        argument=argument,
        old=old,
        new=new,
        eager_calls=eager_calls,
        library=None if is_torch_file(trace.source.file) else source_lines.library_of(trace.source.file),
        observed=trace.is_users,
    )


def _as_text(value: Value | None, cause: str) -> str | None:
    if isinstance(value, TensorValue) and cause in SIZE_CAUSES:
        return value.sizes()
    if isinstance(value, TensorValue) and cause in _ASPECTS:
        return _ASPECTS[cause](value)
    return None if value is None else str(value)
