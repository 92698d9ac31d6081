"""Compares any callables with `benchmark`, and describes one way to run a callable with `variant`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.api.arguments import checked_arguments
from workbench.api.run import Run
from workbench.backends import registry
from workbench.backends.variant_settings import VariantSettings, VariantSpec
from workbench.errors import OptionError
from workbench.options import Options
from workbench.variants.benchmark import Benchmark
from workbench.variants.entries import entries_of
from workbench.variants.metric import Metric
from workbench.variants.sweep import Sweep
from workbench.views.progress import choose_progress

_OPTIONS = (
    *("name", "backward", "loss", "dynamic", "trace", "memory"),
    *("budget_s", "rtol", "atol", "items_per_step", "store"),
)


def variant(
    fn: Callable[..., Any] | None = None,
    *,
    backend: str | Callable[..., Any] | None = None,
    autocast: torch.dtype | bool | str | None = None,
    config: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    prepare: Callable[[Any], Any] | None = None,
) -> VariantSpec:
    """Describes one way to run `fn`, for `benchmark`. Without `fn`, it also serves as one of `backends`.

    `config` holds settings of Inductor, Dynamo and functorch. `prepare` takes a copy of the module, and gives
    the module to run. With `config` or `dynamic`, the backend is Inductor unless you name another.

    >>> variant(model, backend="inductor", config={"freezing": True})
    >>> variant(model, autocast=torch.bfloat16, prepare=lambda m: m.to(memory_format=torch.channels_last))
    """
    if fn is not None and not callable(fn):
        hint = f" For a backend, write backend={fn!r}." if isinstance(fn, str) else ""
        raise OptionError(f"A variant takes a module or function, not {type(fn).__name__}.{hint}")
    if backend is not None:
        registry.resolve({"variant": backend})
    return VariantSpec(fn, backend, VariantSettings.checked(autocast, config, dynamic, prepare))


def benchmark(
    variants: Mapping[str, Callable[..., Any] | VariantSpec],
    args: Sequence[Any] | Tensor | Callable[..., Any] = (),
    kwargs: Mapping[str, Any] | Callable[..., Any] | None = None,
    *,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    metric: Callable[..., Any] | None = None,
    **options: Any,
) -> Run:
    """Times each variant on the same arguments, in pairs with the first, and checks it against the first.

    With `sweep`, `args` is a function of the swept names, and `kwargs` may be one too. `metric` maps a
    variant's output, or that and the first variant's, to a number. The options are name, backward, loss,
    dynamic, trace, memory, budget_s, rtol, atol, items_per_step and store, as in `profile`.

    >>> benchmark({"before": old_attention, "after": new_attention}, (q, k, v)).totals
    >>> benchmark({"eager": model, "compiled": variant(backend="inductor")},
    ...           lambda batch: (torch.randn(batch, 64),), sweep={"batch": [1, 32, 1024]}).sweep
    """
    items = options.pop("items_per_step") if sweep and callable(options.get("items_per_step")) else None
    checked = Options.for_function("benchmark", options, _OPTIONS)
    entries = entries_of(variants)
    points = Sweep.of(sweep, args, kwargs, items or checked.items_per_step)
    first = next(iter(entries.values())).fn
    job = Benchmark(entries, points, Metric.of(metric), checked, choose_progress())
    return Run(job.run(lambda args, kwargs: checked_arguments(first, args, kwargs)))
