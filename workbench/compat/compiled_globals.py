"""Takes back what Dynamo put among the user's globals for code that will never run again.

Dynamo does so when the compiled code is freed. The code of a frame with a graph break never is, so its
graphs, and all that they refer to, would stay for the life of the process.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable
from types import CodeType

from torch._dynamo.utils import CleanupManager


def remove(codes: Iterable[CodeType]) -> None:
    """For compiled code that is in no cache any more. What another thread is still running is left."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    running = {id(frame.f_code) for stack in stacks for frame, _ in stack}
    for code in codes:
        hooks = [] if id(code) in running else CleanupManager.instance.get(code, [])
        while hooks:
            if (hook := hooks.pop()).name in hook.scope:
                hook()
