"""Defines the fields of a Chrome trace event that are read. msgspec skips the rest without decoding them."""

from __future__ import annotations

import contextlib
from typing import Annotated, Any, TypeVar

import msgspec

_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_ABSENT = msgspec.Raw()


class Mark(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """The details that the workbench adds to a range in its own traces.

    They apply to all events inside it.
    """

    subgraph: str | None = None
    phase: str | None = None
    nodes: str | None = None
    module: str | None = None
    file: str | None = None
    line: _Id | None = None
    calls: Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)] = 1
    is_kernel: bool = False
    """Whether the range itself is a generated kernel that runs on the CPU."""


class Args(msgspec.Struct, frozen=True, gc=False):
    correlation: _Id = 0
    external_id: _Id = msgspec.field(name="External id", default=0)
    old_external_id: _Id = msgspec.field(name="external id", default=0)
    sequence: _Id = msgspec.field(name="Sequence number", default=-1)
    mark: Mark | None = msgspec.field(name="workbench", default=None)
    stack: str = msgspec.field(name="Call stack", default="")
    # These stay undecoded, because they are needed only for the few events that are collectives or copies.
    elements: msgspec.Raw = msgspec.field(name="In msg nelems", default=_ABSENT)
    dtype: msgspec.Raw = _ABSENT
    copied_bytes: msgspec.Raw = msgspec.field(name="bytes", default=_ABSENT)
    input_shapes: msgspec.Raw = msgspec.field(name="Input Dims", default=_ABSENT)
    input_types: msgspec.Raw = msgspec.field(name="Input type", default=_ABSENT)


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = float("nan")
    dur: float = float("nan")
    args: Args = Args()


decode_events = msgspec.json.Decoder(list[Event]).decode


def event_from(fields: dict[str, Any]) -> Event:
    """Builds an event, leaving out any field that has an unusable type."""
    args = fields.get("args")
    name = {"name": str(fields["name"])} if isinstance(fields.get("name"), int | float) else {}
    event = _usable({**fields, **name, "args": {}}, Event)
    event.args = _usable(args, Args) if isinstance(args, dict) else Args()
    return event


def _usable(fields: dict[str, Any], kind: type[_Struct]) -> _Struct:
    with contextlib.suppress(msgspec.ValidationError):
        return msgspec.convert(fields, kind, strict=False)
    usable = {}
    for key in fields.keys() & kind.__struct_encode_fields__:
        with contextlib.suppress(msgspec.ValidationError):
            msgspec.convert({key: fields[key]}, kind, strict=False)
            usable[key] = fields[key]
    return msgspec.convert(usable, kind, strict=False)
