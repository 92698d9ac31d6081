"""Gets the result of Dynamo's wrapper around a compiled call, from inside the wrapper's own cleanup."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def report(frame: FrameType, receive: Callable[[Any], object], failed: object, has_raised: bool) -> None:
    """Calls `receive` with the result, or with `failed`. `frame` must be in its last `finally` block."""
    if has_raised:
        receive(failed)
    elif "result" in frame.f_code.co_varnames:
        receive(frame.f_locals.get("result", failed))
    else:
        _on_return(frame, receive)


def _on_return(frame: FrameType, receive: Callable[[Any], object]) -> None:
    """torch 2.11 returns the result without naming it, so only a trace function sees it."""
    outer = sys.gettrace()

    def trace(frame: FrameType, event: str, value: Any) -> Any:
        if event != "return":
            return trace
        sys.settrace(outer)
        receive(value)
        return None

    frame.f_trace = trace
    sys.settrace(lambda frame, event, value: None)
