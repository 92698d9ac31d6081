"""Gives the same name to the tensors of different steps that stand for each other.

A rewrite may share the baseline's weights, hold copies of them under the same or other names, or have
different ones. Gradients and changed tensors can be compared only in the first two cases.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from workbench.compat.dynamo import callbacks, tracing
from workbench.compat.runtime.dispatch import has_strided_data, plain_parts, tensors_in
from workbench.compat.runtime.modules import plain_path
from workbench.dynamo.step import Step
from workbench.measure.correctness.changes import CHANGED
from workbench.measure.correctness.digests import digest_of_values, strided_sample
from workbench.state.tensor_store import bytes_of

_GRADIENT = "the gradient of {}"
_NUMBERED = " (number "
_CORNER_SIDE = 32


@dataclass
class Names:
    """The names of one step's results, besides its outputs."""

    gradients: dict[int, str] = field(default_factory=dict)
    """By the id of the leaf."""
    changed: dict[str, Tensor] = field(default_factory=dict)
    lacking: set[str] = field(default_factory=set)
    """The baseline's results that this step can't have, because it has other tensors in their place."""


@dataclass(frozen=True, eq=False)
class _Entry:
    tensor: Tensor
    name: str
    is_trained: bool
    is_changed: bool

    @property
    def memory(self) -> Hashable:
        if not has_strided_data(self.tensor):
            return id(self.tensor)
        return id(self.tensor.untyped_storage()), self.tensor.storage_offset(), self.tensor.shape

    def values(self) -> Hashable:
        """Is the same for a copy in another memory format."""
        corner = tuple(slice(_CORNER_SIDE) for _ in self.tensor.shape)
        parts = plain_parts(self.tensor)
        sample = [parts[0].detach()[corner].contiguous()] if has_strided_data(self.tensor) else parts
        return self.tensor.shape, *map(digest_of_values, sample)


class Counterparts:
    """Both steps must have had their dry run, and be at their start."""

    def __init__(self, baseline: Step) -> None:
        self._step, self._entries = baseline, _entries(baseline)
        self.baseline = _names({entry: entry for entry in self._entries})

    def names_in(self, step: Step) -> Names:
        entries = _entries(step)
        results = functools.cache(lambda: _results(self._step, self._entries) | _results(step, entries))
        pairs = _paired(entries, self._entries, results)
        names = _names(pairs)
        own = [entry for entry in entries if entry not in pairs]
        for entry in set(self._entries).difference(pairs.values()):
            if entry.is_trained and any(each.is_trained for each in own):
                names.lacking.add(_GRADIENT.format(entry.name))
            if entry.is_changed and any(each.is_changed for each in own):
                names.lacking.add(CHANGED.format(entry.name))
        return names


def _names(pairs: dict[_Entry, _Entry]) -> Names:
    return Names(
        {id(own.tensor): _GRADIENT.format(base.name) for own, base in pairs.items() if own.is_trained},
        {CHANGED.format(base.name): own.tensor for own, base in pairs.items() if own.is_changed},
    )


def _entries(step: Step) -> list[_Entry]:
    """Lists the tensors that the step reads, in that order. Of several views of one memory, one is taken."""
    mutations, known = step.state.mutations, known_names(step)
    trained = {id(leaf): leaf for leaf in step.state.leaves()}
    views: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in mutations.existing_tensors():
        views[id(tensor.untyped_storage() if has_strided_data(tensor) else tensor)].append(tensor)
    found: list[_Entry] = []
    uses: Counter[str] = Counter()
    for group in views.values():
        is_changed = any(mutations.writes_to(part.untyped_storage()) for part in plain_parts(group[0]))
        largest = max(group, key=lambda tensor: (tensor.numel(), id(tensor) in known))
        chosen = [tensor for tensor in group if id(tensor) in trained] or [largest]
        is_covered = not has_strided_data(largest) or largest.nbytes >= largest.untyped_storage().nbytes()
        if is_changed and not is_covered and id(chosen[0]) not in trained:
            known[id(whole := bytes_of(largest.untyped_storage()).view(largest.dtype))] = known.get(
                id(largest), "a buffer"
            )
            chosen = [whole]
        for tensor in chosen:
            name = known.get(id(tensor), f"a tensor of shape {list(tensor.shape)}")
            uses[name] += 1
            name += f"{_NUMBERED}{uses[name]})" if uses[name] > 1 else ""
            found.append(_Entry(tensor, name, id(tensor) in trained, is_changed))
    return found


