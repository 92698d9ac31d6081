"""Measures candidates beside the code as it stands. This is what runs in the worker process."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workbench.backends.backend import EAGER, Backend
from workbench.backends.variant_settings import VariantSettings
from workbench.compat.dynamo import tracing
from workbench.compat.inductor import provenance
from workbench.compat.runtime.dispatch import storages_in, tensors_in
from workbench.errors import WorkbenchError
from workbench.measure.outcome import Outcomes
from workbench.measure.settings import Settings
from workbench.measure.step_comparison import StepComparison
from workbench.measure.workload import Runner
from workbench.options import Options
from workbench.planning.module_plan import ModulePlan, modules_to_checkpoint
from workbench.state import interrupts
from workbench.tuning.choices import BASELINE, Choices, Compilers
from workbench.tuning.model_access import find_model, unwrapped, with_copied_models
from workbench.tuning.recipe import optimize_of
from workbench.tuning.screen import BlockScreen
from workbench.tuning.step_facts import StepFacts, facts_of
from workbench.tuning.without_dropout import WithoutDropout


@dataclass(frozen=True)
class TuningJob:
    fn: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    options: Options
    compilers: Compilers


class TrialRunner:
    """`start` must be called first. Candidates stay compiled for as long as later calls name them."""

    def __init__(self, job: TuningJob, announce: Callable[[str], None], log: Callable[[str], None]) -> None:
        self._job, self._settings = job, Settings(announce=announce, log=log)
        self._comparison = StepComparison(job.args, job.kwargs, job.options, self._settings)
        self._screen = BlockScreen(job.fn, job.args, job.kwargs, job.options, self._settings)
        self._drops_autograd = False
        self._kept: set[str] = set()

    def start(self) -> StepFacts:
        """Inference is measured without autograd, so that no candidate wins merely by turning it off."""
        job = self._job
        self._add_baseline()
        if self._comparison.step_of(BASELINE).records_unused_autograd:
            self._comparison.close()
            self._comparison = StepComparison(job.args, job.kwargs, job.options, self._settings)
            self._drops_autograd = True
            self._add_baseline()
        step, workload = self._comparison.step_of(BASELINE), self._comparison.variants[BASELINE].workload
        eager = Runner(workload, workload.compile(EAGER))
        self._facts = facts_of(step, eager, job.args, job.kwargs, drops_autograd=self._drops_autograd)
        return self._facts

    def close(self) -> None:
        with interrupts.ExitStack() as stack:
            stack.callback(self._comparison.close)
            stack.callback(self._screen.close)

    def measure(
        self, candidates: Sequence[Choices], kept: Sequence[Choices], *, is_new: bool, **changes: Any
    ) -> Outcomes:
        """Times the candidates beside the baseline. If `is_new`, the last of all of them is checked."""
        labels = [BASELINE, *(choices.label for choices in candidates)]
        for label in self._kept - {*labels, *(choices.label for choices in kept)}:
            self._comparison.remove(label)
            self._kept.remove(label)
        for choices in candidates:
            self._add(choices)
        if any(variant.backend.compile for variant in self._comparison.variants.values()):
            provenance.load_inductor()  # now, so that it is in no candidate's compile time
        outcomes = self._comparison.measure(labels, checked=labels[-1:] if is_new else (), **changes)
        step = outcomes[labels[-1]].phases["step"]
        is_eager = bool(candidates) and candidates[-1].compiler is None
        if is_new and is_eager and step.check == "statistical" and candidates[-1].lowers_precision:
            with WithoutDropout():
                again = self._comparison.measure([BASELINE, labels[-1]], is_timed=False, measures_peak=False)
            step.relative_error = again[labels[-1]].phases["step"].relative_error
        return outcomes

    def screen(self, choices: Choices, other: Choices) -> str | None:
        with self._grad_mode():
            return self._screen.why_hopeless(choices, other, self._job.compilers, self._facts)

    def plan(self, memory_limit: int) -> ModulePlan:
        """If a function calls the model, that call is planned, with room for what else the step holds."""
        job, facts = self._job, self._facts
        self._settings.announce("planning checkpoints")
        found = find_model(unwrapped(job.fn)[1])
        assert found is not None
        model = tracing.uncompiled(found[1])
        if facts.model == "fn":
            return modules_to_checkpoint(model, job.args, job.kwargs, [memory_limit], job.options)[0]
        args, kwargs = self._first_call_of(model)
        own = [*model.parameters(), *model.buffers(), *tensors_in((args, kwargs))]
        other_bytes = max(
            facts.resident_bytes - sum(storage.nbytes() for storage in set(storages_in(own))), 0
        )
        options = dataclasses.replace(job.options, loss=None)
        plan = modules_to_checkpoint(model, args, kwargs, [max(memory_limit - other_bytes, 1)], options)[0]
        return dataclasses.replace(plan, peak_bytes=plan.peak_bytes + other_bytes)

    def _first_call_of(self, model: torch.nn.Module) -> tuple[Sequence[Any], Mapping[str, Any]]:
        calls: list[Any] = []
        with model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
            self._comparison.step_of(BASELINE).runs_eagerly()
        if not calls:
            raise WorkbenchError("the step doesn't call the model as a module, so there is no call to plan")
        return calls[0]  # type: ignore[no-any-return]

    def _add_baseline(self) -> None:
        with self._grad_mode():
            self._comparison.add(BASELINE, self._job.fn, Backend(tracing.as_written), may_fail=False)
        if BASELINE not in self._comparison.variants:
            error = self._comparison.measure([BASELINE])[BASELINE].phases["step"].error
            raise WorkbenchError(
                f"The step runs out of memory as it stands, so no candidate could be checked ({error}). Tune "
                "it with a smaller batch, and a memory_limit that is smaller in proportion."
            )

    def _add(self, choices: Choices) -> None:
        if choices.label not in self._kept:
            self._kept.add(choices.label)
            settings = VariantSettings(wrap=functools.partial(self._optimized, choices))
            with self._grad_mode():
                self._comparison.add(
                    choices.label, self._job.fn, Backend(tracing.as_written, settings=settings)
                )
            if choices.changes_the_model and choices.label in self._comparison.variants:
                self._require_the_copy(choices.label)

    def _optimized(self, choices: Choices, fn: Any) -> Any:
        fn = with_copied_models(fn) if choices.changes_the_model else fn
        return optimize_of(choices, self._facts, self._job.compilers)(fn)

    def _require_the_copy(self, label: str) -> None:
        """Otherwise the candidate would be measured without its changes, and pasted with them."""
        found = find_model(unwrapped(self._job.fn)[1])
        called = self._comparison.step_of(label).state.outermost_modules()
        if found is not None and not set(found[1].modules()).isdisjoint(called):
            self._comparison.remove(label)
            self._kept.remove(label)
            raise WorkbenchError(
                "the step also reaches the model in another way, so no copy can stand for it"
            )

    @contextlib.contextmanager
    def _grad_mode(self) -> Iterator[None]:
        with torch.no_grad() if self._drops_autograd else contextlib.nullcontext():
            yield
