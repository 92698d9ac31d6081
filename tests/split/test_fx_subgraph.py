"""Subgraphs, run in order, equal the graph: in outputs, in writes to inputs and in gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench.compat.fx.graph_meta import copy_graph
from workbench.split.fx_subgraph import operations, run_subgraphs, uncut
from workbench.split.strategies import split_graph

EXPRESSIONS = [
    "{a} + {b}",
    "{a} * {b}.tanh()",
    "{a} @ {b}",
    "{a}.t()",
    "{a}.flip(0).sigmoid()",
    "functional.dropout({a}, 0.5)",
    "torch.cat({a}.split(2)[::-1])",
    "{a}.sort(dim=1)[0]",
    "{a} / {a}.shape[0]",
    "{a}.reshape({b}.shape[1], -1)",
    "({a} * 1).add_({b})",
    "counter.add_(1) * 1 + {a}",
    "counter + {a}",
    "torch.vmap(lambda row: row.sin().cos())({a})",
    "checkpoint(lambda v: v.sin() * 2, {a}, use_reentrant=False)",
]
CONTEXTS = [
    "torch.no_grad()",
    "torch.enable_grad()",
    "torch.autocast('cpu', torch.bfloat16, cache_enabled=False)",
    "torch.autocast('cpu', enabled=False)",
]
LINES = st.tuples(st.sampled_from(EXPRESSIONS), st.integers(0, 99), st.integers(0, 99))
SECTIONS = st.tuples(st.lists(st.sampled_from(CONTEXTS), max_size=2), st.lists(LINES, min_size=1, max_size=3))


def program(sections):
    names, body = ["x", "y"], []
    for contexts, lines in sections:
        body += ["    " * (1 + depth) + f"with {context}:" for depth, context in enumerate(contexts)]
        for expression, a, b in lines:
            text = expression.format(
                a=f"{names[a % len(names)]}.float()", b=f"{names[b % len(names)]}.float()"
            )
            names.append(f"v{len(names)}")
            body.append("    " * (1 + len(contexts)) + f"{names[-1]} = {text}")
    namespace = {"torch": torch, "functional": functional, "checkpoint": torch.utils.checkpoint.checkpoint}
    source = "\n".join(["def generated(x, y, counter):", *body, f"    return {', '.join(names[2:])},"])
    exec(compile(source, "generated.py", "exec"), namespace)
    return namespace["generated"]


def arguments():
    torch.manual_seed(0)
    return torch.randn(4, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True), torch.zeros(4, 4)


def results(fn):
    x, y, counter = inputs = arguments()
    outputs = fn(*inputs)
    sum((output.float().square().sum() for output in outputs), x.sum() + y.sum()).backward()
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
    return outputs, [output.requires_grad for output in outputs], counter, x.grad, y.grad, modes


def through_subgraphs(fn, label_of, found, **options):
    def backend(gm, example_inputs):
        module = copy_graph(gm)
        subgraphs = split_graph(module, label_of, name="whole", grad_enabled=True)
        found.extend(subgraphs)
        assert [node for subgraph in subgraphs for node in subgraph.nodes] == operations(module)
        return lambda *inputs: run_subgraphs(uncut(module, "", ""), subgraphs, inputs)

    return torch.compile(fn, backend=backend, fullgraph=True, **options)


@pytest.mark.slow
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(SECTIONS, min_size=1, max_size=4), st.randoms(use_true_random=True), st.booleans())
def test_generated_graphs_with_random_cuts_equal_the_original(sections, random, dynamic):
    fn, subgraphs = program(sections), []
    torch._dynamo.reset()
    actual = results(through_subgraphs(fn, lambda node: random.randrange(3), subgraphs, dynamic=dynamic))
    torch.testing.assert_close(actual, results(fn), rtol=0, atol=0)


def labels_when_cut_everywhere(fn):
    subgraphs = []
    torch.testing.assert_close(results(through_subgraphs(fn, lambda node: node.name, subgraphs)), results(fn))
    return [[node.name for node in subgraph.nodes] for subgraph in subgraphs]


def test_a_cut_waits_until_a_tuple_is_unpacked():
    def fn(x, y, counter):
        return (x.exp().max(dim=0).values.sin(),)

    assert [len(names) for names in labels_when_cut_everywhere(fn)] in ([1, 2, 1], [1, 3, 1])


def test_a_cut_falls_inside_autocast_and_no_grad():
    def fn(x, y, counter):
        with torch.autocast("cpu", cache_enabled=False):
            z = x @ y
            with torch.no_grad():
                frozen = z @ y @ y
            return z, frozen, z @ x

    assert [len(names) for names in labels_when_cut_everywhere(fn)] == [1, 1, 1, 1]


def test_no_cut_falls_inside_a_choice_of_attention_kernel():
    def fn(x, y, counter):
        x = x.sin()
        with sdpa_kernel(SDPBackend.MATH):
            x = functional.scaled_dot_product_attention(x, y, y).cos()
        return (x.tanh(),)

    subgraphs = labels_when_cut_everywhere(fn)
    assert [len(names) for names in subgraphs] == [3, 1]
