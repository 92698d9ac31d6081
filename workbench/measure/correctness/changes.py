"""Names the existing tensors that a workload changes in place."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import storages_in
from workbench.state.mutations import MutationTracker

CHANGED = "{}, which is changed in place,"


def storage_names(named: Iterable[tuple[str, Any]]) -> dict[int, str]:
    """Gives names by storage id, for the storages that have one name which no other storage has."""
    found: dict[int, set[str]] = defaultdict(set)
    for name, value in named:
        for storage in storages_in(value):
            found[id(storage)].add(name)
    uses = Counter(name for names in found.values() for name in names)
    return {key: name for key, (name, *others) in found.items() if not others and uses[name] == 1}


def named_changes(mutations: MutationTracker, names: Mapping[int, str]) -> Iterator[tuple[str, Tensor]]:
    for number, value in enumerate(mutations.written_values()):
        name = names.get(id(value.untyped_storage())) if value.layout == torch.strided else None
        yield CHANGED.format(name) if name else f"tensor {number} of those changed in place", value
