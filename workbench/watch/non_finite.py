"""Looks for the first NaN or infinity of a watched job, in eager replays of its samples."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from workbench.compat.dynamo import callbacks
from workbench.diagnostics.source_lines import innermost
from workbench.dynamo.gradients import GradientSeeds, dense_values
from workbench.measure.non_finite.names import tensor_names
from workbench.measure.non_finite.origins import FirstNonFinite
from workbench.measure.non_finite.search import search
from workbench.measure.non_finite.tracer import Named, NonFiniteTracer
from workbench.record.schema import Finding
from workbench.state import interrupts
from workbench.state.finite import are_finite
from workbench.state.objects import leaves
from workbench.state.tensor_store import TensorStore
from workbench.state.user_state import UserState, live_leaves
from workbench.watch.models import weights_of
from workbench.watch.observation import Observation
from workbench.watch.samples import Sample, output_tensors

_MOST_SAMPLES = 16


def first_in_samples(job: Observation) -> tuple[FirstNonFinite, Sample] | None:
    """A job that trains is judged by its own losses, weights and gradients, and any other by its outputs."""
    suspects = [sample for sample in job.samples if not sample.has_finite_outputs]
    if job.bad_loss is not None or (job.has_backward and not _has_ended_well(job)):
        suspects = [s for s in job.samples if not s.has_finite_outputs or s.gradients.outputs]
    else:
        suspects = [sample for sample in suspects if not sample.gradients.outputs]
    # A backward pass comes after all the forward calls of its step, and would inherit their NaN.
    in_backward = None
    for sample in suspects[:_MOST_SAMPLES]:
        if _has_later_bad_weights(sample) or (first := search(functools.partial(_replay, sample))) is None:
            continue
        if not first.origin.is_in_backward:
            return first, sample
        in_backward = in_backward or (first, sample)
    return in_backward


def unlocated(job: Observation) -> Finding | None:
    """What can be said of a job whose losses or weights went wrong, if no sample shows where."""
    sources = "another step, or from code outside the models"
    if any(sample.model.is_compiled or sample.model.has_compiled_parts for sample in job.samples):
        sources = f"the job's compiled code, from {sources}"
    elsewhere = f"No eager replay of a sampled call makes it, so it comes from {sources}."
    is_lost = any(map(_has_later_bad_weights, job.samples))
    if is_lost:
        elsewhere = "The weights from before were too large to copy, so the calls couldn't be searched."
    in_a_function = "To search all of a step, put it in a function, and pass that to wb.profile."
    if (loss := job.bad_loss) is not None:
        step = max(loss.step - loss.has_bad_weights, 0)
        message = f"The loss of step {loss.step} is the job's first that is {_word(loss.value)}"
        message += ", and some weights weren't finite by then." if loss.has_bad_weights else "."
        fix = in_a_function
        if step != job.window.start and not is_lost:
            fix = f"Capture again with steps='{step}:{step + 1}', to sample that step. {in_a_function}"
        where = (loss.line.file, loss.line.line) if loss.line else ()
        return Finding("non-finite", "error", f"{message} {elsewhere}", fix, *where)
    if job.has_backward and not are_finite(_parameters(job)):
        message = f"After the job, some of its weights are NaN or infinite. {elsewhere}"
        return Finding("non-finite", "error", message, f"Capture a later step with steps=. {in_a_function}")
    return None


def _has_later_bad_weights(sample: Sample) -> bool:
    """A replay would blame the weights that weren't copied, and that the job has spoilt since."""
    return not are_finite(weight for weight in sample.model.unsaved_changes() if weight.requires_grad)


def _word(value: float) -> str:
    return "NaN" if value != value else "infinite"


def _parameters(job: Observation) -> list[Tensor]:
    modules = [module for sample in job.samples for module in sample.model.modules]
    return [weight for weight in weights_of(list(dict.fromkeys(modules))) if weight.requires_grad]


def _has_ended_well(job: Observation) -> bool:
    return are_finite(t for weight in _parameters(job) for t in (weight, weight.is_leaf and weight.grad))


def _replay(sample: Sample, make_tracer: Callable[[Named], NonFiniteTracer]) -> FirstNonFinite | None:
    model, all_leaves = sample.model, live_leaves()
    with interrupts.ExitStack() as stack:
        stack.enter_context(model.as_it_was(sample.settings, model.load_weights()))
        tensor_store = stack.enter_context(contextlib.closing(TensorStore()))
        args, kwargs = sample.arguments.load()
        roots = {"self": model.target, "args": args, "kwargs": kwargs}
        state = UserState(roots, tensor_store, with_gradients=all_leaves)
        stack.callback(state.restore_thoroughly)
        for leaf in all_leaves:
            leaf.grad = None
        sample.stepped_gradients.put_back()
        names = tensor_names(model.target, args, kwargs, model.modules)
        tracer = make_tracer(names)
        tracer.caller = innermost(sample.callers)
        with callbacks.all_eager(), state.dry_running(), tracer:
            with sample.ambient.applied():
                output = model.call(*args, **kwargs)
            outputs = output_tensors(output)
            reached = [dense_values(t) for n, t in enumerate(outputs) if n in sample.gradients.outputs]
            if reached := [tensor for tensor in reached if tensor.requires_grad]:
                with sample.ambient.for_backward().applied():
                    torch.autograd.backward(reached, _seeds(reached))
        named = ((f"`{name}`", value) for name, value in leaves(output, "output", into_objects=True))
        return tracer.first_in([*named, *(("a gradient", leaf.grad) for leaf in state.leaves())], names)


def _seeds(outputs: list[Tensor]) -> list[Tensor]:
    """An output with one element is taken to be a loss."""
    seeds = GradientSeeds().matching(outputs)
    return [torch.ones_like(seed) if seed.numel() == 1 else seed for seed in seeds]
