"""Finds what keeps memory alive from one step to the next, while the job's objects are still there."""

from __future__ import annotations

import contextlib
import linecache
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from workbench.analysis.observed import SMALLEST_GROWTH_BYTES
from workbench.compat.runtime import autograd
from workbench.compat.runtime.allocations import Allocation
from workbench.compat.runtime.dispatch import storages_in
from workbench.diagnostics.source_lines import library_of
from workbench.measure.allocation_history import Origins
from workbench.record.memory_history import Origin
from workbench.state.user_state import live_instances

_STORES = re.compile(r"\.(append|extend|insert|add)\(|\] *= |\+= *\[")
_STORES_A_NUMBER = re.compile(r"\.item\(\)|\bfloat\(|\.tolist\(\)|\btime\b|perf_counter")


@dataclass(frozen=True)
class Holder:
    allocated_at: Origin
    """The line that allocated most of what stayed."""
    held_at: Origin | None
    through_autograd: bool


def find(allocations: Sequence[Allocation], step_ends_ns: Sequence[int], origins: Origins) -> Holder | None:
    """Looks at the blocks of the first step that outlive the last. Gives None if memory didn't grow."""
    alive: dict[int, Allocation] = {}
    growth_bytes = 0
    for event in (event for event in allocations if event.time_ns <= step_ends_ns[-1]):
        growth_bytes += event.size_bytes
        alive.pop(event.address, None)
        if event.size_bytes > 0 and event.time_ns <= step_ends_ns[0]:
            alive[event.address] = event
    growth_bytes //= len(step_ends_ns)
    if growth_bytes < SMALLEST_GROWTH_BYTES:
        return None
    by_line: Counter[Origin] = Counter()
    for event in alive.values():
        by_line[origins.at(event.time_ns)] += event.size_bytes
    # With one step, its gradients and outputs are alive too. A line that keeps more than the growth isn't it.
    candidates = (origin for origin, size_bytes in by_line.most_common() if size_bytes <= 1.1 * growth_bytes)
    if (allocated_at := next(candidates, None)) is None:
        return None
    if (held_at := _autograd_holder(alive, growth_bytes, origins)) is not None:
        return Holder(allocated_at, held_at, through_autograd=True)
    return Holder(allocated_at, _only_storing_line(origins.lines()), through_autograd=False)


def _autograd_holder(alive: Mapping[int, Allocation], growth_bytes: int, origins: Origins) -> Origin | None:
    """The line that made the newest live tensor whose autograd graph saves most of the growth."""
    with_history = {}
    for tensor in live_instances(Tensor):
        with contextlib.suppress(RuntimeError):  # Autograd raises on some stale views.
            if tensor.grad_fn is not None:
                with_history[autograd.position_of(tensor.grad_fn)] = tensor
    for position in sorted(with_history, reverse=True)[:32]:
        saved: set[int] = set()
        for node in {node for node, _, _ in autograd.gradient_paths([with_history[position]])}:
            with contextlib.suppress(RuntimeError):  # A backward pass has freed what this node saved.
                saved.update(
                    storage.data_ptr() for storage in storages_in(list(autograd.saved_tensors(node)))
                )
        origin = origins.of_node(position)
        if (
            origin.file
            and 2 * sum(alive[address].size_bytes for address in saved & alive.keys()) > growth_bytes
        ):
            return origin
    return None


def _only_storing_line(lines: Collection[tuple[str, int]]) -> Origin | None:
    """Of the user's own lines that ran, the one that puts something in a container, if there is just one."""
    texts = {(file, line): linecache.getline(file, line) for file, line in lines if library_of(file) is None}
    found = [
        place for place, text in texts.items() if _STORES.search(text) and not _STORES_A_NUMBER.search(text)
    ]
    return Origin(None, *found[0]) if len(found) == 1 else None
