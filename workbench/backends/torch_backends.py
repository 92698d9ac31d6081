"""Eager, Inductor in each of its modes, and whatever else is registered with Dynamo."""

from __future__ import annotations

import functools

import torch

from workbench.backends.backend import Backend, UnavailableError
from workbench.compat import compilers
from workbench.compat.standalone import compile_standalone


def names() -> list[str]:
    modes = [f"inductor-{mode}" for mode in compilers.inductor_modes()]
    return list(
        dict.fromkeys(
            ["eager", "dynamo-eager", "aot_eager", "inductor", *modes, *compilers.registered_names()]
        )
    )


def create(name: str) -> Backend:
    if name == "eager":
        return Backend(None)
    if name == "dynamo-eager":
        return Backend(compilers.registered("eager"))
    modes = {"inductor": "default", **{f"inductor-{mode}": mode for mode in compilers.inductor_modes()}}
    if name in modes:
        cuda_graphs = compilers.inductor_modes().get(modes[name], False)
        return Backend(compilers.inductor(modes[name]), _start_inductor, cuda_graphs)
    return Backend(compilers.registered(name), cuda_graphs=name == "cudagraphs")


def _start_inductor(device: torch.device) -> None:
    if lack := compilers.what_inductor_lacks(device):
        raise UnavailableError(lack)
    _compile_a_first_kernel(device)


@functools.cache
def _compile_a_first_kernel(device: torch.device) -> None:
    """Inductor's first kernel pays for imports, probing the processor and precompiling headers."""
    graph = torch.fx.Graph()
    graph.output((graph.call_function(torch.sin, (graph.placeholder("x"),)),))
    inputs = [torch.ones(64, device=device, dtype=torch.float32)]
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    compile_standalone(module, inputs, compilers.inductor("default")).call(*inputs)
