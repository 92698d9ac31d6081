"""The frames that Dynamo compiled again, and why."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from workbench.compat.graph_meta import function_name, is_torchs
from workbench.compat.routing import FrameTrace
from workbench.dynamo.captured import Recompile

_GUARD = re.compile(r"(?:\d+/\d+: )?(?P<guard>.*?)(?:\s+# .*)?$", re.MULTILINE)
_NOT_OURS = ("BACKEND_MATCH", "workbench")


def recompiles(traces: Sequence[FrameTrace]) -> Iterator[Recompile]:
    seen = set()
    for trace in traces:
        # All of torch's own layers enter Dynamo through one function, which says nothing about any of them.
        if id(trace.code) in seen and not is_torchs(trace.code.co_filename):
            failed = (text for text in trace.failed_guards if not any(word in text for word in _NOT_OURS))
            guard = next((match["guard"] for match in map(_GUARD.match, failed) if match), None)
            compile_s = None if trace.limit_hit else trace.compile_s
            yield Recompile(function_name(trace.code.co_name), guard, trace.limit_hit, compile_s)
        seen.add(id(trace.code))
