"""The backends that come with torch: eager, Inductor in each mode, and any other registered with Dynamo."""

from __future__ import annotations

import functools

import torch

from workbench.backends.backend import Backend, Script
from workbench.compat.dynamo.standalone import compile_standalone
from workbench.compat.inductor import compilers
from workbench.errors import UnavailableError
from workbench.transforms import node_ranges


def names() -> list[str]:
    modes = [f"inductor-{mode}" for mode in compilers.inductor_modes()]
    return list(
        dict.fromkeys(
            ["eager", "dynamo-eager", "aot_eager", "inductor", *modes, *compilers.registered_names()]
        )
    )


def create(name: str) -> Backend:
    if name == "eager":
        return Backend(None, with_node_ranges=node_ranges.eager_with_ranges, script=Script(None))
    modes = {"inductor": "default", **{f"inductor-{mode}": mode for mode in compilers.inductor_modes()}}
    if name in modes:
        mode = modes[name]
        script = Script("'inductor'" if mode == "default" else f"'inductor', mode={mode!r}")
        cuda_graphs = compilers.inductor_modes().get(mode, False)
        warmup = compilers.inductor_warmup
        return Backend(compilers.inductor(mode), _start_inductor, cuda_graphs, script=script, warmup=warmup)
    name = "eager" if name == "dynamo-eager" else name
    return Backend(
        compilers.registered(name),
        cuda_graphs=name == "cudagraphs",
        with_node_ranges={
            "eager": node_ranges.eager_with_ranges,
            "aot_eager": node_ranges.aot_eager_with_ranges,
        }.get(name),
        script=Script(repr(name)),
    )


def _start_inductor(device: torch.device) -> None:
    if lack := compilers.what_inductor_lacks(device):
        raise UnavailableError(lack)
    if device.type != "cpu":
        compilers.wait_for_compile_workers()
    _compile_a_first_kernel(device)


@functools.cache
def _compile_a_first_kernel(device: torch.device) -> None:
    """Pays Inductor's one-time costs: its imports, probing the processor and precompiling headers."""
    graph = torch.fx.Graph()
    graph.output((graph.call_function(torch.sin, (graph.placeholder("x"),)),))
    inputs = [torch.ones(64, device=device, dtype=torch.float32)]
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    compile_standalone(module, inputs, compilers.inductor("default")).call(*inputs)
