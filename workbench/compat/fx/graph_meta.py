"""Reads the metadata that Dynamo puts on the nodes of its graphs, and copies a graph with that metadata."""

from __future__ import annotations

import functools
import linecache
import operator
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental import symbolic_shapes

from workbench.compat.fx.uncompiled_regions import call_checkpoint_in
from workbench.diagnostics.source_lines import SourceLine, parse_stack

_OTHER_FILE = re.compile(r"^G\['__import_\w+'\]")
_GLOBAL = re.compile(r"(?:G\['__import_\w+'\]\.\w+|G\['\w+'\])")
_ON_THE_STACK = re.compile(r"L\['___stack\d+'\]")


@dataclass(frozen=True)
class ModuleCall:
    """One call of a module. A module that is called twice has two keys and one path."""

    key: str
    path: str
    type: Any


def stack_text(node: Node) -> str:
    return node.meta.get("stack_trace") or ""


def source_stack(node: Node) -> list[SourceLine]:
    return parse_stack(stack_text(node))


def _raw_module_stack(node: Node) -> dict[str, tuple[str, Any]]:
    return node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}


def module_sources(node: Node) -> tuple[Any, ...]:
    """Nodes with equal keys have the same `module_path`, which takes much longer to work out."""
    return tuple((source, id(kind)) for source, kind in _raw_module_stack(node).values())


def fill_in_source(module: GraphModule, source: SourceLine) -> None:
    """Gives `source` to all operations if none has a line, as when a built-in layer is called directly."""
    code = linecache.getline(source.file, source.line).strip()
    stack = f'  File "{source.file}", line {source.line}, in {source.function}\n    {code}\n'
    operations = [node for node in module.graph.nodes if node.op.startswith("call")]
    if not any(map(source_stack, operations)):
        for node in operations:
            node.meta["stack_trace"] = stack


def module_stack(node: Node) -> list[ModuleCall]:
    """Returns the modules that the node ran in, outermost first, with paths as in ``named_modules``.

    A module in a global variable has no such path. It is placed under its caller, whose cost it is part of.
    A module that was about to be called at a graph break has lost its name, so its class name is used.
    """
    stack = _raw_module_stack(node)
    calls: list[ModuleCall] = []
    callers: dict[str, str] = {}
    nameless = {source: kind for source, kind in stack.values() if _ON_THE_STACK.fullmatch(source)}
    for key, (source, kind) in stack.items():
        if (root := _ON_THE_STACK.match(source)) and root[0] in nameless:
            source = getattr(nameless[root[0]], "__name__", "module") + source[root.end() :]
        path = _module_path(_OTHER_FILE.sub("", source))
        if variable := _GLOBAL.search(source):
            path = callers.setdefault(variable[0], f"{calls[-1].path}." if calls else "") + path
        if path:
            calls.append(ModuleCall(key, path, kind))
    return calls


def module_path(node: Node) -> str | None:
    """Returns the path of the innermost module that the node ran in."""
    return next((call.path for call in reversed(module_stack(node))), None)


@functools.lru_cache(maxsize=2**14)
def _module_path(source: str) -> str:
    """Turns a source such as ``L['self']._modules['h'][0].attn`` into ``h.0.attn``."""
    source = re.sub(r"^L\['(self|fn)'\]|^L\['args'\]\[0\](?=\.)", "", source).replace("._orig_mod", "")
    source = re.sub(r"^[LG]\[|\._modules\b|\.__dict__\b|getattr\(", ".", source)
    return ".".join(re.findall(r"[^.\[\]'(), ]+", source))


def attribute_of(node: Node) -> Any:
    """Returns the constant or nested graph that a node refers to by name."""
    return functools.reduce(getattr, str(node.target).split("."), node.graph.owning_module)


def example_value(node: Node) -> Any:
    return node.meta.get("example_value")


def attributes_of(module: GraphModule) -> list[Any]:
    """The values that the graph reads from its own module."""
    return [operator.attrgetter(node.target)(module) for node in module.graph.find_nodes(op="get_attr")]


def is_weight(node: Node) -> bool:
    """Whether the input is a parameter, a buffer or other state that stays at one address."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    # FSDP1 puts plain views in the place of parameters.
    marked = marked or node.meta.get("workbench_is_sharded")
    return bool(marked) or isinstance(example_value(node), torch.nn.Parameter)


def is_written(node: Node) -> bool:
    """Whether an operator wrote to the node's tensor while Dynamo traced, and declared that it did."""
    value = example_value(node)
    return isinstance(value, torch.Tensor) and not value.is_inference() and value._version > 0


def is_symbolic(node: Node) -> bool:
    """Whether the node's value is a dynamic size, or a tensor that has one. This adds no guard."""
    value = example_value(node)
    sizes = value.shape if isinstance(value, torch.Tensor) else (value,)
    return any(is_open_size(size) for size in sizes)


def is_open_size(size: object) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def is_wrapped_float(node: Node) -> bool:
    """Whether the input is a Python float that Dynamo passes as a tensor, for ``item()`` to unwrap."""
    if (argument := node.meta.get("grapharg")) is not None:
        return bool(argument.pass_arg_as_tensor) and _holds_float(node)
    return bool(node.meta.get("workbench_wrapped_float"))


def input_name(node: Node) -> str:
    """Returns the input's name in the user's code, such as ``x`` or ``h.0.attn.weight``."""
    return str(node.meta.get("workbench_input_name") or node.name)


def copy_graph(module: GraphModule) -> GraphModule:
    """Copies `module` and its nested graphs. The copy holds no reference to the real inputs."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in module.graph.nodes:
        copies[node] = copy = graph.node_copy(node, copies.__getitem__)
        copy.meta.pop("unbacked_bindings", None)
        if (argument := copy.meta.pop("grapharg", None)) is not None:
            copy.meta["workbench_wrapped_float"] = is_wrapped_float(node)
            source = argument.source.name if argument.source is not None else ""
            copy.meta["workbench_is_sharded"] = bool(source) and argument.source.guard_source.is_fsdp_module()
            copy.meta["workbench_input_name"] = _module_path(re.sub(r"\._(parameters|buffers)\b", "", source))
    call_checkpoint_in(graph)
    copied = GraphModule(module, graph)
    for name, child in list(copied.named_children()):
        if isinstance(child, GraphModule):
            setattr(copied, name, copy_graph(child))
    copied.meta.update(_without(module.meta, "backend_id"))
    return copied


def _holds_float(node: Node) -> bool:
    value = example_value(node)
    return isinstance(value, torch.Tensor) and value.dtype == torch.float64 and value.dim() == 0


def _without(meta: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in meta.items() if name != key}


def is_about_dynamic_sizes(error: BaseException) -> bool:
    """Whether the error is about one of the symbols, such as ``s72``, that stand for dynamic sizes."""
    if isinstance(error, KeyError):
        return any(isinstance(key, sympy.Symbol) for key in error.args)
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, AssertionError) and files[-1:] == [symbolic_shapes.__file__]
