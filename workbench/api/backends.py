"""Gives backends to use outside the workbench: the best mix of a run, and Thunder."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from workbench.analysis.best import best_single
from workbench.api.run import Run, live_state_of
from workbench.backends import registry
from workbench.backends.mixed import MixedBackend
from workbench.compat.thunder import api as thunder_api
from workbench.errors import WorkbenchError
from workbench.options import BackendChoice


def mixed_backend(run: Run, backends: BackendChoice = ()) -> Callable[..., Any]:
    """A ``torch.compile`` backend that gives each subgraph to its entry in ``run.best_backends()``.

    A loaded run knows its backends by name. Pass in `backends` those that were functions.

    >>> compiled = torch.compile(model, backend=mixed_backend(run))
    """
    run = run.rank()
    best = run.best_backends()
    default = best_single(run.totals) or next(iter(best["backend"].dropna()), None)
    if default is None:
        raise WorkbenchError(f"No backend was correct on any subgraph of run {run.id}, so there is no mix.")
    known = {**getattr(live_state_of(run), "backends", {}), **registry.resolve(backends)}
    for label in {default, *best["backend"].dropna()} - known.keys():
        if (name := run.meta["backend_names"][label]) is None:
            raise WorkbenchError(
                f"{label!r} was a function, which a stored run doesn't hold. Pass it in backends=."
            )
        known.update(registry.resolve({label: name}))
    return MixedBackend(best, run.nodes, known, default)


def load_thunder() -> ModuleType:
    """The ``thunder`` module. A plain ``import thunder`` fails on torch 2.13 and newer."""
    return thunder_api.load()
