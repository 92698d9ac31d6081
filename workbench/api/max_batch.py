"""Finds the largest batch that fits in a memory limit, from estimates."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

from workbench.api.arguments import checked_arguments
from workbench.dynamo.step import Step
from workbench.errors import OptionError
from workbench.options import Options, bytes_in
from workbench.prediction import devices
from workbench.prediction.batch_arguments import Arguments, BatchArguments
from workbench.prediction.batch_search import BatchSearch
from workbench.prediction.data_parallel import EstimatedWorld
from workbench.prediction.estimator import Estimate, estimate_step
from workbench.prediction.optimizers import OptimizerChoice
from workbench.state.exclusive import one_thread_at_a_time
from workbench.state.randomness import generators_kept
from workbench.state.tensor_store import TensorStore


def max_batch(
    fn: Callable[..., Any],
    make_args: Callable[[int], Any],
    memory_limit: int | float | str,
    *,
    optimizer: OptimizerChoice = None,
    device: devices.DeviceChoice = None,
    backward: bool | None = None,
    loss: Callable[[Any], Any] | None = None,
) -> int:
    """Returns the largest batch whose eager step fits in `memory_limit`, in bytes or as text.

    `make_args` maps a batch size to the tuple of arguments, a lone tensor, or a dict of keyword arguments.
    The peak is that of `estimate`, which has the same options. No step runs and no large batch is allocated,
    so the limit may be that of another machine.

    >>> max_batch(model, lambda n: torch.randn(n, 3, 224, 224), "80GiB", optimizer="sgd", device="cuda")
    """
    checked_arguments(fn, (), None)
    if not callable(make_args):
        raise OptionError(
            f"make_args must be a function from a batch size to arguments, not {type(make_args).__name__}."
        )
    limit_bytes, target = bytes_in("memory_limit", memory_limit), devices.resolve(device)
    options, world = Options(backward=backward, loss=loss), EstimatedWorld.of(1, None)

    def estimate(arguments: Arguments) -> Estimate:
        with generators_kept(), contextlib.closing(TensorStore()) as tensor_store:
            step = Step(fn, arguments.args, arguments.kwargs, options, tensor_store)
            return estimate_step(step, optimizer, world, target or arguments.gpu)

    with one_thread_at_a_time(), generators_kept():
        found = BatchSearch(BatchArguments(make_args), estimate, limit_bytes).run()
    for message in found.warnings:
        warnings.warn(message, stacklevel=2)
    return found.batch
