"""Removes what Dynamo added to the user's globals for compiled code that will never run again.

Dynamo removes it when the compiled code is freed. But the code of a frame with a graph break is never freed,
so its graphs, and all that they refer to, would stay for the life of the process.
"""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

from torch._dynamo.utils import CleanupManager


def remove(codes: Iterable[CodeType]) -> None:
    """Removes the globals of compiled code that is in no cache, unless a thread is still running it."""
    running = {id(frame.f_code) for top in _top_frames() for frame, _ in traceback.walk_stack(top)}
    for code in codes:
        hooks = [] if id(code) in running else CleanupManager.instance.get(code, [])
        while hooks:
            if (hook := hooks.pop()).name in hook.scope:
                hook()


def _top_frames() -> list[FrameType]:
    """Returns each thread's current frame. Before Python 3.12, a garbage collection here can deadlock."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return list(sys._current_frames().values())
    finally:
        if was_enabled:
            gc.enable()
