"""Reads torch's structured compile log, the one source that has every break and all generated code."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from workbench.compat import patches
from workbench.compat.inductor import provenance

_AOT_GRAPHS = {
    "aot_inference_graph": "forward",
    "aot_forward_graph": "forward",
    "aot_backward_graph": "backward",
}


class _Listener(logging.Handler):
    def __init__(self, hear: Callable[[str, str], None]) -> None:
        super().__init__()
        self._hear = hear

    def emit(self, record: logging.LogRecord) -> None:
        metadata, payload = getattr(record, "metadata", None), getattr(record, "payload", None)
        if metadata and payload:
            kind = next(iter(metadata))
            self._hear(metadata[kind]["name"] if kind == "artifact" else kind, payload)


@contextlib.contextmanager
def _listening(hear: Callable[[str, str], None]) -> Iterator[None]:
    logger, listener = logging.getLogger("torch.__trace"), _Listener(hear)
    # First in line: torch's own handler removes itself at its first record, and the next one misses it.
    logger.handlers.insert(0, listener)
    try:
        yield
    finally:
        logger.removeHandler(listener)


class DynamoLog:
    """The text of each graph break and of each guard that failed, and the error that ended the tracing.

    Heard before they are logged: with any handler on the log, Dynamo prints all its graphs and guards.
    """

    def __init__(self) -> None:
        self.breaks: list[str] = []
        self.guards: list[str] = []
        self.error: BaseException | None = None

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return patches.observed(patches.STRUCTURED_LOG, self._hear)

    def _hear(
        self, name: str, metadata_fn: Any = dict, *others: Any, payload_fn: Any = None, **settings: Any
    ) -> None:
        artifact = metadata_fn().get("name") if name == "artifact" else None
        if artifact == "dynamo_graph_break_reason":
            self.breaks.append(payload_fn())
        elif artifact == "recompile_reasons":
            self.guards += [reasons] if isinstance(reasons := payload_fn(), str) else reasons
        elif artifact == "dynamo_error":
            self.error = sys.exc_info()[1]


class GeneratedCode:
    """The last form that a compiler gave its graphs: Inductor's output, AOTAutograd's graphs, or FX."""

    def __init__(self) -> None:
        self.rewritten_graph: str | None = None
        self.modules: list[ModuleType] = []
        self._inductor: list[str] = []
        self._aot: list[str] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with _listening(self._hear), provenance.commenting(self.modules):
            yield

    def text(self, *, rewritten: bool = True) -> str | None:
        return "\n\n".join(dict.fromkeys(self._inductor or self._aot)) or (
            self.rewritten_graph if rewritten else None
        )

    def _hear(self, kind: str, payload: str) -> None:
        if kind == "inductor_output_code":
            self._inductor.append(payload)
        elif kind in _AOT_GRAPHS:
            self._aot.append(f"# {_AOT_GRAPHS[kind]}\n{payload}")
