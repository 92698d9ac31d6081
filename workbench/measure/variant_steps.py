"""Makes a whole step for each variant, so that different functions and settings can be compared."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from workbench.backends import registry
from workbench.backends.backend import Backend
from workbench.backends.variant_settings import VariantSettings
from workbench.compat import compiler_config
from workbench.compat.dynamo import callbacks, tracing
from workbench.dynamo.step import Step
from workbench.errors import OptionError
from workbench.measure import precision
from workbench.measure.comparison import dry_run_somehow
from workbench.measure.compile_cache import CompileCache
from workbench.measure.correctness.counterparts import Counterparts, Names
from workbench.measure.variant import CheckRule, Variant
from workbench.measure.whole_step import StepWorkload
from workbench.options import Options
from workbench.state import interrupts
from workbench.state.ambient import Ambient
from workbench.state.module_copies import faithful_copy
from workbench.state.tensor_store import TensorStore


@dataclasses.dataclass(eq=False)
class _Made:
    step: Step
    config: dict[str, Any]
    """The compilers' settings that the user's code has changed."""
    compilers: list[tracing.Compiler]
    """The backends of the compiled callables that it calls."""
    cache: CompileCache
    tensor_store: TensorStore
    workload: StepWorkload | None = None

    def close(self) -> None:
        with contextlib.closing(self.tensor_store), contextlib.closing(self.cache):
            self.step.close()


class VariantSteps:
    """The first variant that is added is the baseline, against which the others are checked.

    Variants of one function share a step, unless their settings change what even an eager run does.
    """

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, log: Callable[[str], None]
    ) -> None:
        self._args, self._kwargs, self._options, self._log = args, kwargs, options, log
        self._made: dict[object, _Made] = {}
        self._baseline: tuple[str, Step, Counterparts] | None = None

    def add(self, label: str, fn: Any, backend: Backend) -> Variant:
        """Runs the variant once, eagerly, and raises whatever that raises."""
        settings = backend.settings
        key = (label,) if settings.needs_own_step else id(fn)
        if key not in self._made:
            self._made[key] = self._make(fn, backend)
        made = self._made[key]
        if made.workload is None:
            names = self._names(label, made.step)
            made.workload = StepWorkload(
                made.step, made.cache, with_history=self._options.memory, names=names
            )
        if backend.compile is tracing.as_written:
            backend = registry.as_written(made.compilers, settings)
        config = {**made.config, **settings.config}
        context = functools.partial(compiler_config.patched, config) if config else None
        return Variant(label, made.workload, backend, context, self._rule(made.step, settings))

    def lost_changes(self) -> list[str]:
        return [change for made in self._made.values() for change in made.step.lost_changes()]

    def remove(self, variant: Variant) -> None:
        """Frees the step of a variant that shares it with no other."""
        for key in [key for key, made in self._made.items() if made.workload is variant.workload]:
            self._made.pop(key).close()

    def close(self) -> None:
        """Each step has saved the state that those before it left, so the last is undone first."""
        with interrupts.ExitStack() as stack:
            for made in self._made.values():
                stack.callback(made.close)
            self._made, self._baseline = {}, None

    def _make(self, fn: Any, backend: Backend) -> _Made:
        settings, config, tensor_store = backend.settings, dict[str, Any](), TensorStore()
        with contextlib.ExitStack() as on_failure, compiler_config.changes_undone(config):
            on_failure.callback(tensor_store.close)
            # The step keeps the global settings that `prepare` makes, and nothing else does.
            with Ambient.current().applied():
                if settings.prepare is not None:
                    fn = _prepared(fn, settings.prepare)
                if settings.wrap is not None:
                    fn = settings.wrap(fn)
                with settings.autocasting():
                    step = Step(fn, self._args, self._kwargs, self._options_for(fn, settings), tensor_store)
            on_failure.callback(interrupts.deferred()(step.close))
            is_ours = backend.compile is not tracing.as_written
            with callbacks.noting_compilers() as compilers:
                dry_run_somehow(
                    lambda b: step.dry_run(b.compile if b else None), [backend] if is_ours else [], self._log
                )
                if not is_ours and tracing.uncompiled(fn) is not fn:  # The dry run has left the wrapper out.
                    with callbacks.all_eager():
                        step.run(fn)
            step.state.restore()
            on_failure.pop_all()
        return _Made(step, config, compilers, CompileCache(), tensor_store)

    def _options_for(self, fn: Any, settings: VariantSettings) -> Options:
        """All variants do the same work: a backward pass if the baseline has one, and otherwise none."""
        options = self._options
        if settings.dynamic is not None:
            options = dataclasses.replace(options, dynamic=settings.dynamic)
        if self._baseline is not None and options.backward is None:
            baseline = self._baseline[1]
            if not baseline.has_backward and not baseline.runs_own_backward:
                options = dataclasses.replace(options, backward=False)
            elif baseline.has_backward and isinstance(fn, torch.nn.Module) and not fn.training:
                options = dataclasses.replace(options, backward=True)
        return options

    def _names(self, label: str, step: Step) -> Names:
        if self._baseline is None:
            self._baseline = label, step, Counterparts(step)
            return self._baseline[2].baseline
        return self._baseline[2].names_in(step)

    def _rule(self, step: Step, settings: VariantSettings) -> CheckRule:
        assert self._baseline is not None
        label, baseline, _ = self._baseline
        own, theirs = precision.lowest_chosen(step), precision.lowest_chosen(baseline)
        if settings.autocast or settings.prepare is not None:
            own = precision.lowest_used(step)
        is_lower = precision.is_lower(own, precision.lowest_used(baseline)) or (
            precision.is_lower(precision.lowest_chosen(step), theirs)
        )
        return CheckRule(
            self._options.rtol,
            self._options.atol,
            against=label if label == "eager" else repr(label),
            precision=own if is_lower else None,
            allows_casts=is_lower or own != theirs,
        )


def _prepared(fn: Any, prepare: Callable[[Any], Any]) -> Any:
    """A function that changes the copy in place may return None."""
    module = faithful_copy(getattr(fn, "__self__", fn), {})
    module = module if (result := prepare(module)) is None else result
    if not callable(module):
        raise OptionError(f"prepare must return the module to run, not {type(module).__name__}.")
    return getattr(module, fn.__name__) if isinstance(fn, types.MethodType) else module


def require_a_module(label: str, fn: object, settings: VariantSettings) -> None:
    if settings.prepare is not None and not isinstance(getattr(fn, "__self__", fn), torch.nn.Module):
        raise OptionError(
            f"The variant {label!r} has prepare=, which needs a module or a method of one to copy, not "
            f"{type(fn).__name__}. Pass the module, and its loss as loss=."
        )
