"""Describes the values in a frame that Dynamo compiles. The descriptions keep no object of the user's alive.

Values have the names that Dynamo's guards give them, such as ``kwargs['mask']`` or ``G['scale']``.
"""

from __future__ import annotations

import ast
import contextlib
import enum
import inspect
import itertools
import re
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.compat.fx.graph_meta import example_value
from workbench.compat.runtime.subclasses import shards_of
from workbench.diagnostics.source_lines import function_name
from workbench.diagnostics.values import AUTOCAST, GRAD_MODE, Naming, PythonValue, TensorValue, Value
from workbench.units import shortened

_MAX_ITEMS, _MAX_DEPTH = 32, 2
_LOCAL = re.compile(r"L\['(\w+)'\]")
_ARGS_AND_KWARGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def describe(value: Any) -> Value:
    """Describes a value without running any of the user's code, such as a ``__repr__``."""
    kind = type(value)
    if issubclass(kind, Tensor):
        with contextlib.suppress(RuntimeError, TypeError), torch._C.DisableTorchFunction():
            return _describe_tensor(value)  # A nested tensor has no plain sizes.
    if value is None or kind in (int, float, bool, str, torch.dtype, torch.device):
        return PythonValue(kind.__name__, shortened(repr(value), 60), is_constant=True)
    if issubclass(kind, enum.Enum):
        return PythonValue(kind.__name__, f"{kind.__name__}.{value.name}", is_constant=True)
    text = kind.__name__
    if kind in (list, tuple, dict, set, torch.Size):
        text = f"{text} of {len(value)}"
    elif kind is CodeType:
        text = f"{value.co_name} of line {value.co_firstlineno}"
    elif kind in (FunctionType, BuiltinFunctionType) or issubclass(kind, type):
        text = value.__name__
    return PythonValue(kind.__name__, text)


def _describe_tensor(tensor: Any) -> TensorValue:
    shards = shards_of(tensor)
    return TensorValue(
        "Parameter" if getattr(tensor, "_is_param", False) and not shards else type(tensor).__name__,
        _concrete_sizes(tensor.shape),
        _concrete_sizes(tensor.stride()) if tensor.layout == torch.strided else None,
        str(tensor.dtype).removeprefix("torch."),
        str(tensor.device),
        tensor.requires_grad,
        _concrete_sizes(shards.local_shape) if shards else None,
        shards.placement if shards else None,
    )


def _concrete_sizes(sizes: Any) -> tuple[int, ...]:
    if not all(type(size) is int for size in sizes):
        raise TypeError("a symbolic size")
    return tuple(sizes)


def of_frame(frame: Any) -> dict[str, Value]:
    """Describes the frame's variables, the first items of its containers, and its grad mode and autocast."""
    casting = (kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind))
    grad = "inference_mode" if torch.is_inference_mode_enabled() else "no_grad"
    values: dict[str, Value] = {
        GRAD_MODE: PythonValue("mode", "gradients on" if torch.is_grad_enabled() else grad),
        AUTOCAST: PythonValue(
            "mode", ", ".join(str(torch.get_autocast_dtype(kind)) for kind in casting) or "off"
        ),
    }
    for name, value in frame.f_locals.items():
        values.update(_describe_nested(name, value, _MAX_DEPTH))
    return values


def _describe_nested(name: str, value: Any, depth: int) -> Iterator[tuple[str, Value]]:
    yield name, describe(value)
    if depth and type(value) in (list, tuple, dict):
        items = value.items() if type(value) is dict else enumerate(value)
        for key, item in itertools.islice(items, _MAX_ITEMS):
            if type(key) in (int, str):
                yield from _describe_nested(f"{name}[{key!r}]", item, depth - 1)


def of_graph(graph: GraphModule) -> Iterator[tuple[str, Value]]:
    """Describes the graph's input tensors, including those that the frame reaches through attributes."""
    for node in graph.graph.find_nodes(op="placeholder"):
        argument = node.meta.get("grapharg")
        is_own = argument is not None and argument.source is not None and not argument.pass_arg_as_tensor
        if is_own and isinstance(argument.example, Tensor):
            yield _LOCAL.sub(r"\1", argument.source.name), describe(argument.example)


def accelerator_of(graph: GraphModule) -> torch.device | None:
    values = map(example_value, graph.graph.nodes)
    devices = (value.device for value in values if isinstance(value, Tensor))
    return next((device for device in devices if device.type not in ("cpu", "meta")), None)


def object_at(name: str, frame: Any, *, with_globals: bool = False) -> Any:
    """Follows a chain of attributes and constant subscripts from a variable of the frame."""

    def follow(node: ast.expr) -> Any:
        if isinstance(node, ast.Attribute):
            return getattr(follow(node.value), node.attr)
        if isinstance(node, ast.Subscript):
            return follow(node.value)[ast.literal_eval(node.slice)]
        if isinstance(node, ast.Name) and with_globals:
            return (frame.f_locals if node.id in frame.f_locals else frame.f_globals)[node.id]
        if isinstance(node, ast.Name):
            return frame.f_globals if node.id == "G" else frame.f_locals[node.id]
        raise LookupError(name)

    return follow(ast.parse(name, mode="eval").body)


def look_up(name: str, frame: Any) -> Value | None:
    """Describes the value that a guard knows by that name, or returns None if it can't."""
    try:
        return describe(object_at(name, frame))
    except Exception:  # A property can raise anything.
        return None


def object_ids(frame: Any) -> dict[str, int]:
    """A decorator's wrapper has ``self`` as its first positional argument, or in the method that it wraps."""
    ids = {}
    for name, value in frame.f_locals.items():
        ids[name] = id(value)
        if type(value) is tuple and value:
            ids[f"{name}[0]"] = id(value[0])
        elif type(value) is MethodType:
            ids[f"{name}.__self__"] = id(value.__self__)
    return ids


def naming(frame: Any) -> Naming:
    """Finds the names that the user knows the function and its arguments by, also inside a decorator."""
    code, held = frame.f_code, frame.f_locals
    name, owner, aliases = function_name(code.co_name), held.get("self"), {}
    callables = (free for free in code.co_freevars if _is_wrappable(held.get(free)))
    free = next(callables, None) if code.co_flags & _ARGS_AND_KWARGS == _ARGS_AND_KWARGS else None
    if free is not None:
        wrapped, skipped = held[free], code.co_argcount
        if isinstance(wrapped, torch.nn.Module):
            aliases[free], owner, wrapped = "self", wrapped, wrapped.forward
        elif inspect.ismethod(wrapped):
            aliases[f"{free}.__self__"], owner = "self", wrapped.__self__
            if isinstance(owner, torch.nn.Module) and wrapped.__name__.endswith("_call_impl"):
                wrapped = owner.forward
        name = getattr(wrapped, "__name__", name)
        positional, keywords = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :][:2]
        with contextlib.suppress(TypeError, ValueError, LookupError):
            parameters = inspect.signature(wrapped).parameters.values()
            named = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][skipped:]
            aliases.update(
                {f"{positional}[{position}]": parameter for position, parameter in enumerate(named)}
            )
            owner = held[positional][0] if named[0] == "self" else owner
        aliases.update({f"{keywords}[{key!r}]": key for key in held.get(keywords, ())})
    return Naming(name if owner is None else f"{type(owner).__name__}.{name}", aliases, free is not None)


def _is_wrappable(value: object) -> bool:
    return issubclass(type(value), FunctionType | MethodType | torch.nn.Module)
