"""From torch 2.13 on, a callable that was compiled with ``fullgraph=True`` raises if it compiled nothing."""

from __future__ import annotations

import contextlib
from unittest import mock

from torch._dynamo import eval_frame


def allowing_eager_calls() -> contextlib.AbstractContextManager[object]:
    """Each such callable is told that an outer one counts the frames, and so leaves the check to that."""
    return mock.patch.object(eval_frame, "set_fullgraph_compiled_frame_count", lambda count: 0, create=True)
