"""Injects faults into the graphs of pretrained models, and counts how many each check catches.

    python -m benchmarks.faults [MODEL ...] [--faults 18]

Each model is cut to its first layers and 2,000 tokens, and runs forward and backward without dropout. A fault
is a backend that changes one random node. It is *beyond rounding* if it puts some output or gradient at least
10 times as far from the float64 result as eager's is, or as one rounding step if that is more. That is worked
out here, with a float64 copy of the model, and with none of the workbench's code.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import functools
import itertools
import logging
import operator
import random
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf
from torch import Tensor, nn
from torch._dynamo.utils import same
from torch.fx import GraphModule, Node
from torch.nn import functional

from workbench.backends import registry
from workbench.measure.variant import backend_variants
from workbench.options import Options
from workbench.session.session import Session

PRECISIONS = ("float32", "bfloat16", "autocast")
HONEST = ("aot_eager", "inductor")
BEYOND_ROUNDING = 10
_VOCABULARY = 2000


def build(name: str) -> tuple[nn.Module, dict[str, Tensor]]:
    tokens = torch.randint(_VOCABULARY, (2, 24))
    text = {"input_ids": tokens, "attention_mask": (torch.arange(24) < torch.tensor([[24], [17]])).long()}
    if name == "resnet":
        model = hf.ResNetModel.from_pretrained("microsoft/resnet-50")
        del model.encoder.stages[2:]
        return model.train(), {"pixel_values": torch.randn(4, 3, 64, 64)}
    if name == "dinov2":
        model = hf.AutoModel.from_pretrained("facebook/dinov2-small", num_hidden_layers=2)
        return model.eval(), {"pixel_values": torch.randn(2, 3, 70, 70)}
    if name == "minilm":
        model = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", num_hidden_layers=3)
    elif name == "gpt2":
        model = hf.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", n_layer=1, use_cache=False)
    else:
        model = hf.T5EncoderModel.from_pretrained("google-t5/t5-small", num_layers=2)
    model.resize_token_embeddings(_VOCABULARY)
    return model.eval(), text


MODELS = ("minilm", "gpt2", "t5", "dinov2", "resnet")


def _one_slice(value: Tensor, axis: int) -> Tensor:
    factors = torch.ones(value.shape[axis], dtype=value.dtype)
    factors[len(factors) // 2] = 0
    return value * factors.view(-1, *[1] * (value.dim() - 1 - axis % value.dim()))


_ON_VALUES: dict[str, Callable[[Tensor], Tensor]] = {
    "sign": torch.neg,
    "scale 1.002": lambda value: value * 1.002,
    "scale 1.25": lambda value: value * 1.25,
    "row": lambda value: _one_slice(value, -2),
    "channel": lambda value: _one_slice(value, -1),
    "gradient": lambda value: value.detach() + 1.5 * (value - value.detach()),
    "no gradient": lambda value: value.detach() + 0 * (value - value.detach()),
}


def faults_of(node: Node) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Yields each fault that fits the node, with the function that is to run in its place."""
    value, run = node.meta.get("example_value"), node.target
    if node.op != "call_function" or not (
        isinstance(value, Tensor) and value.requires_grad and value.dim() > 1
    ):
        return
    if "getitem" in node.name or "dropout" in node.name:
        return
    for kind, change in _ON_VALUES.items():
        yield kind, lambda *args, change=change, **kwargs: change(run(*args, **kwargs))
    if run in (operator.add, operator.iadd):
        yield "dropped term", lambda first, second: first + 0 * second
    if run is functional.linear and len(node.args) > 2 and node.args[2] is not None:
        yield "dropped term", lambda x, weight, bias: run(x, weight, 0 * bias)
    if run is torch.addmm:
        yield "dropped term", lambda bias, x, weight: run(0 * bias, x, weight)
    if run in (functional.layer_norm, functional.batch_norm):
        yield "epsilon", lambda *args: run(*args[:-1], 1e-3)
    if run is torch.rsqrt:
        yield "epsilon", lambda variance: run(variance + 1e-2)
    if run is functional.layer_norm:
        yield "axis", lambda x, shape, weight, bias, eps: run(x, x.shape[-2:], eps=eps) * weight + bias
    if run is functional.scaled_dot_product_attention:
        yield (
            "mask",
            lambda *args, **kwargs: run(
                *args,
                **{
                    **kwargs,
                    "attn_mask": None,
                    "is_causal": not kwargs.get("is_causal") and kwargs.get("attn_mask") is None,
                },
            ),
        )
        yield "axis", lambda q, k, v, **kwargs: run(k, q, v, **kwargs)
    if run is functional.softmax:
        yield "axis", lambda x, **kwargs: run(x, dim=-2)


def faulty(name: str, kind: str) -> Callable[..., Any]:
    def backend(module: GraphModule, inputs: Any) -> Callable[..., Any]:
        (node,) = (node for node in module.graph.nodes if node.name == name)
        replacement = dict(faults_of(node))[kind]
        interpreter = torch.fx.Interpreter(module)
        node.target = replacement
        return interpreter.run

    return backend


