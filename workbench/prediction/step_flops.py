"""Counts the FLOPs of a whole eager step by module, including those that are in no graph."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor

from workbench.analysis.missing_flops import does_products
from workbench.compat.runtime import autograd
from workbench.prediction.flops import flops_of, uncounted_name
from workbench.prediction.tracker import Tracker


class FlopTracker(Tracker):
    def __init__(self) -> None:
        super().__init__()
        self._flops: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        self._missing: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        super().ran(func, args, kwargs, result, read, results)
        flops = flops_of(func, args, kwargs, result)
        if flops or (flops is None and does_products(uncounted_name(func))):
            module = self._place().module or ""
            self._flops[module][autograd.running_position() is not None] += flops or 0
            if flops is None:
                self._missing[module][uncounted_name(func)] = None

    def rows(self, *, by_module: bool) -> list[dict[str, Any]]:
        """Each module's own FLOPs. Without `by_module`, all count for the root."""
        return [
            {
                "module": module if by_module else "",
                "fwd_flops": forward,
                "bwd_flops": backward,
                "uncounted": ", ".join(self._missing[module]) or None,
            }
            for module, (forward, backward) in self._flops.items()
        ]
