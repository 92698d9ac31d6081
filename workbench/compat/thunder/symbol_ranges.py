"""Puts a range around each symbol of Thunder's final traces, with the FX nodes that the symbol came from.

A symbol of the first trace knows its line in the graph's code. It gets that line's node as a tag, which
Thunder passes on to the symbols of its backward and to those that execute it.
"""

from __future__ import annotations

import functools
import linecache
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from workbench.compat.inductor import provenance

_ASSIGNED = re.compile(r"(?:^|; )\s*(\w+) = ")


@dataclass(frozen=True)
class _NodeTag:
    name: str


def with_symbol_ranges(jitted: Any, push: Callable[..., None], pop: Callable[[], None]) -> Any:
    """Returns the jitted function with ranges. They are added last, so they don't affect fusion."""
    from thunder.core.transforms import add_transform

    return add_transform(jitted, transform=_range_transform(push, pop)(jitted._lc_cd.fn))


def _with_subsymbols(bound: Any) -> Iterator[Any]:
    yield bound
    for inner in bound.subsymbols:
        yield from _with_subsymbols(inner)


def _tag_with_nodes(trace: Any, module: object) -> None:
    if not isinstance(module, GraphModule):
        return
    file = module.forward.__code__.co_filename
    origins = {node.name: provenance.name_of(node) for node in module.graph.nodes}
    for bound in trace.bound_symbols:
        if bound.source_filename == file and bound.source_positions is not None:
            assigned = _ASSIGNED.search(linecache.getline(file, bound.source_positions.lineno))
            if assigned and (origin := origins.get(assigned[1])):
                for member in _with_subsymbols(bound):
                    member.tags.add(_NodeTag(origin))


def _with_nodes(symbols: list[Any]) -> Iterator[tuple[Any, tuple[str, ...]]]:
    """Yields each symbol with its nodes.

    A symbol with no tag, such as a sum of gradients, gets the nodes of its latest input.
    """
    made: dict[str, tuple[int, tuple[str, ...]]] = {}
    for position, bound in enumerate(symbols):
        members = _with_subsymbols(bound) if bound.sym.is_fusion else [bound]
        nodes = tuple(sorted({tag.name for m in members for tag in m.tags if isinstance(tag, _NodeTag)}))
        inputs = (made[proxy.name] for proxy in bound.flat_proxy_args if proxy.name in made)
        if nodes := nodes or max(inputs, default=(0, ()))[1]:
            made.update((proxy.name, (position, nodes)) for proxy in bound.flat_proxy_outs)
        yield bound, nodes


@functools.cache
def _range_transform(push: Callable[..., None], pop: Callable[[], None]) -> Any:
    from thunder.core.trace import from_trace
    from thunder.core.transforms import Transform
    from thunder.dev_utils.utils import NON_COMPUTATION_PRIMS
    from thunder.extend import OperatorExecutor

    executor = OperatorExecutor("workbench_ranges")
    opening = executor.register_operator("workbench_range_push", meta=lambda name, nodes: None, fn=push)
    closing = executor.register_operator("workbench_range_pop", meta=lambda: None, fn=pop)

    class SymbolRanges(Transform):  # type: ignore[misc]
        def __init__(self, module: object) -> None:
            self._module = module

        def transform_traces_pre_prologue(self, *traces: Any, **options: Any) -> Any:
            _tag_with_nodes(traces[1], self._module)
            return traces

        def transform_trace_post_optimization(self, trace: Any, **options: Any) -> Any:
            ranged = from_trace(trace)
            for bound, nodes in _with_nodes(trace.bound_symbols):
                if bound.sym.id in NON_COMPUTATION_PRIMS:
                    ranged.bound_symbols.append(bound)
                    continue
                results = ", ".join(output.name for output in bound.flat_proxy_outs)
                name = f"symbol {bound.sym.name}" + (f" ({results})" if results else "")
                ranged.bound_symbols += [
                    opening.bind(name, nodes, output=None),
                    bound,
                    closing.bind(output=None),
                ]
            return ranged

    return SymbolRanges
