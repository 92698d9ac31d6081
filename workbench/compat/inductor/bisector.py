"""Switches off steps of a compile, through the hook that torch has for its compiler bisector.

The bisector's own driver isn't used. It resets Dynamo, keeps its state in files, and changes the backend of
every ``torch.compile`` in the process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import innermost_backend

from workbench.compat import compiler_config, patches

DECOMPOSITIONS = ("decomposition",)
GRAPH_PASSES = ("pre_grad_passes", "joint_graph_passes", "post_grad_passes")
LOWERINGS = ("lowerings",)
CUDA_GRAPHS = ("cudagraphs",)
_WITHOUT_CACHES = {"inductor.fx_graph_cache": False, "functorch.enable_autograd_cache": False}


def is_inductor(compiler: Any) -> bool:
    return compiler is not None and isinstance(
        innermost_backend(compiler), torch._TorchCompileInductorWrapper
    )


def inductor_options(compiler: Any) -> dict[str, Any]:
    """The settings that the `mode` and the `options` of ``torch.compile`` stand for."""
    return dict(getattr(innermost_backend(compiler), "config", {}))


@contextlib.contextmanager
def switched_off(subsystems: Collection[str], is_off: Callable[[str], bool]) -> Iterator[dict[str, None]]:
    """A step is a decomposition or a lowering, named by its operator, or a pass. Yields all that came up."""
    seen: dict[str, None] = {}

    def disable_subsystem(backend: str, subsystem: str, debug_info: Callable[[], str] | None = None) -> bool:
        if subsystem not in subsystems or debug_info is None:
            return subsystem in subsystems
        seen[step := _step(subsystem, debug_info())] = None
        return is_off(step)

    with compiler_config.patched(_WITHOUT_CACHES), patches.replaced(patches.BISECTOR_HOOK, disable_subsystem):
        yield seen


def _step(subsystem: str, text: str) -> str:
    from torch._inductor.virtualized import V

    if subsystem in LOWERINGS:  # Its text is only the node's name.
        return str(V.get_current_node().target)
    if subsystem in DECOMPOSITIONS:  # <OpOverload(op='aten.silu', overload='default')>
        return ".".join(text.split("'")[1::2]) or text
    return text
