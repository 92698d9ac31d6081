"""Follows each NaN and infinity from the operator that made it, through all operators that pass it on.

Each storage remembers the origin of its NaN and of its infinities. So a result names the origin of its own
values, and not an earlier one that the code has removed.
"""

from __future__ import annotations

import inspect
import math
import traceback
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, UntypedStorage
from torch.fx import Node

from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import (
    OperatorObserver,
    has_strided_data,
    is_view,
    plain_parts,
    storages_in,
)
from workbench.compat.runtime.frames import Locator, Place
from workbench.diagnostics.source_lines import SourceLine
from workbench.measure.non_finite import masks
from workbench.measure.non_finite.causes import cause_of
from workbench.measure.non_finite.names import result_name
from workbench.measure.non_finite.operands import describe_input, describe_type
from workbench.measure.non_finite.operations import Operand, Operation, operations_of, plain_name
from workbench.measure.non_finite.origins import Call, FirstNonFinite, Input, Origin
from workbench.state.finite import (
    KINDS,
    Kind,
    first_index,
    float_parts,
    is_finite,
    positions_of,
    spread,
)

Named = Iterable[tuple[str, Any]]
_UNINITIALIZED = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_SELECTING = frozenset(("where", "masked_fill", "nan_to_num", "index", "index_put", "masked_select", "clamp"))
_SCALERS_CHECK = "amp_foreach_non_finite_check_and_unscale"
_MOST_INPUTS = 4


