"""Runs a graph as a sequence of subgraphs, each under its own compiler."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from workbench.compat.dynamo.standalone import Standalone, compile_standalone
from workbench.compat.dynamo.tracing import Compiler, as_traced, without_lazy_graphs
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import provenance
from workbench.split import fingerprint
from workbench.split.fx_subgraph import FxSubgraph, Group, cut, operations, with_floats_fixed

Choice = tuple[object, Compiler | None]
"""A key that consecutive nodes of one subgraph share, and that subgraph's compiler (None for eager)."""


class Composite:
    """Compiles each subgraph at its first call, when its real inputs exist. Equal subgraphs compile once.

    `choices` maps node names to choices. A node that it leaves out joins the subgraph before it.
    """

    def __init__(self, module: GraphModule, choices: Mapping[str, Choice]) -> None:
        self._module = graph_meta.copy_graph(module)
        self._choices = choices
        placeholders = self._module.graph.find_nodes(op="placeholder")
        self._floats = [
            (i, node.name) for i, node in enumerate(placeholders) if graph_meta.is_wrapped_float(node)
        ]
        self._drivers: dict[tuple[tuple[str, float], ...], Callable[..., Any]] = {}
        self._compiled: dict[object, list[Standalone]] = {}
        self._adapt: Callable[[Any], Any] = lambda call: call

    def __call__(self, *inputs: Any) -> Any:
        floats = tuple((name, float(inputs[position])) for position, name in self._floats)
        if floats not in self._drivers:
            self._drivers[floats] = self._driver(with_floats_fixed(self._module, floats))
        return self._drivers[floats](*inputs)

    def parts(self) -> Iterator[Callable[..., Any]]:
        """What the compilers have returned so far."""
        return (standalone.call for versions in self._compiled.values() for standalone in versions)

    def adapted(self, adapt: Callable[[Any], Any]) -> Composite:
        """Makes a copy that shares the compiled subgraphs, and calls each as ``adapt(part)``."""
        adapted = copy.copy(self)
        vars(adapted).update(_drivers={}, _adapt=adapt)
        return adapted

    def _driver(self, module: GraphModule) -> Callable[..., Any]:
        """Generates a function that calls the subgraphs in order, and frees each value after its last use."""
        chosen = {node: self._choices[node.name] for node in operations(module) if node.name in self._choices}
        groups = {node: Group(key, "", "") for node, (key, _) in chosen.items()}
        graph = Graph()
        values = {node: graph.placeholder(node.name) for node in module.graph.find_nodes(op="placeholder")}
        for subgraph in cut(module, groups, grad_enabled=torch.is_grad_enabled()):
            compiler = next(chosen[node][1] for node in subgraph.nodes if node in chosen)
            results = graph.call_function(
                self._runner(subgraph, compiler), tuple(values[n] for n in subgraph.inputs)
            )
            for position, node in enumerate(subgraph.outputs):
                if isinstance(node, Node):
                    values[node] = graph.call_function(operator.getitem, (results, position))
        returned = module.graph.find_nodes(op="output")[0].args[0]
        graph.output(map_arg(returned, lambda node: values.get(node) or graph.node_copy(node)))
        return GraphModule(module, graph).forward

    def _runner(self, subgraph: FxSubgraph, compiler: Compiler | None) -> Callable[..., Any]:
        varying = [position for position, node in enumerate(subgraph.inputs) if graph_meta.is_symbolic(node)]
        by_sizes: dict[object, Callable[..., Any]] = {}

        def run_subgraph(*inputs: Any) -> Any:
            sizes = tuple(fingerprint.sizes_of([inputs[position] for position in varying])) if varying else ()
            if sizes not in by_sizes:
                by_sizes[sizes] = (
                    subgraph.eager
                    if compiler is None
                    else self._adapt(self._compile(subgraph, compiler, inputs))
                )
            return by_sizes[sizes](*inputs)

        return run_subgraph

    def _compile(self, subgraph: FxSubgraph, compiler: Compiler, inputs: Sequence[Any]) -> Callable[..., Any]:
        # Code that is compiled for tracing holds its nodes' names, so an equal subgraph can't reuse it.
        names = list(filter(None, provenance.names_in(subgraph.module)))
        family = fingerprint.digest(
            fingerprint.structure(subgraph.module), fingerprint.kinds_of(inputs), id(compiler), names
        )
        versions = self._compiled.setdefault(family, [])
        found = next((version for version in versions if version.accepts(inputs)), None)
        if found is None:
            with without_lazy_graphs():
                versions.append(found := compile_standalone(subgraph.module, inputs, compiler))
        return found.call


def compose(
    module: GraphModule, example_inputs: Sequence[Any], choices: Mapping[str, Choice]
) -> Callable[..., Any]:
    """Returns a `Composite`, or compiles the graph directly if it would have only one subgraph."""
    # A graph with float inputs always becomes a `Composite`, which turns them into constants. Thunder can't
    # take a symbolic float, and may hang on one.
    has_floats = any(node.users and graph_meta.is_wrapped_float(node) for node in module.graph.nodes)
    if has_floats or len({key for key, _ in choices.values()}) > 1:
        return Composite(module, choices)
    compiler = next((compiler for _, compiler in choices.values()), None)
    return (compiler or as_traced)(module, example_inputs)
