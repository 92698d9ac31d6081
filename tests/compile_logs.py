"""Writes made-up ``TORCH_TRACE`` logs, in the format of torch 2.13."""

import hashlib
import json

import workbench as wb

FILE = "/cluster/train.py"
TORCH = "/opt/src/torch"


def record(kind, metadata=None, payload=None, *, pid=7, **context):
    envelope = {kind: {} if metadata is None else metadata, **context}
    if payload is not None:
        envelope["has_payload"] = hashlib.md5(payload.encode()).hexdigest()
    lines = [] if payload is None else [f"\t{line}\n" for line in payload.split("\n")]
    return (
        f"V0718 15:30:01.875000 {pid} torch/_dynamo/utils.py:1900] {json.dumps(envelope)}\n{''.join(lines)}"
    )


def artifact(name, payload, **context):
    text = payload if isinstance(payload, str) else json.dumps(payload)
    return record("artifact", {"name": name, "encoding": "string"}, text, **context)


def graph_text(operations, file=FILE, code="y = x.{}()"):
    lines = [
        "class GraphModule(torch.nn.Module):",
        '    def forward(self, L_x_: "f32[2]"):',
        "        y = L_x_",
    ]
    for line, name in enumerate(operations, 11):
        lines.append(f"        # File: {file}:{line} in forward, code: {code.format(name)}")
        lines.append(f'        {name}: "f32[2]" = y.{name}();  y = None')
    return "\n".join([*lines, "        return (y,)", ""])


def break_text(line, code="print(x)", file=FILE, inside=""):
    return (
        f"Graph break in user code at {file}:{line}\nGraph Break Reason: Failed to trace builtin operator\n"
        "  Explanation: Dynamo does not know how to trace builtin operator `print` with argument types\n\n"
        f'User code traceback:\n  File "{file}", line {line}, in forward\n    {code}\n{inside}'
    )


def compiled(compile_id="0/0", operations=("sin",), *, size=2, artifacts=(), file=FILE, rank=None, **metrics):
    """The records of one compile. `artifacts` are pairs of a name and a payload."""
    frame_id, number = map(int, compile_id.split("/"))
    context = {} if rank is None else {"rank": rank}
    context |= {"frame_id": frame_id, "frame_compile_id": number, "attempt": 0}
    metrics = {"co_name": "forward", "co_filename": file, "co_firstlineno": 10, **metrics}
    tensor = {"id": 0, "dtype": "torch.float32", "device": "device(type='cuda', index=0)", "size": [size]}
    guard = f"{frame_id}/{number - 1}: tensor 'x' size mismatch at index 0. expected 2, actual {size}"
    parts = [
        artifact("recompile_reasons", guard, **context) if number else "",
        record("str", [f"{TORCH}/_dynamo/convert_frame.py", 0]),
        record("str", [file, 1]),
        record(
            "dynamo_start", {"stack": [{"line": 10, "name": metrics["co_name"], "filename": 1}]}, **context
        ),
        record("describe_tensor", tensor, **context),
        record("describe_source", {"id": 0, "source": "L['x']"}, **context),
        record("dynamo_output_graph", {}, graph_text(operations, file), **context),
        *(artifact(name, payload, **context) for name, payload in artifacts),
        record(
            "inductor_output_code", {}, f"@triton.jit\ndef fused_{'_'.join(operations)}(): ...", **context
        ),
        record("compilation_metrics", {"entire_frame_compile_time_s": 1.5, **metrics}, **context),
    ]
    return "".join(parts)


def imported(folder, text, name="job"):
    (path := folder / f"{name}.log").write_bytes(text if isinstance(text, bytes) else text.encode())
    return wb.import_compile_log(path)


def imported_ranks(folder, texts, name="job"):
    (folder := folder / name).mkdir()
    for rank, text in enumerate(texts):
        (folder / f"dedicated_log_torch_trace_rank_{rank}_x.log").write_text(text)
    return wb.import_compile_log(folder)


def messages(run, code):
    return run.findings.loc[run.findings["code"] == code, "message"].tolist()
