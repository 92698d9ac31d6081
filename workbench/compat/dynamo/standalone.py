"""Hands a graph to a backend the way Dynamo would, but without tracing it again.

A backend expects more than a graph and inputs. It needs a tracing context whose fake tensors say which sizes
are dynamic, and marks that say which inputs stay at one address. Both are made anew here, so that a backend's
guards never reach the shape environment of the capture.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.source import AttrSource, LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    StatefulSymbolicContext,
    SubclassSymbolicContext,
    is_nested_int,
)
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from workbench.compat.dynamo.compile_log import GeneratedCode
from workbench.compat.dynamo.tracing import Compiler
from workbench.compat.fx import graph_meta
from workbench.compat.runtime.dispatch import has_strided_data
from workbench.compat.runtime.subclasses import is_wrapper


@dataclass(frozen=True)
class Standalone:
    call: Callable[..., Any]
    code: GeneratedCode
    _shapes: ShapeEnv
    _symbolic_inputs: list[Any]

    def accepts(self, inputs: Sequence[Any]) -> bool:
        """Whether the compiled code is also valid for these sizes, according to the backend's guards."""
        if any(isinstance(value, Tensor) and is_traceable_wrapper_subclass(value) for value in inputs):
            return False  # Their guards can't be written without Dynamo's sources.
        sized = [
            i for i, value in enumerate(self._symbolic_inputs) if isinstance(value, Tensor | torch.SymInt)
        ]
        symbolic = [self._symbolic_inputs[i] for i in sized]
        guards = self._shapes.produce_guards_expression(symbolic, ignore_static=False)
        return guards is None or self._shapes.evaluate_guards_expression(guards, [inputs[i] for i in sized])


def compile_standalone(module: GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Standalone:
    """Compiles a copy of `module`. Dynamic sizes stay dynamic, with the sizes of `inputs` as their hints."""
    module = graph_meta.copy_graph(module)
    original_text = module.code
    shapes = ShapeEnv()
    context = TracingContext(FakeTensorMode(shape_env=shapes))
    module.meta["dynamo_compile_id"] = None
    attributes = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    module._param_name_to_source = {name: LocalSource(name) for name, _ in attributes}  # type: ignore[assignment]
    placeholders = module.graph.find_nodes(op="placeholder")
    symbolic = [_as_symbolic(node, value, context) for node, value in zip(placeholders, inputs, strict=True)]
    # The length of a jagged tensor's ragged axis is an input too, and must be that tensor's own symbol.
    ragged = {
        size: symbol
        for real, fake in zip(inputs, symbolic, strict=True)
        if _is_jagged(real)
        for size, symbol in zip(real.shape, fake.shape, strict=True)
    }
    symbolic = [
        ragged.get(v, v) if is_nested_int(real) else v for real, v in zip(inputs, symbolic, strict=True)
    ]
    examples = [
        real if isinstance(real, Tensor) else fake for real, fake in zip(inputs, symbolic, strict=True)
    ]
    code = GeneratedCode()
    # With a cache key of its own, this compile can't make a later one of the whole step look short.
    tag = f"{torch.compiler.config.cache_key_tag} standalone"
    with tracing(context), code.listening(), torch.compiler.config.patch(cache_key_tag=tag):  # type: ignore[attr-defined]
        compiled = compiler(module, examples)
    if not callable(compiled):
        raise TypeError(f"the backend returned {type(compiled).__name__}, which can't be called")
    result = compiled if isinstance(compiled, GraphModule) else getattr(compiled, "__self__", None)
    if isinstance(result, GraphModule) and result.code != original_text:
        code.rewritten_graph = result.code
    return Standalone(compiled, code, shapes, symbolic)


def _as_symbolic(node: Node, value: Any, context: TracingContext) -> Any:
    source = node._dynamo_source = LocalSource(node.name)
    mode, traced = context.fake_mode, graph_meta.example_value(node)
    assert mode is not None and mode.shape_env is not None
    # Duck sizing gives equal dynamic sizes one symbol, which keeps the equalities that the graph relies on.
    if isinstance(value, int) and not isinstance(value, bool):
        symbol = mode.shape_env.create_unspecified_symbol(value, source, DimDynamic.DUCK)
        return mode.shape_env.create_symintnode(symbol, hint=value, source=source)
    if not isinstance(value, Tensor):
        return value
    if value.dtype == torch.float64 and value.dim() == 0:
        # With a source it would become a symbolic float, for which AOTAutograd asks Dynamo to trace again.
        return mode.from_tensor(value, static_shapes=True)
    is_symbolic_wrapper = _is_jagged(value) or (is_wrapper(value) and graph_meta.is_symbolic(node))
    if not (has_strided_data(value) or is_symbolic_wrapper):
        return mode.from_tensor(value, static_shapes=True, source=source)
    if value not in context.tensor_to_context:
        context.tensor_to_context[value] = _symbolic_context(value, traced, source)
    known = context.tensor_to_context[value]
    return mode.from_tensor(value, source=known.tensor_source, symbolic_context=known)


def _is_jagged(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.jagged


def _symbolic_context(value: Any, traced: Any, source: Any) -> StatefulSymbolicContext:
    sizes = traced.shape if isinstance(traced, Tensor) and traced.dim() == value.dim() else value.shape
    kinds = [DimDynamic.DUCK if graph_meta.is_open_size(size) else DimDynamic.STATIC for size in sizes]
    if not is_traceable_wrapper_subclass(value):
        return StatefulSymbolicContext(dynamic_sizes=kinds, tensor_source=source)
    inner: dict[str, Any] = {
        name: _symbolic_context(part, getattr(traced, name, None), AttrSource(source, name))
        for name in value.__tensor_flatten__()[0]
        if isinstance(part := getattr(value, name), Tensor)
    }
    return SubclassSymbolicContext(dynamic_sizes=kinds, tensor_source=source, inner_contexts=inner)
