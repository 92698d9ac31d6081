"""Makes the regions that a plan has added call ``checkpoint``, if a backend runs the graph without compiling.

Dynamo's node would recompute with other random numbers there, and update buffers a second time. Only the
graph's Python code changes. Compilers read the nodes, and so get Dynamo's operator.
"""

from __future__ import annotations

import re

from torch.fx import Graph

BODY = "planned_body"
"""The name of each such region's nested graph starts with this."""
RUNNER = "uncompiled_checkpoint"
"""The key, in the nested graph's `meta`, of the function to call."""
_CALL = re.compile(rf"torch\.ops\.higher_order\.tag_activation_checkpoint\(({BODY}_\w+),")


def call_checkpoint_in(graph: Graph) -> None:
    if any(node.name.startswith(BODY) for node in graph.find_nodes(op="get_attr")):
        graph.on_generate_code(lambda previous: previous or _with_runners)


def _with_runners(lines: list[str]) -> list[str]:
    return [_CALL.sub(rf"\1.meta[{RUNNER!r}](\1,", line) for line in lines]
