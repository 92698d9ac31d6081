"""What variants and tuning assume about the compilers' settings, and about compiled callables."""

from __future__ import annotations

import inspect
import pickle
from typing import Any

import torch

from workbench.compat.assumptions.compiling import dynamo_state_restored
from workbench.compat.assumptions.registry import assumption, expect, expect_attributes, expect_equal, find

_FEATURE = "variants and tuning"
_SETTINGS_OF_RECIPES = {
    "torch._inductor.config": ("freezing", "reorder_for_peak_memory"),
    "torch._functorch.config": ("activation_memory_budget",),
    "torch._dynamo.config": (),
}


def _sine(x: Any) -> Any:
    return x.sin()


@assumption(_FEATURE)
def settings_are_listed_with_their_defaults() -> None:
    for module, names in _SETTINGS_OF_RECIPES.items():
        entries = find(f"{module}._config")
        expect_attributes(next(iter(entries.values())), "default", "alias")
        for name in names:
            expect(name in entries, f"{module} has no setting {name}")
    is_default = find("torch._inductor.config._config")["reorder_for_peak_memory"].default
    expect(is_default is True, "reorder_for_peak_memory is off by default, so a recipe would turn it on")


@assumption(_FEATURE)
def a_compiled_function_holds_its_settings() -> None:
    with dynamo_state_restored():
        compiled: Any = torch.compile(_sine, backend="eager")
        context = inspect.getclosurevars(compiled).nonlocals["self"]
        expect(isinstance(context, find("torch._dynamo.eval_frame.OptimizeContext")), "it holds no context")
        again = pickle.loads(pickle.dumps(context))(_sine)
    expect_equal("the plain functions", (compiled.__wrapped__, again.__wrapped__), (_sine, _sine))


@assumption(_FEATURE)
def inductor_with_other_options_is_another_backend() -> None:
    wrapper = find("torch._TorchCompileInductorWrapper")
    plain, other = wrapper(None, None, None), wrapper(None, {"reorder_for_peak_memory": True}, None)
    expect(plain != other, "Dynamo would reuse code that was compiled without a recipe's settings")
