"""Turns a schedule into Python code that calls ``torch.utils.checkpoint``.

A plan runs the same code that it prints.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import Node
from torch.utils.checkpoint import checkpoint

from workbench.compat.fx import graph_meta
from workbench.compat.fx.checkpoints import changed_once
from workbench.planning.chain import Checkpoint, Schedule, stages_in
from workbench.planning.stage_costs import shared_values
from workbench.split.fx_subgraph import FxSubgraph

_RESERVED = re.compile(r"x\d*|stages(_\d+(_to_\d+)?(_again)*)?|checkpoint|changing|forward")


def label_of(subgraph: FxSubgraph) -> str:
    """Names a stage by its module, or by its first and last module if it spans several."""
    paths = [path for node in subgraph.nodes if (path := graph_meta.module_path(node))] or [
        subgraph.nodes[0].name
    ]
    return " to ".join(dict.fromkeys([paths[0], paths[-1]]))


class Program:
    """The code of a schedule.

    In it, `stages[n]` runs a stage with its weights, and ``x`` is a value that only the next stage reads.
    """

    def __init__(
        self, whole: FxSubgraph, subgraphs: Sequence[FxSubgraph], schedule: Schedule, written: Collection[str]
    ) -> None:
        self._whole, self._subgraphs = whole, subgraphs
        self._bound = {node for node in whole.inputs if graph_meta.is_weight(node)}
        self._written = {node for node in whole.inputs if graph_meta.input_name(node) in written}
        shared = shared_values(whole, subgraphs)
        self._names = {
            node: f"{node.name}_" if _RESERVED.fullmatch(node.name) else node.name for node in shared
        }
        for subgraph in subgraphs:
            handed = (node for node in subgraph.outputs if node not in shared)
            self._names.update({node: f"x{n + 1 if n else ''}" for n, node in enumerate(handed)})
        self._arguments = [node for node in whole.inputs if node not in self._bound and node in self._names]
        made = {node for subgraph in subgraphs for node in subgraph.outputs if isinstance(node, Node)}
        self._results = [node for node in whole.outputs if isinstance(node, Node) and node in made]
        self._functions: dict[str, list[str]] = {}
        self._define(
            "forward",
            tuple(entry for entry in schedule if entry != len(subgraphs)),
            self._arguments,
            self._results,
        )
        self.source = "\n\n\n".join("\n".join(lines) for lines in self._functions.values()) + "\n"
        self._code = compile(self.source, "<checkpoint plan>", "exec")

    def _define(self, name: str, schedule: Schedule, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        lines = self._functions[name] = [f"def {name}({self._listed(inputs)}):"]
        live = {self._names[node] for node in inputs}
        for entry in schedule:
            takes, gives = self._inputs_and_outputs(stages_in(entry))
            if isinstance(entry, Checkpoint):
                call = self._checkpoint(entry, takes, gives)
            else:
                call = (
                    f"stages[{entry}]({self._listed(takes)})  # {label_of(self._subgraphs[entry])!r}".replace(
                        "'", ""
                    )
                )
            lines.append(f"    [{self._listed(gives)}] = {call}")
            spent = sorted(
                name for name in live - set(map(self._names.get, gives)) if re.fullmatch(r"x\d*", name)
            )
            live = live.difference(spent).union(map(self._names.__getitem__, gives))
            if spent:
                lines.append(f"    del {', '.join(spent)}")
        lines.append(f"    return [{self._listed(outputs)}]")

    def _checkpoint(self, entry: Checkpoint, takes: Sequence[Node], gives: Sequence[Node]) -> str:
        first, *_, last = 2 * stages_in(entry)
        name = f"stages_{first}_to_{last}" if last > first else f"stages_{first}"
        while name in self._functions:
            name += "_again"
        self._define(name, entry.inner, takes, gives)
        changes = any(
            self._written.intersection(subgraph.inputs) for subgraph in self._subgraphs[first : last + 1]
        )
        options = "use_reentrant=False"
        if changes:
            options += f", context_fn=changing({first}, {last})"
        return f"checkpoint({', '.join(filter(None, [name, self._listed(takes), options]))})"

    def _inputs_and_outputs(self, stages: Sequence[int]) -> tuple[list[Node], list[Node]]:
        """Returns the values that consecutive stages take from earlier stages, and give to later ones."""
        inside, later = self._subgraphs[stages[0] : stages[-1] + 1], self._subgraphs[stages[-1] + 1 :]
        made = [node for subgraph in inside for node in subgraph.outputs]
        takes = [n for subgraph in inside for n in subgraph.inputs if n not in self._bound and n not in made]
        if len(inside) == 1:
            return takes, made
        needed = {*self._results, *(node for subgraph in later for node in subgraph.inputs)}
        return list(dict.fromkeys(takes)), [node for node in made if node in needed]

    def _listed(self, nodes: Sequence[Node]) -> str:
        return ", ".join(self._names[node] for node in nodes)

    def __call__(self, *inputs: Any) -> list[Any]:
        values = dict(zip(self._whole.inputs, inputs, strict=True))

        def changing(first: int, last: int) -> Callable[[], Any]:
            read = {node for subgraph in self._subgraphs[first : last + 1] for node in subgraph.inputs}
            return functools.partial(changed_once, [values[node] for node in self._written & read])

        stages = [functools.partial(self._run, subgraph, values) for subgraph in self._subgraphs]
        namespace: dict[str, Any] = {"stages": stages, "checkpoint": checkpoint, "changing": changing}
        exec(self._code, namespace)
        # Without the pop, the function and its namespace would form a cycle that keeps the inputs alive.
        results = namespace.pop("forward")(*(values[node] for node in self._arguments))
        found = {**values, **dict(zip(self._results, results, strict=True))}
        return [_output(node, found) for node in self._whole.outputs]

    def _run(self, subgraph: FxSubgraph, values: dict[Node, Any], *given: Any) -> Sequence[Any]:
        passed = iter(given)
        return subgraph([values[node] if node in self._bound else next(passed) for node in subgraph.inputs])


def _output(node: Any, found: dict[Node, Any]) -> Any:
    if not isinstance(node, Node):
        return node
    return graph_meta.attribute_of(node) if node.op == "get_attr" else found[node]
