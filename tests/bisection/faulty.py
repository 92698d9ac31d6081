"""Backends with one bug each. Like real bugs, they depend on operators and shapes, and on no node's name."""

import operator

import torch
from torch.nn import functional


def rewriting(target, replacement, applies=lambda node: True):
    """A backend that runs `replacement` in place of `target`."""

    def backend(gm, example_inputs):
        for module in gm.modules():
            for node in module.graph.nodes:
                if node.target == target and applies(node):
                    node.op, node.target = "call_function", replacement
            module.recompile()
        return gm.forward

    return backend


def fed_by(target):
    return lambda node: any(source.target == target for source in node.all_input_nodes)


def steeper(value):
    """Has the same values, and a gradient that is half as large again."""
    return value.detach() + 1.5 * (value - value.detach())


class FailsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.tanh()

    @staticmethod
    def backward(ctx, gradient):
        raise RuntimeError("no kernel for the gradient")


def _no_kernel(value):
    raise RuntimeError("no kernel")


def _failing_backward(value):
    return FailsBackward.apply(value)


def wrong_tanh(gm, example_inputs):
    return rewriting(torch.tanh, lambda x: 1.25 * x.tanh())(gm, example_inputs)


def slightly_wrong_tanh(gm, example_inputs):
    return rewriting(torch.tanh, lambda x: 1.0005 * x.tanh())(gm, example_inputs)


def wrong_tanh_gradient(gm, example_inputs):
    return rewriting(torch.tanh, lambda x: steeper(x.tanh()))(gm, example_inputs)


def wrong_for_large_values(gm, example_inputs):
    return rewriting(torch.tanh, lambda x: x.tanh() * (x < 900))(gm, example_inputs)


def refuses_tanh(gm, example_inputs):
    if gm.graph.find_nodes(op="call_function", target=torch.tanh):
        raise NotImplementedError(f"no lowering for tanh, in a graph of {len(gm.graph.nodes)} nodes")
    return gm.forward


def fails_running_tanh(gm, example_inputs):
    return rewriting(torch.tanh, _no_kernel)(gm, example_inputs)


def fails_in_tanhs_backward(gm, example_inputs):
    return rewriting(torch.tanh, _failing_backward)(gm, example_inputs)


def wrong_fused_multiply_add(gm, example_inputs):
    return rewriting(operator.add, operator.sub, fed_by(operator.mul))(gm, example_inputs)


def unscaled_dropout(gm, example_inputs):
    return rewriting(functional.dropout, lambda x, p, *_, **__: x * (torch.rand_like(x) > p))(
        gm, example_inputs
    )
