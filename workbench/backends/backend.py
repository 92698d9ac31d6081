"""What the workbench needs to know of a backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.compat.routing import Compiler


class UnavailableError(Exception):
    """This machine lacks something that the backend needs. The message says what, and the cure."""


@dataclass(frozen=True, eq=False)
class Backend:
    compile: Compiler | None
    """In Dynamo's form, ``compile(gm, example_inputs)``. None runs the user's code without Dynamo."""
    start: Callable[[torch.device], None] | None = None
    """Does the work that is needed once in a process, so that no graph's compile time holds it."""
    cuda_graphs: bool = False
