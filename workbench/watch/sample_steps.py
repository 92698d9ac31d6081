"""Makes a step of a job's sample, so that the call can be checked and timed like one that was profiled."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

from workbench.compat.dynamo import cure_settings
from workbench.dynamo.step import Step
from workbench.options import Options
from workbench.state import interrupts
from workbench.state.tensor_store import TensorStore
from workbench.watch.observation import Observation
from workbench.watch.samples import BackwardOf, Sample


@contextlib.contextmanager
def step_of(sample: Sample, job: Observation, options: Options) -> Iterator[Step]:
    """The step has had its dry run. It has a backward pass if the real call had one."""
    model = sample.model
    options = dataclasses.replace(
        options,
        backward=None if job.counts[BackwardOf(sample)] and options.backward is not False else False,
        dynamic=None if model.is_compiled else options.dynamic,
    )
    with interrupts.ExitStack() as stack:
        stack.enter_context(model.as_it_was(sample.settings, model.load_weights()))
        stack.enter_context(cure_settings.applied(sample.dynamo_config))
        tensor_store = stack.enter_context(contextlib.closing(TensorStore()))
        args, kwargs = sample.arguments.load()
        with sample.ambient.applied():
            step = Step(model.call, args, kwargs, options, tensor_store)
        stack.callback(step.close)
        step.dry_run()
        yield step