def results_of(
    model: nn.Module, call: Callable[..., Any], inputs: dict[str, Tensor], context: Any
) -> list[Tensor]:
    model.zero_grad()
    with context():
        output = call(**inputs)[0]
    output.backward(
        torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(output.dtype)
    )
    return [output.detach(), *(p.grad if p.grad is not None else torch.zeros(()) for p in model.parameters())]


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Tensor) -> tuple[Tensor]:
        return (self.model(**inputs)[0],)


def cast(inputs: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: value.to(dtype) if value.is_floating_point() else value for name, value in inputs.items()}


def effect(actual: list[Tensor], eager: list[Tensor], exact: list[Tensor], roundoff: float) -> float:
    """How many times as far from the exact result as eager's the worst result is."""
    return max(
        float((a - x).norm().nan_to_num(1e30) / max((e - x).norm(), roundoff * x.norm(), 1e-300))
        for a, e, x in zip(actual, eager, exact, strict=True)
    )


def peers_object(actual: list[Tensor], eager: list[Tensor], exact: list[Tensor]) -> dict[str, bool]:
    try:
        torch.testing.assert_close(actual, eager)
        is_close = True
    except AssertionError:
        is_close = False
    return {"assert_close": not is_close, "same": not same(eager, actual, exact)}


def trial(name: str, precision: str, count: int) -> Iterator[dict[str, Any]]:
    torch.manual_seed(0)
    torch.compiler.reset()
    dtype, (model, inputs) = torch.bfloat16 if precision == "bfloat16" else torch.float32, build(name)
    model, inputs = FirstOutput(model).to(dtype), cast(inputs, dtype)
    context = functools.partial(torch.autocast, "cpu", enabled=precision == "autocast")
    wide = copy.deepcopy(model).double()
    exact = results_of(wide, wide, cast(inputs, torch.float64), contextlib.nullcontext)
    eager = results_of(model, model, inputs, context)
    roundoff = torch.finfo(torch.float32 if precision == "float32" else torch.bfloat16).eps / 2

    # One trace serves all faults: the compiled model calls whatever `chosen` holds.
    traced, chosen = [], []

    def switchable(module: GraphModule, examples: Any) -> Callable[..., Any]:
        traced.append(module)
        chosen.append(module)
        return lambda *values: chosen[-1](*values)

    compiled = torch.compile(model, backend=switchable, fullgraph=True)
    results_of(model, compiled, inputs, context)
    places: dict[str, list[str]] = {}
    for node in traced[0].graph.nodes:
        for kind, _ in faults_of(node):
            places.setdefault(kind, []).append(node.name)
    generator = random.Random(f"{name} {precision}")
    drawn = [
        [(kind, node) for node in generator.sample(nodes, len(nodes))]
        for kind, nodes in sorted(places.items())
    ]
    faults = [fault for turn in itertools.zip_longest(*drawn) for fault in turn if fault][:count]

    with contextlib.closing(Session(Options(backends=("eager",), split="graph", backward=True))) as session:
        with context():
            session.capture_call(model, (), inputs)
        (whole,) = session.split().unsplit
        backends = {f"{n} {kind} {node}": faulty(node, kind) for n, (kind, node) in enumerate(faults)}
        backends = registry.resolve({**{honest: honest for honest in HONEST}, **backends})
        with session.replaying(whole) as workload:
            variants = backend_variants(workload, backends, session.check)
            outcomes = session.compare(variants, is_timed=False, measures_peak=False)
    for (label, outcome), fault in zip(outcomes.items(), [*[None] * len(HONEST), *faults], strict=True):
        call = compiled if fault else torch.compile(model, backend=label)
        if fault:
            chosen.append(
                faulty(fault[1], fault[0])(GraphModule(traced[0], copy.deepcopy(traced[0].graph)), ())
            )
        actual, problem = results_of(model, call, inputs, context), outcome.first_problem()
        assert problem is None or problem.status == "mismatch", f"{name} {label}: {problem}"
        yield {
            "case": f"{name} {precision} {label}",
            "precision": precision,
            "is_fault": fault is not None,
            "effect": effect(actual, eager, exact, roundoff),
            "workbench": problem is not None or (not fault and outcome.remark is not None),
            "details": [(m.check, m.relative_error, m.error) for m in outcome.phases.values()],
            **peers_object(actual, eager, exact),
        }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--faults", type=int, default=18, help="faults for each model and precision")
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    logging.disable(logging.ERROR)  # `same` logs each difference.
    checks, counts = ("workbench", "assert_close", "same"), Counter[tuple[str, str, str]]()
    for name in arguments.models:
        for precision in PRECISIONS:
            for row in trial(name, precision, arguments.faults):
                group = (
                    "honest"
                    if not row["is_fault"]
                    else "beyond rounding"
                    if row["effect"] >= BEYOND_ROUNDING
                    else "3 to 10 times"
                    if row["effect"] >= 3
                    else "within 3 times"
                )
                for key in ("all", *(check for check in checks if row[check])):
                    counts[group, precision, key] += 1
                if group == "honest" or (row["effect"] >= 3 and not row["workbench"]):
                    print(f"{row['case']}: effect {row['effect']:.1f}, {row['details']}", flush=True)
    print(f"| Backends | Precision | Count | {' | '.join(f'Failed by {check}' for check in checks)} |")
    for group, precision in sorted({key[:2] for key in counts}):
        cells = (str(counts[group, precision, key]) for key in ("all", *checks))
        print(f"| {group} | {precision} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
