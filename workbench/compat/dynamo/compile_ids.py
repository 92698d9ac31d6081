"""Reports the id of each compile that Dynamo starts, and finds the id of the compile that made a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import callback_handler
from torch.fx import GraphModule


@contextlib.contextmanager
def announcing_compiles(announce: Callable[[str], None]) -> Iterator[None]:
    def started(details: Any) -> None:
        announce(details.compile_id)

    callback_handler.register_start_callback(started)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # torch._dynamo.reset() drops all callbacks.
            callback_handler.remove_start_callback(started)


def compile_id_of(graph: GraphModule) -> str:
    return str(graph.meta.get("dynamo_compile_id"))
