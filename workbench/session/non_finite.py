"""Finds the first NaN or infinity of a session's step or job, if its results have any."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable

import torch

from workbench.compat.dynamo import callbacks, tracing
from workbench.distributed import lockstep
from workbench.dynamo.step import Step
from workbench.errors import describe
from workbench.measure.device_health import require_working_gpu
from workbench.measure.non_finite.names import tensor_names
from workbench.measure.non_finite.nodes import node_in_words
from workbench.measure.non_finite.origins import FirstNonFinite
from workbench.measure.non_finite.report import finding_of
from workbench.measure.non_finite.search import search
from workbench.measure.non_finite.tracer import Named, NonFiniteTracer
from workbench.record.schema import Finding
from workbench.session.session import Session
from workbench.state import interrupts
from workbench.watch import non_finite as jobs
from workbench.watch.observation import Observation

_SEEDED = "The gradients of its outputs were made up for this backward pass."


def first_non_finite(session: Session) -> list[Finding]:
    """Runs nothing if the results that the session already has are finite, unless they use float16."""
    if lockstep.team() is not None:
        return []
    try:
        if session.step is not None:
            found = _of_step(session, session.step)
        else:
            assert session.observation is not None
            found = _of_job(session, session.observation)
    except Exception as error:
        _log(session, error)
        message = f"Some results hold NaN or infinity, and the search for the first failed: {describe(error)}"
        fix = "It may be a mask's. The traceback is in log.txt, in the run's folder."
        found = Finding("replay-failed", "warning", message, fix)
    return [found] if found else []


def _of_step(session: Session, step: Step) -> Finding | None:
    if step.has_finite_results and not _uses_float16(step):
        return None
    session.settings.announce("looking for the first NaN or infinity")
    if (first := search(functools.partial(_trace, step))) is None:
        return None
    return _finding(session, first, "the step", is_seeded=bool(step.seeds.tensors()))


def _of_job(session: Session, job: Observation) -> Finding | None:
    if (found := jobs.first_in_samples(job)) is None:
        return jobs.unlocated(job)
    first, sample = found
    return _finding(session, first, f"a replay of {sample.model.name}", is_seeded=True)


def _trace(step: Step, make_tracer: Callable[[Named], NonFiniteTracer]) -> FirstNonFinite | None:
    with callbacks.all_eager(), step.from_the_start():
        names = tensor_names(step.fn, *step.arguments, step.state.outermost_modules())
        tracer = make_tracer(names)
        with step.ambient.applied(), tracer:
            output, loss = step.forward(tracing.uncompiled(step.fn))
        if step.has_backward:
            arguments = step.backward_arguments(output, loss)
            with step.ambient.for_backward().applied(), tracer:
                torch.autograd.backward(*arguments)
        first = tracer.first_in(step.results(output, loss), names)
        return first or (tracer.first_overflow() if _uses_float16(step) else None)


def _uses_float16(step: Step) -> bool:
    """Ordinary values overflow only there, and the results needn't show it."""
    return torch.float16 in step.state.mutations.dtypes and step.fits_under is None


def _finding(session: Session, first: FirstNonFinite, subject: str, *, is_seeded: bool) -> Finding:
    try:
        node = node_in_words(first.origin, session.split())
    except Exception as error:  # The line and the operator are known without it.
        _log(session, error)
        node = None
    remark = _SEEDED if is_seeded and first.origin.is_in_backward else ""
    return finding_of(first, subject=subject, node=node, remark=remark)


def _log(session: Session, error: Exception) -> None:
    interrupts.check()
    require_working_gpu()
    session.output_capture.add("".join(traceback.format_exception(error)))
