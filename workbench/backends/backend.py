"""Defines `Backend`, which holds all that the workbench needs to know about a compiler."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from workbench.backends.variant_settings import NO_SETTINGS, VariantSettings
from workbench.compat.dynamo.tracing import Compiler
from workbench.record.schema import Finding


@dataclass(frozen=True)
class Script:
    """How a repro script sets up the backend: code to run first, and an argument for ``torch.compile``."""

    backend: str | None
    """The source text of the ``backend=`` argument, or None for eager."""
    setup: str = ""
    as_cuda_graph: bool = False


@dataclass(frozen=True, eq=False)
class Backend:
    compile: Compiler | None
    """A Dynamo backend, ``compile(gm, example_inputs)``. With None, the user's code runs without Dynamo."""
    start: Callable[[torch.device], None] | None = None
    """Does the work that is needed once per process, so that it doesn't count as a graph's compile time.

    Raises UnavailableError if the backend can't work on this machine.
    """
    cuda_graphs: bool = False
    with_node_ranges: Compiler | None = None
    """The same backend with a profiler range around each node. None if ranges would prevent its fusion."""
    remarks: Callable[[GraphModule], Iterable[Finding]] | None = None
    """Gives findings about how the backend handles a graph, such as a fallback to another compiler."""
    name: str | None = None
    """The name that the registry knows this backend by, or None for a function of the user's."""
    script: Script | None = None
    warmup: Callable[[], Callable[[], None]] | None = None
    """Returns a job that does the CPU part of `start`, which a background thread may run in advance."""
    release: Callable[[], None] | None = None
    """Frees every CUDA graph that the backend has recorded. Its compiled code records anew if it runs again.

    Inductor and Dynamo's ``cudagraphs`` have none, because their graphs share one pool with the user's own.
    """
    settings: VariantSettings = NO_SETTINGS
    """Those of the `wb.variant` that this backend was given as."""

    @property
    def is_plain_eager(self) -> bool:
        return self.compile is None and not self.settings


EAGER = Backend(None)
