"""Searches for the settings under which a step is fastest, or needs the least memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from workbench.api.arguments import checked_arguments
from workbench.api.run import Run
from workbench.errors import OptionError, unknown_name
from workbench.options import Options, bytes_in, is_number
from workbench.tuning.choices import Compilers
from workbench.tuning.standings import Goal
from workbench.tuning.trial_runner import TuningJob
from workbench.tuning.tuner import Tuner
from workbench.views.progress import choose_progress

OPTIONS = (
    "name",
    "backends",
    "backward",
    "loss",
    "trace",
    "memory",
    "rtol",
    "atol",
    "items_per_step",
    "store",
)


def tune(
    fn: Callable[..., Any],
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    goal: str = "time",
    memory_limit: int | float | str | None = None,
    max_error: float | None = None,
    budget_s: float = 300,
    **options: Any,
) -> Run:
    """Tries compilers and settings on ``fn(*args, **kwargs)``, and writes the best as `run.recipe`.

    `goal` is "time" or "memory". `memory_limit` bounds the step's peak, in bytes or as text. `max_error`
    bounds the relative error of the results, and only with it are autocast and TF32 tried. The options are
    name, backends, backward, loss, trace, memory, rtol, atol, items_per_step and store, as in `profile`.

    >>> run = tune(model, (tokens,), {"labels": tokens}, memory_limit="6GiB")
    >>> print(run.recipe)
    """
    if goal not in ("time", "memory"):
        raise unknown_name("goal", goal, ("time", "memory"))
    if not (is_number(budget_s) and budget_s >= 0):
        raise OptionError(f"budget_s must be a number of seconds, not {budget_s!r}.")
    if max_error is not None and not (is_number(max_error) and max_error >= 0):
        raise OptionError(f"max_error must be a relative error such as 0.01, not {max_error!r}.")
    limit = None if memory_limit is None else bytes_in("memory_limit", memory_limit)
    checked = Options.for_function("tune", options, OPTIONS)
    compilers = Compilers.of(checked.backends if "backends" in options else ())
    job = TuningJob(
        fn, *checked_arguments(fn, args, kwargs), dataclasses.replace(checked, backends=()), compilers
    )
    wanted = Goal(goal, limit, max_error and float(max_error), float(budget_s))
    return Run(Tuner(job, wanted, choose_progress(), has_own_backends="backends" in options).run())
