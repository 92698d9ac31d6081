"""Recovers the values that a frame held from what the log says of its inputs and guards."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from workbench.diagnostics.values import AUTOCAST, GRAD_MODE, PythonValue, TensorValue, Value
from workbench.importers.compile_log import entries
from workbench.units import shortened

_LOCAL = re.compile(r"L\['(\w+)'\]")
_AS_TENSOR = re.compile(r"___as_tensor\((.*)\)(?:\.item\(\))?")
_DEVICE = re.compile(r"device\(type='(\w+)'(?:, index=(\d+))?\)")
_CLASS = re.compile(r"(\w+)'>")
_COMPARED = r" (?:==|is) (?!not )([^\n]{1,300}?)(?: +# [^\n]*| *)$"
_CONSTANT_LOCAL = re.compile(rf"_MATCH: L\['(\w+)'\]{_COMPARED}", re.MULTILINE)
_CONSTANT = re.compile(_COMPARED, re.MULTILINE)
_TYPE = re.compile(r"[^\n]{0,500}? type=<\w+ '([^'\n]{1,300})'>")
_GLOBAL_STATE = re.compile(r"___check_global_state\(\) against (\{.*\})")
_GRAD_MODE = re.compile(r'"grad_mode":(true|false)')
_AUTOCAST = re.compile(r'"dtype":\[([\d,]*)\],"enabled":\[([a-z,]*)\]')
_AUTOCAST_DTYPES = {"5": "torch.float16", "6": "torch.float32", "15": "torch.bfloat16"}


def name_of(source: str) -> str:
    """Names a value as a failed guard does."""
    return _LOCAL.sub(r"\1", source)


def of_tensor(source: str, tensor: entries.Tensor) -> dict[str, Value]:
    if number := _AS_TENSOR.fullmatch(source):  # Dynamo passes a float that varies as a tensor.
        return {name_of(number[1]): PythonValue("float", "", is_constant=True)}
    if (shape := _concrete(tensor.size)) is None:
        return {}
    device, kind = _DEVICE.fullmatch(tensor.device), _CLASS.search(tensor.type[-100:])
    is_subclass = tensor.is_traceable_wrapper_subclass
    value = TensorValue(
        kind[1] if kind and is_subclass else "Parameter" if tensor.is_parameter else "Tensor",
        shape,
        None if tensor.stride is None else _concrete(tensor.stride),
        tensor.dtype.removeprefix("torch."),
        ":".join(filter(None, device.groups())) if device else tensor.device,
        tensor.requires_grad,
    )
    return {name_of(source): value}


def _concrete(sizes: list[int | str]) -> tuple[int, ...] | None:
    numbers = tuple(size for size in sizes if isinstance(size, int))
    return numbers if len(numbers) == len(sizes) else None


def of_symbol(symbol: entries.Symbol) -> dict[str, Value]:
    """The value of a Python number that Dynamo has made dynamic."""
    source, value = symbol.source or "", _constant(symbol.val or "")
    if value is None or ".size()[" in source or ".stride()[" in source or ".storage_offset()" in source:
        return {}
    number = _AS_TENSOR.fullmatch(source)
    return {name_of(number[1] if number else source): value}


def of_guards(guards: str, subjects: Iterable[str]) -> dict[str, Value]:
    """The frame's constant variables, its modes, and what its guards say of each of `subjects`."""
    found: dict[str, Value] = {}
    for subject in subjects:
        position = guards.find(text := f"_MATCH: {_source_of(subject)} ")
        compared = _CONSTANT.match(guards, position + len(text) - 1) if position >= 0 else None
        if value := compared and _constant(compared[1]):
            found[subject] = value
        elif (kind := class_of(guards, subject)) and kind not in ("Tensor", "Parameter"):
            found[subject] = PythonValue(kind, _described(guards, subject, kind))
    for name, text in _CONSTANT_LOCAL.findall(guards):
        if value := _constant(text):
            found[name] = value
    state = _GLOBAL_STATE.search(guards, 0, 5000)
    if grad := state and _GRAD_MODE.search(state[1]):
        found[GRAD_MODE] = PythonValue("mode", "gradients on" if grad[1] == "true" else "no_grad")
    if autocast := state and _AUTOCAST.search(state[1]):
        devices = zip(autocast[1].split(","), autocast[2].split(","), strict=False)
        dtypes = [_AUTOCAST_DTYPES.get(dtype, "on") for dtype, enabled in devices if enabled == "true"]
        found[AUTOCAST] = PythonValue("mode", ", ".join(dtypes) or "off")
    return found


def class_of(guards: str, subject: str) -> str | None:
    position = guards.find(f"source={_source_of(subject)}, ")
    found = _TYPE.match(guards, position) if position >= 0 else None
    return found[1].rpartition(".")[2] if found else None


def _described(guards: str, subject: str, kind: str) -> str:
    if kind in ("int", "float", "str", "bool"):
        return ""  # Its value is unknown.
    length = re.search(rf"len\({re.escape(_source_of(subject))}\) == (\d+)", guards)
    return f"{kind} of {length[1]}" if length else kind


def _source_of(subject: str) -> str:
    return subject if subject.startswith("G[") else re.sub(r"^\w+", r"L['\g<0>']", subject)


def _constant(text: str) -> PythonValue | None:
    if text.startswith("torch."):
        return PythonValue("dtype", text, is_constant=True)
    if not re.fullmatch(r"None|True|False|-?\d[\d.e+-]{0,40}|'[^\\]*'|\"[^\\]*\"", text):
        return None
    try:
        return PythonValue(type(ast.literal_eval(text)).__name__, shortened(text, 60), is_constant=True)
    except (ValueError, SyntaxError, TypeError):
        return None
