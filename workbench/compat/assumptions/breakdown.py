"""What the explanation of a small speed-up assumes about torch's profiler ranges and its log."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from workbench.compat.assumptions.compiling import compiling
from workbench.compat.assumptions.registry import Skip, assumption, expect, expect_equal, find
from workbench.compat.runtime import profiling


def _sine(x: Any) -> Any:
    return x.sin()


@assumption("the shares of guards and wrappers in a step's time")
def compiled_calls_have_profiler_ranges() -> None:
    if profiling.profiler_is_busy():
        raise Skip("another torch profiler is running")
    with compiling(_sine) as compiled:
        compiled.call(x := torch.ones(2))
        with profiling.profiling() as profiler:
            compiled.call(x)
    names = [event.name for event in profiler.function_events or ()]
    for wanted in ("TorchDynamo Cache Lookup", "Torch-Compiled Region"):
        expect(any(name.startswith(wanted) for name in names), f"a compiled call has no range {wanted!r}")
    source = inspect.getsource(find("torch._inductor.output_code.CompiledFxGraph.__call__"))
    expect("## Call CompiledFxGraph" in source, "a call of Inductor's code has no range")


@assumption("the reasons for which CUDA graphs were skipped")
def skipped_cuda_graphs_are_logged() -> None:
    logger = find("torch._inductor.cudagraph_utils.cudagraphs_log")
    expect_equal("the logger's name", logger.name, "torch._inductor.cudagraph_utils.__cudagraphs")
    source = inspect.getsource(find("torch._inductor.cudagraph_utils.log_cudagraph_skip_and_bump_counter"))
    expect("cudagraphs_log.warning(" in source, "a skip is no longer logged as a warning")
