"""What the workbench needs to know of a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.fx import GraphModule

from workbench.compat.dynamo.tracing import Compiler
from workbench.record.schema import Finding


@dataclass(frozen=True)
class Script:
    """How a repro script gets the backend: code to run first, and then an argument for ``torch.compile``."""

    backend: str | None
    """None for eager."""
    setup: str = ""
    as_cuda_graph: bool = False


@dataclass(frozen=True, eq=False)
class Backend:
    compile: Compiler | None
    """In Dynamo's form, ``compile(gm, example_inputs)``. None runs the user's code without Dynamo."""
    start: Callable[[torch.device], None] | None = None
    """Does the work that is needed once in a process, so that no graph's compile time holds it.

    Raises UnavailableError if the backend can't work here.
    """
    cuda_graphs: bool = False
    with_node_ranges: Compiler | None = None
    """The same backend with a range for each node. One that fuses has none, or they would stop it."""
    remarks: Callable[[GraphModule], Iterable[Finding]] | None = None
    """What the user should know about the way in which it takes a graph."""
    name: str | None = None
    """The name that gives this backend again; None for a function of the user's."""
    script: Script | None = None
    warmup: Callable[[], Callable[[], None]] | None = None
    """Gives the part of `start` on the CPU that another thread may do beforehand."""


EAGER = Backend(None)
