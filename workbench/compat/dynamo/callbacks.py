"""Patches Dynamo's ``_callback_from_stance``, which gives each compiled callable its frame callback."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch._C._dynamo import eval_frame as frame_cache
from torch._dynamo import convert_frame
from torch._higher_order_ops import utils as higher_order

from workbench.compat import patches


class _Nesting(threading.local):
    inside_backend = False
    compilers: list[Any] | None = None


_nesting = _Nesting()


def users_callback(callback: Any) -> Any:
    """Returns the frame callback that a compiled callable would get without the workbench."""
    return patches.original(patches.FRAME_CALLBACK)(callback)


def unrouted() -> contextlib.AbstractContextManager[None]:
    """Suspends whatever route is active."""
    return patches.replaced(patches.FRAME_CALLBACK, patches.original(patches.FRAME_CALLBACK))


def all_eager() -> contextlib.AbstractContextManager[None]:
    """Makes compiled callables run as the plain Python that they wrap."""

    def no_callback(callback: Any) -> Any:
        if needs_dynamo():
            return users_callback(callback)
        if _nesting.compilers is not None and isinstance(callback, convert_frame.CatchErrorsWrapper):
            converter: Any = callback._torchdynamo_orig_backend
            _nesting.compilers.append(converter._torchdynamo_orig_backend)
        # A callable with fullgraph=True raises if it counted its compiled frames and found none.
        getattr(frame_cache, "set_fullgraph_compiled_frame_count", int)(-1)
        return None

    return patches.replaced(patches.FRAME_CALLBACK, no_callback)


@contextlib.contextmanager
def noting_compilers() -> Iterator[list[Any]]:
    """Yields a list, which gets the backend of each compiled callable that `all_eager` makes run eagerly."""
    outer, _nesting.compilers = _nesting.compilers, []
    try:
        yield _nesting.compilers
    finally:
        _nesting.compilers = outer


def needs_dynamo() -> bool:
    """Whether the caller is a backend, or an operator such as ``torch.cond`` that compiles internally."""
    return _nesting.inside_backend or getattr(higher_order, "_in_hop_compile", bool)()


def as_backend(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `fn` so that routes are off inside it, because a backend may call ``torch.compile`` itself."""

    def call(*args: Any) -> Any:
        outer, _nesting.inside_backend = _nesting.inside_backend, True
        try:
            return fn(*args)
        finally:
            _nesting.inside_backend = outer

    return call
