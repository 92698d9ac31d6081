"""Applies a cure's text to a case of the sweep, and counts what plain ``torch.compile`` then does.

It doesn't use the workbench: the figures come from a counting backend and from Dynamo's own log.
"""

from __future__ import annotations

import logging
import re
import warnings
from typing import Any

import torch

from benchmarks.tiny_architectures import build


class _Messages(logging.Handler):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.texts: list[str] = []
        logger = logging.getLogger(f"torch._dynamo.{name}")
        logger.handlers, logger.propagate = [self], False

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage())


def effects(name: str, setting: str) -> dict[str, Any]:
    """Changes Dynamo's settings for good, so it needs a process of its own."""
    statements = [each for each in setting.split("; ") if each]
    dynamic = "dynamic=True" in statements or None
    case, ran = build(name), set()
    exec("\n".join(statements), {"torch": torch, "logging": logging, "warnings": warnings})
    torch._logging.set_logs(graph_breaks=True, recompiles=True)  # noqa: SLF001
    breaks, recompiles = _Messages("symbolic_convert.__graph_breaks"), _Messages("guards.__recompiles")
    frames = _Messages("convert_frame")

    def counting(graph: Any, example_inputs: Any) -> Any:
        return lambda *inputs: ran.add(graph) or graph(*inputs)

    if case.model.config.is_encoder_decoder and not case.is_training:  # generate() calls it by itself.
        case.model.get_encoder().compile(backend=counting, dynamic=dynamic)
    case.step(torch.compile(case.model.forward, backend=counting, dynamic=dynamic))
    # Dynamo announces a recompile before it finds that the limit forbids it.
    limit_hits = sum("hit config.recompile_limit" in text for text in frames.texts)
    return {
        "graphs": len(ran),
        "recompiles": len(recompiles.texts) - limit_hits,
        "limit_hits": limit_hits,
        "broken_lines": sorted({at for text in breaks.texts for at in re.findall(r"code at (.*:\d+)", text)}),
    }


def disagreement(cure: dict[str, Any], without: dict[str, Any], cured: dict[str, Any]) -> str | None:
    """Compares a row of `run.cures` with the effects of no setting, and those of its own."""
    stated = {"graphs": (cure["graphs_before"], cure["graphs_after"])}
    if cure["code"] == "recompile":
        stated["recompiles"] = cure["recompiles_before"], cure["recompiles_after"]
    for name, counts in stated.items():
        if counts != (without[name], cured[name]):
            return f"{name} go from {without[name]} to {cured[name]}, not from {counts[0]} to {counts[1]}"
    if cure["code"] == "recompile-limit" and cured["limit_hits"] >= without["limit_hits"]:
        return "the limit is still reached"
    if cure["code"] == "graph-break":
        place = f"{cure['file']}:{cure['line']}"
        if place in cured["broken_lines"]:
            return f"the break at {place} isn't gone"
    return None
