"""Pickles a job for the workers, with the settings and generators that it runs under."""

from __future__ import annotations

import contextlib
import random
import sys
import sysconfig
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from workbench.compat import compiler_config
from workbench.compat.dynamo import tracing
from workbench.compat.inductor import compilers
from workbench.state.ambient import Ambient
from workbench.tuning.trial_runner import TuningJob


def save(job: TuningJob, path: Path) -> None:
    """Raises whatever stops the job from being pickled."""
    config = compiler_config.set_by_the_user()
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    surroundings = Ambient.current(), config, random.getstate(), np.random.get_state(), gpu
    backends = [*job.compilers.functions.values(), *job.compilers.registered.values()]
    with _users_modules_by_value([job.fn, *backends]):
        torch.save(
            (job, surroundings), path, pickle_module=types.SimpleNamespace(__name__="", Pickler=_Pickler)
        )


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if parts := tracing.parts_of_compiled(obj):
            return _applied, parts
        if isinstance(obj, torch.nn.Parameter) and obj.grad is not None:
            return (*obj.__reduce_ex__(self.proto)[:2], obj.grad, None, None, _set_gradient)
        if isinstance(obj, torch.nn.Module) and tracing.is_compiled(obj) and tracing.uncompiled(obj) is obj:
            return object.__new__, (type(obj),), vars(obj)  # Its own state leaves Module.compile() out.
        reduced = super().reducer_override(obj)
        if isinstance(obj, types.FunctionType) and reduced is not NotImplemented:
            return (_without_its_module, (reduced[0], *reduced[1]), *reduced[2:])
        return reduced


def _applied(decorator: Callable[[Any], Any], fn: Any) -> Any:
    return decorator(fn)


def _set_gradient(weight: torch.Tensor, gradient: torch.Tensor) -> None:
    weight.grad = gradient


def _without_its_module(make: Callable[..., types.FunctionType], *args: Any) -> types.FunctionType:
    """Dynamo would look its globals up in the module that ``__name__`` names, which lacks them here."""
    function = make(*args)
    function.__globals__.pop("__name__", None)
    return function


def load(path: Path) -> tuple[TuningJob, Ambient]:
    """Gives this process the settings of the one that has saved the job, so only a worker may call it."""
    job, (ambient, config, python_state, numpy_state, gpu) = torch.load(path, weights_only=False)
    compiler_config.assign(config)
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