class NonFiniteTracer(OperatorObserver):
    """`names` are those of existing tensors. The inputs of the call with the number `keeps` are copied."""

    def __init__(self, names: Named = (), keeps: int | None = None) -> None:
        super().__init__()
        self.node: Node | None = None
        """The node that is running, which an interpreter of a graph may set."""
        self.caller: SourceLine | None = None
        """In a replay, the line of the real call. It stands for a built-in layer that was called directly."""
        self.origins: list[Origin] = []
        self._sources: weakref.WeakKeyDictionary[UntypedStorage, str | Call] = weakref.WeakKeyDictionary()
        self._sources.update({storage: name for name, value in names for storage in storages_in(value)})
        self._held: weakref.WeakKeyDictionary[UntypedStorage, dict[Kind, Origin]] = (
            weakref.WeakKeyDictionary()
        )
        self._given: weakref.WeakKeyDictionary[UntypedStorage, list[Origin]] = weakref.WeakKeyDictionary()
        self._read_by_python: dict[Kind, Origin] = {}
        self._locator, self._outside = Locator(), Locator().place(inspect.currentframe())
        self._count, self._keeps = 0, keeps
        self._kept: list[tuple[str | Call | None, Tensor]] = []
        self._earlier: dict[int, Tensor] = {}
        self._by_position: dict[int, Call] = {}
        self._unclaimed = autograd.next_position()
        self._wrote_to_a_view: Call | None = None
        self._has_scaler = False

    def first_in(self, results: Named, names: Sequence[tuple[str, Tensor]] = ()) -> FirstNonFinite | None:
        """The earliest origin, other than a mask, of the values that the results hold now."""
        found = [(origin, name, value) for name, value in results for origin in self._faults_in(value)]
        if not found:
            return None
        origin, name, value = min(found, key=lambda each: each[0].call.number)
        name = result_name(value, names) or name
        forward = origin.call.forward or origin.call
        made = (o for o in self.origins if o.call is forward and o.removed_by and not o.is_mask)
        return FirstNonFinite(origin, name, next(made, None) if origin.is_in_backward else None)

    def first_overflow(self) -> FirstNonFinite | None:
        """The first overflow of the forward pass that the code doesn't remove, as rsqrt turns it into 0."""
        overflows = (origin for origin in self.origins if origin.cause and origin.cause.is_overflow)
        found = (o for o in overflows if not (o.is_mask or o.removed_by or o.call.backward_of or o.given))
        return next((FirstNonFinite(origin, None, None) for origin in found), None)

    def kept_inputs(self, origin: Origin) -> list[Input]:
        """The inputs of the call that was to be kept, at the origin's element if they have its shape."""
        return [
            describe_input(
                source, tensor, origin.index if tuple(tensor.shape) == origin.shape else None, origin.shape
            )
            for source, tensor in self._kept
        ]

    def _faults_in(self, value: Any) -> list[Origin]:
        found: list[Origin | None] = []
        if isinstance(value, float) and not math.isfinite(value):
            found.append(self._read_by_python.get("NaN" if math.isnan(value) else "infinity"))
        for part in float_parts(value):
            # What a tensor held before the call, such as the unused part of a cache, is no result.
            own = self._given.get(part.untyped_storage(), [])
            held = self._held.get(part.untyped_storage(), {}).items()
            found += [origin for kind, origin in held if origin not in own and positions_of(kind, part).any()]
        return [origin for origin in found if origin and not origin.is_mask and not self._is_scaled(origin)]

    def _is_scaled(self, origin: Origin) -> bool:
        """A GradScaler expects gradients to overflow now and then, and skips that step."""
        is_overflow = origin.cause is not None and origin.cause.is_overflow
        return self._has_scaler and is_overflow and origin.call.backward_of is not None

    def before(self, read: list[Tensor], written: list[Tensor], generator: torch.Generator | None) -> None:
        self._earlier = {id(part): part.detach().clone() for t in written for part in float_parts(t)}

    def ran(
        self, func: Any, args: Any, kwargs: Any, result: Any, read: list[Tensor], results: list[Tensor]
    ) -> None:
        name = plain_name(func)
        if name == "detach":  # Autograd calls it to save a tensor, on behalf of another operator.
            return
        call = self._call(name, read)
        if is_view(func) and storages_in(results)[:1] == storages_in(read)[:1]:
            return
        if call.number == self._keeps:
            parts = [part for tensor in read for part in plain_parts(tensor)][:_MOST_INPUTS]
            self._kept = [(self._source(p), self._earlier.get(id(p), p).detach().clone()) for p in parts]
        self._has_scaler |= name == _SCALERS_CHECK
        if isinstance(result, float) and not math.isfinite(result):
            kind: Kind = "NaN" if math.isnan(result) else "infinity"
            for part in float_parts(read[0]) if read else ():
                self._read_by_python[kind] = self._origin_of(Operand(part, part, False), kind, call)
        for operation in operations_of(func, args, kwargs, result, self._earlier):
            if name in _UNINITIALIZED:  # Whatever the memory held is nobody's result.
                operation.result.fill_(1)
            self._follow(operation, call)
        for storage in storages_in(results):
            if not isinstance(self._sources.get(storage), str):
                self._sources[storage] = call
        self._earlier = {}

    def _call(self, name: str, read: list[Tensor]) -> Call:
        self._count += 1
        if (running := autograd.running_node()) is not None and not _is_recomputing():
            forward = self._by_position.get(running.position)
            place = forward.place if forward else self._place()
            whose = forward.operator if forward and not running.is_custom else running.name
            call = Call(self._count, name, place, forward.node if forward else None, whose, forward)
        else:
            call = Call(self._count, name, self._place(), self.node)
        # Autograd makes a node just before its operator runs, but that of a write to a view afterwards.
        positions = range(self._unclaimed, autograd.next_position())
        for position in positions:
            is_late = self._wrote_to_a_view is not None and position == positions.start
            owner = self._wrote_to_a_view if is_late and self._wrote_to_a_view else call
            self._by_position.setdefault(position, owner.forward or owner)
        self._unclaimed = max(positions.stop, self._unclaimed)
        is_write = bool(positions) and any(
            id(t) in self._earlier and autograd.base_of(t) is not t for t in read
        )
        self._wrote_to_a_view = call if is_write else None
        return call

    def _place(self) -> Place:
        place = self._locator.place(inspect.currentframe())
        if place.file is None:  # The code that torch.cond generates has no lines of its own.
            place = Place(place.module, *Locator(for_a_job=True).place(inspect.currentframe())[1:])
        if self.caller is not None and place[1:] == self._outside[1:]:
            return Place(place.module, self.caller.file, self.caller.line)
        return place

    def _follow(self, operation: Operation, call: Call) -> None:
        result, found = operation.result, dict[Kind, Origin]()
        if not is_finite(result):
            for kind in KINDS:
                if (positions := positions_of(kind, result)).any():
                    found[kind] = self._blame(operation, kind, positions, call)
        if operation.name in _SELECTING and call.backward_of is None:
            for operand in operation.operands:
                for origin in self._held.get(operand.tensor.untyped_storage(), {}).values():
                    if origin.removed_by is None and origin not in found.values():
                        origin.removed_by = call
        storage = result.untyped_storage()
        if result.nbytes < storage.nbytes():  # The rest of the storage keeps its values.
            for kind, origin in self._held.get(storage, {}).items():
                if origin not in self._given.get(storage, ()) or kind not in found:
                    found[kind] = _first([origin, found.get(kind, origin)])
        if found or storage in self._held:
            self._held[storage] = found

    def _blame(self, operation: Operation, kind: Kind, positions: Tensor, call: Call) -> Origin:
        """The origin of the result's values of one kind: that of an operand's, or else this call."""
        inherited, left, spoiling = [], positions, None
        for source in KINDS if kind == "NaN" else (kind,):
            rest = left
            for operand in operation.operands:
                hit = positions_of(source, operand.value)
                if operand.is_aligned:
                    hit = hit & left if operand.used is None else hit & left & operand.used
                if not (left.any() and hit.any()):
                    continue
                origin = self._origin_of(operand, source, call)
                adds_up = masks.adds_up(operation.name) and not operand.is_aligned
                if origin.is_mask and (source != kind or adds_up):
                    spoiling = spoiling or origin
                    continue
                if source != kind and origin.turned_to_nan is None:
                    origin.turned_to_nan = call
                origin.is_in_backward |= call.backward_of is not None and origin.removed_by is not None
                inherited.append(origin)
                rest = rest & ~hit if operand.is_aligned else torch.zeros_like(rest)
            left = rest
        if left.any():
            inherited.append(self._made(operation, kind, left, call, spoiling))
        return _first(inherited)

    def _made(
        self, operation: Operation, kind: Kind, positions: Tensor, call: Call, mask: Origin | None
    ) -> Origin:
        origin = _origin(call, operation.result, positions)
        origin.is_in_backward = call.backward_of is not None
        if autograd.is_in_backward() and not origin.is_in_backward:  # A checkpoint makes them again.
            for earlier in reversed(self.origins):
                if earlier.facts == origin.facts and earlier.call.place[1:] == call.place[1:]:
                    return earlier
        self.origins.append(origin)
        if operation.name in ("lift_fresh", "lift_fresh_copy"):  # This is torch.tensor(...).
            origin.is_mask, origin.given = kind == "infinity", "the data of a new tensor"
        elif kind == "infinity" and mask is None and call.backward_of is None:
            sources = (self._source(operand.tensor) for operand in operation.operands)
            makers = [source.operator for source in sources if isinstance(source, Call)]
            origin.is_mask = masks.makes_a_mask(operation, positions, makers)
        if origin.is_mask or origin.given:
            return origin
        tensors = [a for a in operation.arguments if isinstance(a, Tensor)]
        if operation.is_pointwise and all(spread(tensor, origin.shape) is not None for tensor in tensors):
            origin.arguments = [
                a.expand(origin.shape)[origin.index].item() if isinstance(a, Tensor) else a
                for a in operation.arguments
                if isinstance(a, Tensor | int | float)
            ]
        origin.inputs = [
            describe_input(
                self._source(o.tensor), o.value, origin.index if o.is_aligned else None, origin.shape
            )
            for o in list({id(o.tensor): o for o in operation.operands}.values())[:_MOST_INPUTS]
        ]
        for whole in (t for t in tensors if has_strided_data(t) and not float_parts(t)):
            index = origin.index if origin.arguments else None
            origin.inputs.append(describe_input(self._source(whole), whole, index, origin.shape))
        origin.mask, origin.cause = mask, cause_of(operation, kind, origin.arguments, has_mask=bool(mask))
        return origin

    def _origin_of(self, operand: Operand, kind: Kind, call: Call) -> Origin:
        storage = operand.tensor.untyped_storage()
        if kind not in (held := self._held.setdefault(storage, {})):
            whole = autograd.base_of(operand.tensor) if operand.value is operand.tensor else operand.value
            whole = whole if whole.dtype == operand.value.dtype else operand.value
            held[kind] = origin = _origin(call, whole, positions_of(kind, whole))
            source = self._sources.get(storage)
            origin.given = f"`{source}`" if isinstance(source, str) else "a tensor"
            origin.is_mask = kind == "infinity" and masks.is_given_mask(operand.value)
            self._given.setdefault(storage, []).append(origin)
            self.origins.append(origin)
        return held[kind]

    def _source(self, part: Tensor) -> str | Call | None:
        return self._sources.get(part.untyped_storage())


def _first(origins: Iterable[Origin]) -> Origin:
    return min(origins, key=lambda origin: (origin.is_mask, origin.call.number))


def _origin(call: Call, tensor: Tensor, positions: Tensor) -> Origin:
    index = first_index(positions)
    return Origin(
        call, tensor[index].item(), index, int(positions.sum()), tuple(tensor.shape), describe_type(tensor)
    )


def _is_recomputing() -> bool:
    """A checkpoint runs its forward again in the middle of some other operator's backward."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return torch.is_grad_enabled() and torch.utils.checkpoint.__file__ in files
