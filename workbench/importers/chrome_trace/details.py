"""Reads what only some events record: an operator's Python stack, and the size of a collective or a copy."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from workbench.analysis.operators import COMMUNICATION_RECORD
from workbench.importers.chrome_trace.event import Args, Event

BACKEND_RANGES = ("nccl:", "gloo:", "xccl:", "ucc:", "mpi:")
"""The start of the names of the ranges that a process group opens around a collective."""
_TYPES_BY_BYTES = {
    1: "bool|byte|char|signed char|unsigned char",
    2: "half|bfloat16|short|short int",
    4: "float|int|complexhalf|complex<half>",
    8: "double|long|long int|long long|complexfloat|complex<float>",
    16: "complexdouble|complex<double>",
}
_BYTES = {name: size for size, names in _TYPES_BY_BYTES.items() for name in names.split("|")}


class Detail(NamedTuple):
    stack: str = ""
    """The Python frames, innermost first and separated by semicolons."""
    size_bytes: float | None = None


class Details:
    """Numbers the distinct details of a trace's events. The number 0 means that an event has none."""

    def __init__(self) -> None:
        self.numbers = {Detail(): 0}
        self._names_seen, self._has_stacks = 0, False
        self._of_copies: dict[bytes, int] = {}
        self._sized: list[int] = []

    def of(
        self, events: Sequence[Event], name: NDArray[Any], names: dict[Hashable, int]
    ) -> NDArray[np.int32]:
        """`name` has each event's number in `names`, which grows from one call to the next."""
        new = itertools.islice(reversed(names.items()), len(names) - self._names_seen)
        starts = (COMMUNICATION_RECORD, *BACKEND_RANGES, "Memcpy ", "Memset ")
        self._sized += [number for text, number in new if str(text).startswith(starts)]
        is_first, self._names_seen = not self._names_seen, len(names)
        found = np.zeros(len(events), np.int32)
        # In a trace with such stacks most operators have one, so after the first events a sample will do.
        self._has_stacks |= any(event.args.stack for event in (events if is_first else events[::64]))
        if self._has_stacks:
            stacks = [event.args.stack for event in events]
            numbers = {stack: self._number(Detail(stack)) for stack in dict.fromkeys(stacks)}
            found[:] = list(map(numbers.__getitem__, stacks))
        if self._sized:
            is_sized = np.zeros(len(names), bool)
            is_sized[self._sized] = True
            sized = np.flatnonzero(is_sized[name])
            found[sized] = [self._with_size(events[index]) for index in sized.tolist()]
        return found

    def _with_size(self, event: Event) -> int:
        copied = bytes(event.args.copied_bytes)
        if (number := self._of_copies.get(copied)) is None:
            size_bytes = _size_bytes(event.args, has_inputs=event.name != COMMUNICATION_RECORD)
            number = self._number(Detail(event.args.stack, size_bytes))
            if copied:  # Copies are many, and have few sizes.
                self._of_copies[copied] = number
        return number

    def _number(self, detail: Detail) -> int:
        return self.numbers.setdefault(detail, len(self.numbers))


def _size_bytes(args: Args, *, has_inputs: bool) -> float | None:
    """Newer releases of torch record the message's size. Older ones have it only with ``record_shapes``."""
    with contextlib.suppress(msgspec.MsgspecError, UnicodeError, KeyError, OverflowError):
        if args.copied_bytes:
            return float(max(msgspec.json.decode(args.copied_bytes, type=int), 0))
        if args.elements:
            shapes = [[msgspec.json.decode(args.elements, type=int)]]
            types = [msgspec.json.decode(args.dtype, type=str)]
        elif has_inputs:
            shapes = msgspec.json.decode(args.input_shapes, type=list[list[int]])
            types = msgspec.json.decode(args.input_types, type=list[str])
        else:
            return None
        pairs = zip(shapes, types, strict=False)
        size = sum(math.prod(map(float, shape)) * _element_bytes(name) for shape, name in pairs)
        # A call that only waits records a message of no elements. An empty input is a real size.
        is_known = 0 < size < math.inf or (size == 0 and bool(shapes and types) and not args.elements)
        return size if is_known else None
    return None


def _element_bytes(dtype: str) -> int:
    name = dtype.replace("c10::", "").lower()
    return 1 if name.startswith("float8") else _BYTES[name]
