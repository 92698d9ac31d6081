"""Describes one call of an operator: its operands, and which of them each element of a result comes from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.compat.runtime.dispatch import named_arguments, operator_name, tensors_in, written_by
from workbench.state.finite import float_parts, spread

_POINTWISE = frozenset(("to_copy", "to", "copy", "fill", "masked_fill", "where", "clone"))
_OVERWRITING = frozenset(("copy", "fill"))
_WITH_BIAS = frozenset(("addmm", "baddbmm", "addbmm", "addmv"))
_REDUCING_LISTS = frozenset(("norm", "max"))


@dataclass(frozen=True)
class Operand:
    tensor: Tensor
    value: Tensor
    """What the tensor held before the operator wrote to it."""
    is_aligned: bool
    """Whether each of its elements goes only to the result's elements at the same position."""
    used: Tensor | None = None
    """The positions at which the operator selects it, if it selects."""


@dataclass(frozen=True)
class Operation:
    name: str
    result: Tensor
    operands: list[Operand]
    numbers: list[float]
    arguments: list[Any]
    """The positional arguments, with the values that they had before the call."""
    is_pointwise: bool


def plain_name(func: Any) -> str:
    """Gives ``add`` for ``aten.add.Tensor``, ``aten.add_.Scalar`` and ``aten._foreach_add_.List``."""
    return operator_name(func).removeprefix("_foreach_").strip("_")


def operations_of(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any, earlier: Mapping[int, Tensor]
) -> Iterator[Operation]:
    """Gives one operation for each result. `earlier` has copies of the written tensors' parts, by id."""
    name, returned = plain_name(func), tensors_in(result)
    results = list({id(t): t for t in (*returned, *written_by(func, args, kwargs))}.values())
    is_list = operator_name(func).startswith("_foreach_")
    is_pointwise = name in _POINTWISE or torch.Tag.pointwise in getattr(func, "tags", ())
    is_pointwise |= is_list and name not in _REDUCING_LISTS
    keywords = [value for key, value in kwargs.items() if key != "out"]
    for position, whole in enumerate(results):
        own = [a[position] if is_list and _has(a, len(results)) else a for a in args]
        read = [*own[1:], *keywords] if name in _OVERWRITING else [*own, *keywords]
        used = _selected(name, func, args, kwargs)
        numbers = [float(a) for a in read if type(a) in (int, float)]
        before = [earlier.get(id(a), a) for a in (own[1:2] if name in _OVERWRITING else own)]
        for part in float_parts(whole):
            operands = []
            for tensor in tensors_in(read):
                may_align = is_pointwise or (name in _WITH_BIAS and tensor is own[0])
                for each in float_parts(tensor):
                    is_aligned = may_align and spread(each, part.shape) is not None
                    value = earlier.get(id(each), each)
                    operands.append(Operand(each, value, is_aligned, used.get(id(each))))
            yield Operation(name, part, operands, numbers, before, is_pointwise and part is whole)


def _has(argument: Any, count: int) -> bool:
    return isinstance(argument, list | tuple) and len(argument) == count


def _selected(name: str, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[int, Tensor]:
    if name not in ("where", "masked_fill"):
        return {}
    named = named_arguments(func, args, kwargs)
    if name == "masked_fill":
        return {id(named["self"]): named["mask"].logical_not()}
    if named.get("self") is named.get("other"):
        return {}
    return {
        id(named["self"]): named["condition"].bool(),
        id(named["other"]): named["condition"].logical_not(),
    }
