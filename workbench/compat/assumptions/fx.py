"""What ``compat/fx`` assumes about the nodes of Dynamo's graphs and their metadata."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from workbench.compat.assumptions.compiling import FILE, with_graph
from workbench.compat.assumptions.registry import assumption, expect, expect_attributes, expect_equal, find
from workbench.diagnostics.source_lines import frames_in

_REGIONS = "splitting graphs that use autocast, no_grad or other context managers"


def _model() -> torch.nn.Module:
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model.register_buffer("scale", torch.ones(2))
    return model


def _step(model: Any, x: Any) -> Any:
    return model(x) * model.scale


def _inputs(graph: Any) -> dict[str, Any]:
    return {node.meta["grapharg"].source.name: node for node in graph.graph.find_nodes(op="placeholder")}


def _targets(graph: Any) -> list[Any]:
    return [node.target for node in graph.graph.nodes if node.op == "call_function"]


@assumption("the source line and module of each node, and splitting by module")
def nodes_have_their_stack_and_module() -> None:
    def examine(graph: Any) -> None:
        linear = next(node for node in graph.graph.nodes if node.op == "call_function")
        frame = frames_in(linear.meta["stack_trace"])[0]
        expect_equal("the line", (frame.file, frame.line), (FILE, _step.__code__.co_firstlineno + 1))
        source, kind = list(linear.meta["nn_module_stack"].values())[-1]
        expect_equal("the innermost module's type", kind, torch.nn.Linear)
        expect("L['model']" in source and "0" in source, f"the innermost module's source is {source!r}")

    with_graph(_step, (_model(), torch.ones(2)), examine)


@assumption("the names of a graph's inputs, and telling weights from activations")
def inputs_have_their_source_and_value() -> None:
    x = torch.ones(2)

    def examine(graph: Any) -> None:
        inputs = _inputs(graph)
        argument = inputs["L['x']"].meta["grapharg"]
        expect(argument.example is x and not argument.pass_arg_as_tensor, "grapharg doesn't hold the input")
        expect(not argument.source.guard_source.is_fsdp_module(), "a plain input counts as FSDP's")
        weight = inputs["L['model']._modules['0']._parameters['weight']"].meta["example_value"]
        expect(isinstance(weight, torch.nn.Parameter), "a parameter's example value is no Parameter")
        marks = inputs["L['model']._buffers['scale']"].meta["tensor_dict"]
        expect(marks.get("_dynamo_static_input_type"), "a buffer isn't marked as a static input")

    with_graph(_step, (_model(), x), examine)


@assumption("measuring graphs with dynamic shapes")
def dynamic_sizes_and_floats_can_be_recognised() -> None:
    def examine(graph: Any) -> None:
        inputs = _inputs(graph)
        size = inputs["L['x']"].meta["example_value"].shape[0]
        expect(isinstance(size, torch.SymInt) and not size.node.expr.is_number, "the size isn't symbolic")
        meta = inputs["L['factor']"].meta
        found = meta["grapharg"].pass_arg_as_tensor, meta["example_value"].dtype, meta["example_value"].dim()
        expect_equal("how a float is passed", found, (True, torch.float64, 0))

    with_graph(lambda x, factor: x * factor, (torch.ones(3), 1.5), examine, dynamic=True)


@assumption("measuring and splitting graphs with activation checkpoints")
def checkpoint_is_one_node_with_a_nested_graph() -> None:
    policy = find("torch.utils.checkpoint.noop_context_fn")

    def contexts() -> Any:
        return policy()

    def step(x: Any) -> Any:
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=contexts)

    def examine(graph: Any) -> None:
        target = torch.ops.higher_order.tag_activation_checkpoint
        regions = graph.graph.find_nodes(op="call_function", target=target)
        expect_equal("the number of checkpoint nodes", len(regions), 1)
        body = getattr(graph, regions[0].args[0].target)
        expect_equal("the calls in the nested graph", _targets(body), [torch.sin])
        expect(body.meta.get("_checkpoint_context_fn") is contexts, "the nested graph lacks its context_fn")

    with_graph(step, (torch.ones(2),), examine)


@assumption("measuring graphs with nested compile regions")
def nested_region_takes_its_graph_a_name_and_its_inputs() -> None:
    region = torch.compiler.nested_compile_region(lambda x: x.sin())

    def examine(graph: Any) -> None:
        calls = graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.invoke_subgraph)
        expect(calls, "a region that is used twice is no invoke_subgraph")
        body, name, *inputs = calls[0].args
        expect_equal("the arguments", (body.op, type(name), len(inputs)), ("get_attr", str, 1))

    with_graph(lambda x: region(region(x)), (torch.ones(2),), examine)


@assumption(_REGIONS)
def autocast_and_grad_modes_are_nodes() -> None:
    autocast, grad_mode = find("torch.amp.autocast_mode"), find("torch.autograd.grad_mode")
    set_grad = find("torch._C._set_grad_enabled")
    pairs = [
        (autocast._enter_autocast, autocast._exit_autocast),
        (grad_mode._enter_inference_mode, grad_mode._exit_inference_mode),
    ]

    def step(x: Any) -> Any:
        with torch.autocast("cpu"):
            x = x.sin()
        with torch.no_grad():
            x = x.cos()
        with torch.inference_mode():
            return x.tan()

    def examine(graph: Any) -> None:
        expect_equal("the calls", _targets(graph), [*pairs[0], set_grad, set_grad, *pairs[1]])
        for enter, leave in pairs:
            (entry,), (end,) = (graph.graph.find_nodes(op="call_function", target=t) for t in (enter, leave))
            expect(not entry.all_input_nodes, f"{enter.__name__} takes more than constants")
            expect_equal(f"the arguments of {leave.__name__}", end.args, (entry,))

    with_graph(step, (torch.ones(2),), examine)


@assumption(_REGIONS)
def vmap_and_sdpa_kernel_are_nodes() -> None:
    attention = find("torch.nn.attention")

    def step(x: Any) -> Any:
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            return torch.vmap(torch.sin)(x)

    def examine(graph: Any) -> None:
        names = [getattr(target, "__name__", "") for target in _targets(graph)]
        endings = ("_increment_nesting", "_decrement_nesting", "_sdpa_kernel")
        counts = [sum(name.endswith(ending) for name in names) for ending in endings]
        expect_equal(f"the numbers of nodes that end in {', '.join(endings)}", counts, [1, 1, 2])

    with_graph(step, (torch.ones(2),), examine)


@assumption(_REGIONS)
def other_state_changes_keep_their_names() -> None:
    expect_attributes(find("torch._C"), "_enter_dual_level", "_exit_dual_level", "_set_fwd_grad_enabled")
    expect_attributes(find("torch._C"), "_set_deterministic_algorithms")
    expect_attributes(
        find("torch._C._autograd"), "_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable"
    )
    functorch = find("torch._C._functorch")
    expect_attributes(functorch, "pop_dynamic_layer_stack", "push_dynamic_layer_stack")
    expect_attributes(functorch, "set_inplace_requires_grad_allowed")
    expect_attributes(find("torch.nn.attention"), "_backend_from_string")


@assumption("the source lines of memory that a graph allocates")
def generated_lines_map_to_nodes() -> None:
    module: Any = torch.fx.symbolic_trace(lambda x: x.sin().cos())
    code, nodes = module.forward.__code__, list(module.graph.nodes)
    expect(code.co_filename.startswith(("<eval_with_key>", "fx_")), f"the file is named {code.co_filename}")
    line = next(number for number, text in enumerate(module.code.splitlines(), 1) if ".cos()" in text)
    expect_equal("the node of a line", nodes[module._lineno_map[line - code.co_firstlineno]].name, "cos")
