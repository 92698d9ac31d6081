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


class _PayloadHandler(logging.Handler):
    def __init__(self, on_record: Callable[[str, str], None]) -> None:
        super().__init__()
        self._on_record = on_record

    def emit(self, record: logging.LogRecord) -> None:
        metadata, payload = getattr(record, "metadata", None), getattr(record, "payload", None)
        if metadata and payload:
            kind = next(iter(metadata))
            self._on_record(metadata[kind]["name"] if kind == "artifact" else kind, payload)


@contextlib.contextmanager
def _handling_records(on_record: Callable[[str, str], None]) -> Iterator[None]:
    logger, handler = logging.getLogger("torch.__trace"), _PayloadHandler(on_record)
    # Ours goes first. Torch's handler removes itself at its first record, so the next handler would miss it.
    logger.handlers.insert(0, handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class DynamoLog:
    """Collects the texts of graph breaks, failed guards and side effects, and the error that ended tracing.

    It patches the logging function instead of adding a handler. With any handler on the log, Dynamo would
    format all its graphs and guards as text.
    """

    def __init__(self) -> None:
        self.breaks: list[str] = []
        self.guards: list[str] = []
        self.side_effects: list[str] = []
        self.error: BaseException | None = None

    def listening(self) -> contextlib.AbstractContextManager[None]:
        return patches.observed(patches.STRUCTURED_LOG, self._on_record)

    def _on_record(
        self, name: str, metadata_fn: Any = dict, *others: Any, payload_fn: Any = None, **settings: Any
    ) -> None:
        artifact = metadata_fn().get("name") if name == "artifact" else None
        if artifact == "dynamo_graph_break_reason":
            self.breaks.append(payload_fn())
        elif artifact == "recompile_reasons":
            self.guards += [reasons] if isinstance(reasons := payload_fn(), str) else reasons
        elif artifact == "dynamo_side_effects":
            self.side_effects.append(payload_fn())
        elif artifact == "dynamo_error":
            self.error = sys.exc_info()[1]


class GeneratedCode:
    """Collects the final form of a compiler's graphs: Inductor's output, AOTAutograd's graphs, or FX."""

    def __init__(self) -> None:
        self.rewritten_graph: str | None = None
        self.modules: list[ModuleType] = []
        self._inductor: list[str] = []
        self._aot: list[str] = []

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with _handling_records(self._on_record), provenance.commenting(self.modules):
            yield

    def text(self, *, rewritten: bool = True) -> str | None:
        return "\n\n".join(dict.fromkeys(self._inductor or self._aot)) or (
            self.rewritten_graph if rewritten else None
        )

    def _on_record(self, kind: str, payload: str) -> None:
        if kind == "inductor_output_code":
            self._inductor.append(payload)
        elif kind in _AOT_GRAPHS:
            self._aot.append(f"# {_AOT_GRAPHS[kind]}\n{payload}")
