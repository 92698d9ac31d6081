"""The parts of a log's JSON that are used, with their types. Any other key is skipped as it is decoded."""

from __future__ import annotations

import json
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Struct

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e17)]
_Decoded = TypeVar("_Decoded")


class StackFrame(Struct):
    filename: int = -1
    """An index into the process's table of strings."""
    line: Count | None = None
    name: str = ""
    loc: str | None = None


class WithStack(Struct):
    stack: list[StackFrame] = []


class Symbol(WithStack):
    source: str | None = None
    val: str | None = None


class Named(Struct):
    name: str = ""


class Tensor(Struct):
    id: int
    describer_id: int = 0
    dtype: str = ""
    device: str = ""
    size: list[int | str] = []
    stride: list[int | str] | None = None
    requires_grad: bool = False
    is_parameter: bool = False
    is_traceable_wrapper_subclass: bool = False
    type: str = "Tensor"


class TensorSource(Struct):
    id: int
    source: str
    describer_id: int = 0


class Metrics(Struct):
    co_name: str | None = None
    co_filename: str | None = None
    co_firstlineno: Count | None = None
    fail_type: str | None = None
    fail_reason: str | None = None
    fail_user_frame_filename: str | None = None
    fail_user_frame_lineno: Count | None = None
    restart_reasons: list[str | None] | None = None
    recompile_reason: str | None = None
    has_guarded_code: bool | None = None
    entire_frame_compile_time_s: Amount | None = None
    backend_compile_time_s: Amount | None = None
    inductor_compile_time_s: Amount | None = None
    dynamo_cumulative_compile_time_us: Amount | None = None
    backward_cumulative_compile_time_us: Amount | None = None
    runtime_triton_autotune_time_us: Amount | None = None
    dynamo_config: str | None = None
    inductor_config: str | None = None
    config_suppress_errors: bool | None = None
    pytorch_version: str | None = None
    python_version: str | None = None
    cuda_version: str | None = None
    triton_version: str | None = None


class Present(Struct):
    """A kind of record whose content is all in its payload."""


class Envelope(Struct):
    """The JSON on a record's first line. One of the fields after `has_payload` says what kind it is."""

    rank: Count | None = None
    compiled_autograd_id: Count | None = None
    frame_id: Count | None = None
    frame_compile_id: Count | None = None
    attempt: Count | None = None
    has_payload: str | None = None
    interned: tuple[str | None, int] | None = msgspec.field(default=None, name="str")
    artifact: Named | None = None
    graph_dump: Named | None = None
    dynamo_start: WithStack | None = None
    create_symbol: Symbol | None = None
    describe_tensor: Tensor | None = None
    describe_source: TensorSource | None = None
    compilation_metrics: Metrics | None = None
    bwd_compilation_metrics: Metrics | None = None
    compilation_metrics_runtime: Metrics | None = None
    chromium_event: Present | None = None
    dynamo_output_graph: Present | None = None
    dynamo_cpp_guards_str: Present | None = None
    exported_program: Present | None = None
    inductor_output_code: Present | None = None
    aot_inference_graph: Present | None = None
    aot_forward_graph: Present | None = None
    aot_backward_graph: Present | None = None

    @property
    def compile_id(self) -> str | None:
        """As torch writes it: ``2/1`` is the second compile of frame 2, and ``!0`` is compiled autograd's."""
        parts = [] if self.compiled_autograd_id is None else [f"!{self.compiled_autograd_id}"]
        if self.frame_id is not None:
            parts.append(f"{self.frame_id}/{self.frame_compile_id or 0}")
        return "/".join(parts) or None


class EventArguments(Struct):
    compile_id: str | None = None


class TimedEvent(Struct):
    name: str
    ph: str
    ts: Amount
    args: EventArguments | None = None


class CacheLookup(Struct):
    cache_status_detailed: str | None = None
    cache_status_guard_expr: str | None = None
    cache_bypass_reason: str | None = None
    time_saved_ms: Amount | None = None
    components: list[str] | None = None


class TorchVersion(Struct):
    pytorch_version: str | None = None


def decode(text: bytes | str, kind: type[_Decoded]) -> _Decoded | None:
    """Gives None if the text isn't JSON of that type."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        pass
    try:
        # Python also writes NaN, Infinity and lone surrogates, which strict JSON doesn't have.
        value: Any = json.loads(text, parse_constant=lambda _: None)
        return msgspec.json.decode(json.dumps(value, ensure_ascii=False).encode(errors="replace"), type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
