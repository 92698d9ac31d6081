"""What `job_hooks` and `job_compiles` assume about how torch runs a job."""

from __future__ import annotations

import sys
from typing import Any
from unittest import mock

import torch

from workbench.compat.assumptions.compiling import dynamo_state_restored
from workbench.compat.assumptions.registry import assumption, expect, expect_equal, find
from workbench.compat.runtime import frame_result

_WATCHING = "watching a job with capture"


@assumption(_WATCHING)
def module_call_looks_up_call_impl() -> None:
    callers = []

    def look_up(module: object) -> type:
        callers.append(sys._getframe(1).f_code)
        return str

    layer = torch.nn.ReLU()
    with mock.patch.object(torch.nn.Module, "_call_impl", property(look_up)):
        expect_equal("the result of the replaced call", layer(1), "1")
    expect_equal("the callers", callers, [find("torch.nn.Module._wrapped_call_impl").__code__])


@assumption("the split of a real step into data, optimizer and the rest")
def optimizers_and_loaders_open_named_ranges() -> None:
    range_type, opened = torch.autograd.profiler.record_function, {}
    enter = range_type.__enter__

    def note(span: Any) -> Any:
        opened[span.name.partition("#")[0]] = sys._getframe(1).f_locals.get("self")
        return enter(span)

    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))])
    batches = iter(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(1))))
    with mock.patch.object(range_type, "__enter__", note):
        optimizer.step()
        optimizer.zero_grad()
        next(batches)
    owners = {"Optimizer.step": optimizer, "Optimizer.zero_grad": optimizer, "enumerate(DataLoader)": batches}
    expect_equal("the ranges and their owners", opened, owners)
    expect_equal("the workers of the iterator", getattr(batches, "_num_workers", None), 0)


@assumption(_WATCHING)
def compiled_call_shows_its_arguments_and_result() -> None:
    eval_frame, seen = find("torch._dynamo.eval_frame"), dict[str, Any]()
    callback_for = eval_frame._callback_from_stance

    def keep_result(result: Any) -> None:
        seen.update(result=result)

    def note(callback: Any) -> Any:
        variables = sys._getframe(1).f_locals
        if callback:
            seen.update({name: variables.get(name) for name in ("fn", "args", "kwargs")})
            variables["cleanups"].append(
                lambda: frame_result.report(sys._getframe(1), keep_result, None, False)
            )
        return callback_for(callback)

    def double(number: int) -> int:
        return 2 * number

    with dynamo_state_restored(), mock.patch.object(eval_frame, "_callback_from_stance", note):
        torch.compile(double, backend="eager")(3)
    expect_equal("the call's variables", seen, {"fn": double, "args": (3,), "kwargs": {}, "result": 6})


@assumption("the real compiles and recompiles of a job")
def only_cold_frames_reach_the_converter() -> None:
    converter, names = find("torch._dynamo.convert_frame.CatchErrorsWrapper"), []
    convert = converter.__call__

    def note(callback: Any, frame: Any, *args: Any) -> Any:
        names.append(frame.f_code.co_name)
        expect(callback._torchdynamo_orig_backend._torchdynamo_orig_backend, "the callback has no backend")
        return convert(callback, frame, *args)

    def sine(x: torch.Tensor) -> torch.Tensor:
        return x.sin()

    with dynamo_state_restored(), mock.patch.object(converter, "__call__", note):
        compiled = torch.compile(sine, backend="eager")
        for _ in range(2):
            compiled(torch.ones(2))
    expect_equal("the conversions of a function that ran twice", names.count("sine"), 1)
