"""Pickles a job for the workers, with the settings and generators that it runs under."""

from __future__ import annotations

import contextlib
import random
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from workbench.compat import compiler_config
from workbench.compat.inductor import compilers
from workbench.state.ambient import Ambient
from workbench.tuning.trial_runner import TuningJob


def save(job: TuningJob, path: Path) -> None:
    """Raises whatever stops the job from being pickled."""
    config = {k: v for k, v in compiler_config.current().items() if isinstance(v, int | float | str | None)}
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    surroundings = Ambient.current(), config, random.getstate(), np.random.get_state(), gpu
    backends = [*job.compilers.functions.values(), *job.compilers.registered.values()]
    with _users_modules_by_value([job.fn, *backends]):
        torch.save((job, surroundings), path, pickle_module=cloudpickle)


def load(path: Path) -> tuple[TuningJob, Ambient]:
    """Gives this process the settings of the one that has saved the job, so only a worker may call it."""
    job, (ambient, config, python_state, numpy_state, gpu) = torch.load(path, weights_only=False)
    compiler_config.assign(compiler_config.differences(config, compiler_config.current()))
    random.setstate(python_state)
    np.random.set_state(numpy_state)
    if gpu is not None:
        torch.cuda.set_device(gpu)
    for name, backend in job.compilers.registered.items():
        compilers.register(name, backend)
    return job, ambient


@contextlib.contextmanager
def _users_modules_by_value(callables: list[Any]) -> Iterator[None]:
    """Importing the user's file again would run it again, and give a function's globals other values."""
    installed = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib", "stdlib"))
    owners = (getattr(each, "__self__", each) for each in callables)
    modules = {sys.modules.get(getattr(owner, "__module__", None) or "") for owner in owners}
    known = cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for module in filter(None, modules):
            is_users = not str(getattr(module, "__file__", None) or "").startswith(installed)
            if is_users and module.__name__ not in known and not module.__name__.startswith("workbench."):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
