"""Notices when a compile is spared building a kernel, because an earlier one in this process has built it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.compat import patches

_first_backend: dict[int, str] = {}
"""By the hash of a kernel's code. Like the caches of Triton and of C++ kernels, it lasts for the process."""


@dataclass
class Kernels:
    asked: set[int] = field(default_factory=set)
    """The hash of each kernel that the compile needed."""
    new: set[int] = field(default_factory=set)
    has_another_backends: bool = False


@contextlib.contextmanager
def watching(backend: str) -> Iterator[Kernels]:
    kernels = Kernels()

    def note(compiler: object, name: object, source_code: str, *args: object, **kwargs: object) -> None:
        # Inductor's modes put their settings in a decorator, which isn't part of Triton's cache key.
        kernels.asked.add(key := hash(source_code.rpartition("@triton.jit")[2]))
        if key not in _first_backend:
            kernels.new.add(key)
        kernels.has_another_backends |= _first_backend.setdefault(key, backend) != backend

    with contextlib.ExitStack() as stack:
        for target in patches.COMPILE_KERNEL:
            if target.module in sys.modules:
                stack.enter_context(patches.observed(target, note))
        yield kernels
