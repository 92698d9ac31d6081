"""Marks steps for Inductor's CUDA graphs, and leaves torch's count of marked steps as it was.

While that count isn't 0, torch takes it that the user marks every step. It then no longer starts a step at
each compiled call, and a loop without marks records a new CUDA graph every time.
"""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator

import torch

_MODULE = "torch._inductor.cudagraph_trees"
# torch counts down from 0. These numbers are beyond its reach, and leave room for the marks of the step
# itself.
_unused_numbers = itertools.count(-(2**60), -(2**20))


@contextlib.contextmanager
def count_kept() -> Iterator[None]:
    """The module is slow to import, and while it isn't imported the count is 0."""
    before = sys.modules[_MODULE].MarkStepBox.mark_step_counter if _MODULE in sys.modules else 0
    try:
        yield
    finally:
        if _MODULE in sys.modules:
            sys.modules[_MODULE].MarkStepBox.mark_step_counter = before


@contextlib.contextmanager
def one_step() -> Iterator[None]:
    """The code inside is a new step, which may overwrite the outputs of earlier steps' CUDA graphs."""
    with count_kept():
        torch.compiler.cudagraph_mark_step_begin()
        sys.modules[_MODULE].MarkStepBox.mark_step_counter = next(_unused_numbers)
        yield
