"""What the workbench uses of Thunder beyond ``thunder.jit``. Thunder is imported only when asked for."""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch.fx import GraphModule, Node

from workbench.compat.fx import checkpoints, regions
from workbench.compat.fx.graph_meta import copy_graph, example_value
from workbench.compat.thunder import loader as thunder_import
from workbench.errors import UnavailableError, describe

_EMPTY = "torch.Size([0])"  # This is text, because comparing a dynamic size would add a guard.


def load() -> ModuleType:
    loaded = _load_once()
    if isinstance(loaded, Exception):
        is_absent = isinstance(loaded, ModuleNotFoundError) and loaded.name == "thunder"
        cause = "Thunder isn't installed." if is_absent else f"Thunder fails to load ({describe(loaded)})."
        cure = "Install the supported release, then restart: pip install lightning-thunder==0.2.6"
        raise UnavailableError(f"{cause} {cure}") from loaded
    return loaded


@functools.cache
def _load_once() -> ModuleType | Exception:
    """A failed import leaves Thunder's registries half full, so a second try would only hide the cause."""
    try:
        return thunder_import.load_thunder()
    except Exception as error:
        return error


def is_jit(fn: object) -> bool:
    return fn is getattr(sys.modules.get("thunder"), "jit", NotImplemented)


def is_jitted(fn: object) -> bool:
    return "thunder" in sys.modules and hasattr(fn, "_lc_cd")


def executors_without_torch_compile() -> list[Any]:
    executors = load().get_default_executors()
    return [executor for executor in executors if not executor.name.startswith("torchcompile")]


def convert_checkpoints(module: GraphModule) -> None:
    """Rewrites the torch calls in checkpointed regions as Thunder's, in place. ``thunder.jit`` doesn't."""
    load().dynamo.utils.checkpoint_converter(module, module)


def for_jit(module: GraphModule) -> GraphModule:
    """Returns a copy of the graph without the constructs that ``thunder.jit`` fails on."""
    module = copy_graph(module)
    for node in module.graph.find_nodes(op="call_function", target=torch.cat):
        # Torch skips an operand of shape [0], with which Hugging Face's caches start. Thunder refuses it.
        kept = [n for n in (node.args[0] if node.args else ()) if str(example_value(n).shape) != _EMPTY]
        if any(example_value(n).dtype == example_value(node).dtype for n in kept):
            node.update_arg(0, kept)
    module.recompile()
    convert_checkpoints(module)
    # FX's own __call__ walks the traceback of an error, which under Thunder's interpreter never ends.
    own_class: Any = type(module)
    own_class.__call__ = torch.nn.Module.__call__
    return module


def unsupported_nodes(module: GraphModule) -> dict[Node, tuple[Node, str]]:
    """Maps each node that Thunder can't compile to the node at fault and the reason.

    For a checkpointed region, the node at fault may be inside the region.
    """
    support = load().dynamo.utils
    nodes = list(module.graph.nodes)
    depths = regions.regions_before_each(nodes, grad_enabled=True)
    found = {}
    for node, state in zip(nodes, depths, strict=True):
        if not node.op.startswith("call"):
            continue
        if not state.allows_cut:
            found[node] = node, "it is inside vmap, sdpa_kernel or a similar context"
        elif checkpoints.is_region(node):
            if obstacle := region_obstacle(node):
                found[node] = obstacle
        elif reason := _why_unsupported(support, node):
            found[node] = node, reason
    return found


def region_obstacle(region: Node) -> tuple[Node, str] | None:
    """Returns the node that keeps Thunder from compiling a whole checkpointed region, and the reason."""
    body = checkpoints.body_of(region)
    if checkpoints.policy_of(body) is not None:
        return region, "Thunder has no selective checkpointing"
    if nested := checkpoints.regions_of(body):
        return nested[0], "Thunder doesn't support a checkpoint inside another"
    if inside := unsupported_nodes(body):
        return next(iter(inside.values()))
    try:
        load().dynamo.utils._checkpoint_function_converter(copy_graph(body))
    except Exception as error:
        return region, f"its calls can't be converted ({describe(error)})"
    return None


def is_unreadable_function(node: Node) -> bool:
    """Whether this is a custom autograd function in a form too new for Thunder. Its own check misses that."""
    return (
        node.target is torch.ops.higher_order.autograd_function_apply
        and "args_tensor_mask" not in node.kwargs
    )


def _why_unsupported(support: Any, node: Node) -> str | None:
    if is_unreadable_function(node):
        return "Thunder can't read this torch's form of a custom autograd function"
    try:
        is_supported, why = support.is_node_supported_by_thunder(node, {})
    except Exception as error:
        return f"Thunder's check of whether it is supported raised {describe(error, limit=160)}"
    if is_supported:
        return None
    if why.exception:
        return f"Thunder can't trace it with these arguments ({why.exception.splitlines()[0][:160]})"
    if "automatic torch fallback" in why.info:
        return "Thunder would only pass it on to torch"
    return "Thunder has no such operation"


def traces_text(jitted: Any) -> str:
    """Returns the first and last trace, forward and backward, of a function that has run."""
    thunder = load()
    sections = []
    for phase, traces in (
        ("forward", thunder.last_traces(jitted)),
        ("backward", thunder.last_backward_traces(jitted)),
    ):
        for which, trace in (("first", traces[0]), ("last", traces[-1])) if traces else ():
            sections.append(f"# Thunder's {which} {phase} trace\n{trace}")
    return "\n\n".join(sections)
