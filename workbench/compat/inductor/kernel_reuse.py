"""Notices when a backend is spared the compile of a kernel, because another backend has compiled it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from workbench.compat import patches

_first_backend: dict[int, str] = {}
"""By the hash of a kernel's code. Like the caches of Triton and of C++ kernels, it lasts for the process."""


@contextlib.contextmanager
def watching(backend: str) -> Iterator[set[str]]:
    """Yields a set, to which the backends are added whose kernels `backend` asks for again."""
    earlier: set[str] = set()

    def note(compiler: object, name: object, source_code: str, *args: object, **kwargs: object) -> None:
        # Inductor's modes put their settings in a decorator, which isn't part of Triton's cache key.
        code = source_code.rpartition("@triton.jit")[2]
        earlier.update({_first_backend.setdefault(hash(code), backend)} - {backend})

    with contextlib.ExitStack() as stack:
        for target in patches.COMPILE_KERNEL:
            if target.module in sys.modules:
                stack.enter_context(patches.observed(target, note))
        yield earlier
