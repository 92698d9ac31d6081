"""Collects what a repro script needs from a subgraph: its code, and a recipe for similar inputs.

A stored run holds no tensor values. For an integer tensor the recipe keeps the smallest and largest value, so
that indices stay in range. For a float tensor it keeps the order of magnitude.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.compat.fx import graph_meta
from workbench.compat.runtime.dispatch import has_strided_data
from workbench.repro.python_source import NotPortableError, python_source
from workbench.state.ambient import Ambient
from workbench.state.layout import Layout

_SAMPLE_SIZE = 4096


@dataclass
class InputRecipe:
    layout: Layout
    device: str
    storage: int
    requires_grad: bool
    is_parameter: bool
    draw: str
    """An expression for random values like the real ones, with ``{shape}`` and ``{options}`` to fill in."""
    is_written: bool = False


def recipes_for(inputs: Sequence[Any]) -> list[Any]:
    """Gives a recipe for each plain tensor, the value itself for a number, and None for anything else."""
    storages: dict[int, int] = {}
    recipes: list[Any] = []
    for value in inputs:
        if not isinstance(value, Tensor) or not has_strided_data(value):
            recipes.append(value if isinstance(value, int | float) else None)
            continue
        storage = storages.setdefault(id(value.untyped_storage()), len(storages))
        is_parameter = isinstance(value, torch.nn.Parameter)
        recipe = InputRecipe(
            Layout.of(value),
            str(value.device),
            storage,
            value.requires_grad,
            is_parameter,
            _draw(value.detach()),
        )
        recipes.append(recipe)
    return recipes


def _draw(tensor: Tensor) -> str:
    if not tensor.numel() or tensor.is_complex():
        return "torch.randn({shape}{options})" if tensor.is_complex() else "torch.zeros({shape}{options})"
    if tensor.dtype == torch.bool:
        return "torch.ones({shape}{options})" if tensor.all() else "torch.randint(2, {shape}{options})"
    if not tensor.is_floating_point():
        values = tensor.long()
        return f"torch.randint({int(values.min())}, {int(values.max()) + 1}, {{shape}}{{options}})"
    steps = (
        slice(None, None, max(size // round(_SAMPLE_SIZE ** (1 / tensor.dim())), 1)) for size in tensor.shape
    )
    sample = tensor[tuple(steps)].cpu().double()
    sample = sample[sample.abs() < 1e30]
    scale = float(f"{float(sample.square().mean().sqrt()) if sample.numel() else 0:.0e}")
    if bool((sample >= 0).all()):
        return f"(torch.rand({{shape}}{{options}}) + 0.5) * {scale}"
    return f"torch.randn({{shape}}{{options}}) * {scale}"


def blueprint(
    module: GraphModule, recipes: Sequence[Any], ambient: Ambient, gradient_outputs: Sequence[int]
) -> dict[str, Any]:
    """Returns plain data for JSON. If no script can be written, its only key is `obstacle`, the reason."""
    inputs = module.graph.find_nodes(op="placeholder")
    try:
        if len(recipes) != len(inputs):
            raise NotPortableError("its inputs are unknown, because it failed to run")
        if any(recipe is None for recipe in recipes):
            raise NotPortableError("an input is neither a plain tensor nor a number")
        source = python_source(module, "subgraph")
    except NotPortableError as error:
        return {"obstacle": str(error)}
    named = list(zip(source.parameters, recipes, strict=True))
    tensors = [
        (position, recipe) for position, recipe in enumerate(recipes) if isinstance(recipe, InputRecipe)
    ]
    is_symbolic = any(map(graph_meta.is_symbolic, inputs))
    return {
        "imports": list(source.imports),
        "functions": source.functions,
        "parameters": source.parameters,
        "input_lines": _input_lines(named),
        "need_gradients": [position for position, recipe in tensors if recipe.requires_grad],
        "weights": [position for position, recipe in tensors if recipe.is_parameter],
        "written": [position for position, recipe in tensors if recipe.requires_grad and recipe.is_written],
        "static_dimensions": [_static_dimensions(node) for node in inputs] if is_symbolic else None,
        "contexts": ambient.as_code(),
        "matmul_precision": dict(ambient.settings)["matmul_precision"],
        "gradient_outputs": list(gradient_outputs),
    }


def literal_settings(settings: Mapping[str, Any]) -> list[str]:
    """The assignments for those settings of Inductor and functorch that can be written as plain values."""
    return [
        f"torch._{name.replace('.', '.config.', 1)} = {value!r}"
        for name, value in settings.items()
        if isinstance(value, int | float | str | None) and not name.startswith("dynamo.")
    ]


def _static_dimensions(node: torch.fx.Node) -> list[int]:
    sizes = getattr(graph_meta.example_value(node), "shape", ())
    return [dimension for dimension, size in enumerate(sizes) if not graph_meta.is_open_size(size)]


def _input_lines(named: Sequence[tuple[str, Any]]) -> list[str]:
    recipes = [recipe for _, recipe in named if isinstance(recipe, InputRecipe)]
    sharers = Counter((recipe.storage, recipe.layout.dtype) for recipe in recipes)
    lines, memories = [], set()
    for name, recipe in named:
        if not isinstance(recipe, InputRecipe):
            lines.append(f"{name} = {recipe!r}")
            continue
        layout, key = recipe.layout, (recipe.storage, recipe.layout.dtype)
        if sharers[key] == 1 and layout.is_plain():
            lines.append(f"{name} = {_drawn(recipe, layout.shape)}")
            continue
        memory = f"memory_{recipe.storage}_{str(layout.dtype).removeprefix('torch.')}"
        if memory not in memories:
            memories.add(memory)
            end = max(r.layout.span_bytes()[1] for r in recipes if (r.storage, r.layout.dtype) == key)
            lines.append(f"{memory} = {_drawn(recipe, (end // layout.dtype.itemsize,))}")
        lines.append(f"{name} = {memory}.as_strided({layout.shape}, {layout.strides}, {layout.offset})")
    return lines


def _drawn(recipe: InputRecipe, shape: tuple[int, ...]) -> str:
    options = "" if recipe.layout.dtype == torch.float32 else f", dtype={recipe.layout.dtype}"
    options += "" if recipe.device == "cpu" else f", device={recipe.device!r}"
    return recipe.draw.format(shape=shape, options=options)
