"""What a planned module assumes about Dynamo, to put its checkpoints into the graph that Dynamo traces."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from workbench.compat.assumptions.compiling import with_graph
from workbench.compat.assumptions.registry import assumption, expect, expect_equal, find

_COMPILING = "compiling a model that has a checkpoint plan"


@assumption(_COMPILING)
def a_traced_function_can_finalize_its_graph() -> None:
    comptime, events = find("torch._dynamo.comptime.comptime"), list[object]()

    def while_tracing(context: Any) -> None:
        output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
        events.append([node.target for node in context.graph().nodes if node.op == "call_method"])
        nodes = set(context.graph().nodes)
        output.add_graph_finalizer(lambda graph: events.append(nodes <= set(graph.graph.nodes)))
        output.add_cleanup_hook(lambda: events.append("cleanup"))

    def function(x: Any) -> Any:
        with torch._dynamo.error_on_graph_break(True):
            x = x.sin()
            comptime(while_tracing)
        return x.cos()

    with_graph(function, (torch.ones(2),), lambda graph: events.append("backend"))
    expect_equal("what happened", events, [["sin"], True, "cleanup", "backend"])


def _twice(layer: Any, x: Any) -> Any:
    return layer(layer(x))


@assumption("checkpoint plans")
def module_stacks_are_keyed_by_id() -> None:
    layer = torch.nn.Linear(2, 2)

    def examine(graph: Any) -> None:
        keys = [key for node in graph.graph.nodes for key in node.meta.get("nn_module_stack", ())]
        expect_equal("the calls of a layer", len(set(keys)), 2)
        expect_equal("their ids", {key.partition("@")[0] for key in keys}, {str(id(layer))})

    with_graph(_twice, (layer, torch.ones(2)), examine)


def _checkpointed(x: Any) -> Any:
    return checkpoint(lambda y: y.sin(), x, use_reentrant=False)


@assumption(_COMPILING)
def regions_are_called_by_name_in_the_graphs_code() -> None:
    def examine(graph: Any) -> None:
        (body,) = graph.graph.find_nodes(op="get_attr")
        call = f"torch.ops.higher_order.tag_activation_checkpoint({body.name},"
        expect(call in graph.code, f"the graph's code has no {call}")

    with_graph(_checkpointed, (torch.ones(2, requires_grad=True),), examine)


@assumption("a plan's source, for a model that sets attributes")
def side_effects_are_listed_and_can_be_allowed() -> None:
    unchecked = find("torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer")
    translator = find("torch._dynamo.symbolic_convert.InstructionTranslator")
    holder: Any = torch.nn.Module()

    def counting(x: Any) -> Any:
        holder.sizes = [len(x)]
        return x.sin()

    def function(x: Any) -> Any:
        return checkpoint(unchecked, counting, x, use_reentrant=False)

    def examine(graph: Any) -> None:
        expect(translator.current_tx().output.side_effects.mutated_sources, "no attribute counts as set")

    with_graph(function, (torch.ones(2, requires_grad=True),), examine)
