"""Follows tensors from the call that returns them to the calls that take them, for an estimate's `edges`."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from workbench.compat.fx.value_types import describe_value
from workbench.compat.runtime.dispatch import tensors_in


class DataFlow:
    """It holds tensors weakly, because their lifetimes are what the estimate measures."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self._sources = WeakIdKeyDictionary()
        """Maps a tensor to the name and the kind of its source."""
        self._counts: collections.Counter[str] = collections.Counter()

    def note_buffers(self, buffers: Iterable[Tensor]) -> None:
        for buffer in buffers:
            if buffer not in self._sources:
                self._name_source(buffer, "weight")

    def add_node(self, node: str, arguments: Any, results: Any) -> None:
        self._add_uses(node, arguments, None)
        self._sources.update((tensor, (node, "node")) for tensor in tensors_in(results))

    def pass_through(self, arguments: Any, results: Any) -> None:
        """After a call that ran no operator and so is no node, its results stand for its first argument."""
        for result in tensors_in(results):
            if result not in self._sources and (given := tensors_in(arguments)):
                self._sources[result] = self._source_of(given[0])

    def add_outputs(self, outputs: Any) -> None:
        made = [tensor for tensor in tensors_in(outputs) if self._source_of(tensor)[1] == "node"]
        self._add_uses("output", made, "output")

    def _add_uses(self, target: str, arguments: Any, kind: str | None) -> None:
        by_source: dict[tuple[str, str], dict[int, Tensor]] = {}
        for tensor in tensors_in(arguments):
            by_source.setdefault(self._source_of(tensor), {})[id(tensor)] = tensor
        for (source, own_kind), tensors in by_source.items():
            value = describe_value(list(tensors.values()), {})
            self.rows.append({"source": source, "target": target, "kind": kind or own_kind, **value})

    def _source_of(self, tensor: Tensor) -> tuple[str, str]:
        if tensor not in self._sources:
            self._name_source(tensor, "weight" if isinstance(tensor, torch.nn.Parameter) else "input")
        source: tuple[str, str] = self._sources[tensor]
        return source

    def _name_source(self, tensor: Tensor, kind: str) -> None:
        self._sources[tensor] = f"{kind}_{self._counts[kind]}", kind
        self._counts[kind] += 1
