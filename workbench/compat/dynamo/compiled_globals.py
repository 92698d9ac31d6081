"""Takes back what Dynamo put among the user's globals for code that will never run again.

Dynamo does so when the compiled code is freed. The code of a frame with a graph break never is, so its
graphs, and all that they refer to, would stay for the life of the process.
"""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Iterable
from types import CodeType, FrameType

from torch._dynamo.utils import CleanupManager


def remove(codes: Iterable[CodeType]) -> None:
    """For compiled code that is in no cache any more. What another thread is still running is left."""
    running = {id(frame.f_code) for top in _top_frames() for frame, _ in traceback.walk_stack(top)}
    for code in codes:
        hooks = [] if id(code) in running else CleanupManager.instance.get(code, [])
        while hooks:
            if (hook := hooks.pop()).name in hook.scope:
                hook()


def _top_frames() -> list[FrameType]:
    """Before Python 3.12, a garbage collection inside this call can deadlock the interpreter."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return list(sys._current_frames().values())
    finally:
        if was_enabled:
            gc.enable()