def known_names(step: Step) -> dict[int, str]:
    """The names of the step's arguments, weights, buffers and optimizer state, by the tensor's id."""
    names = {key: plain_path(name) for key, name in step.leaf_names().items()}
    for module in step.state.outermost_modules():
        names.update({id(buffer): plain_path(name) for name, buffer in module.named_buffers()})
    for optimizer in step.state.optimizers():
        for weight, state in optimizer.state.items():
            for key, value in state.items():
                owner = names.get(id(weight), "a parameter")
                names.update({id(t): f"the optimizer's {key} for {owner}" for t in tensors_in(value)})
    return names


def _paired(
    entries: list[_Entry], baseline: list[_Entry], results: Callable[[], dict[_Entry, Tensor]]
) -> dict[_Entry, _Entry]:
    """Pairs by the surest sign first: the same memory, the same name and values, and then values alone."""
    pairs: dict[_Entry, _Entry] = {}
    values: dict[_Entry, Hashable] = {}

    def groups(key: dict[_Entry, Hashable]) -> Iterator[tuple[list[_Entry], list[_Entry]]]:
        found: dict[Hashable, tuple[list[_Entry], list[_Entry]]] = defaultdict(lambda: ([], []))
        taken = {*pairs, *pairs.values()}
        for side, each in enumerate((entries, baseline)):
            for entry in (entry for entry in each if entry not in taken):
                found[key[entry]][side].append(entry)
        return ((own, base) for own, base in found.values() if len(own) == len(base))

    def pair_unique(key: dict[_Entry, Hashable]) -> None:
        pairs.update([(own[0], base[0]) for own, base in groups(key) if len(own) == 1])

    pair_unique({entry: entry.memory for entry in (*entries, *baseline)})
    taken = {*pairs, *pairs.values()}
    values.update({entry: entry.values() for entry in (*entries, *baseline) if entry not in taken})
    pair_unique({entry: (entry.name.partition(_NUMBERED)[0], value) for entry, value in values.items()})
    pair_unique(values)
    # A copy in another dtype has other values.
    for own, base in list(groups({entry: (entry.name, entry.tensor.shape) for entry in values})):
        if own[0].tensor.dtype != base[0].tensor.dtype:
            pairs[own[0]] = base[0]
    # Many weights start out equal, as all ones or all zeros. What the step makes of them tells them apart.
    kinds: dict[_Entry, Hashable] = {
        entry: (value, entry.is_trained, entry.is_changed) for entry, value in values.items()
    }
    for own, base in list(groups(kinds)):
        if own[0].is_trained or own[0].is_changed:
            pairs.update(_nearest(own, base, results()))
    return pairs


def _nearest(own: list[_Entry], base: list[_Entry], results: dict[_Entry, Tensor]) -> dict[_Entry, _Entry]:
    rows, columns = (torch.stack([results[entry] for entry in side]) for side in (own, base))
    distances = torch.cdist(rows, columns)
    pairs: dict[_Entry, _Entry] = {}
    for position in distances.flatten().argsort(stable=True).tolist():
        mine, theirs = own[position // len(base)], base[position % len(base)]
        if mine not in pairs and theirs not in pairs.values():
            pairs[mine] = theirs
    return pairs


def _results(step: Step, entries: list[_Entry]) -> dict[_Entry, Tensor]:
    """Runs the step, and gives a sample of each tensor's gradient or else of its new values."""

    def sample(entry: _Entry) -> Tensor:
        gradient = entry.tensor.grad if entry.is_trained else None
        part = plain_parts(entry.tensor if gradient is None else gradient.to_dense())[0]
        return strided_sample(part.detach().reshape(-1)).double().nan_to_num(0, 0, 0)

    with callbacks.all_eager(), step.from_the_start():
        with step.ambient.applied():
            output, loss = step.forward(tracing.uncompiled(step.fn))
        if step.has_backward:
            step.first_backward(output, loss)
        return {entry: sample(entry) for entry in entries if entry.is_trained or entry.is_changed}
