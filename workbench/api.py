"""The public functions that need torch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, TracebackType
from typing import Any

import torch
from torch import Tensor

from workbench import estimating
from workbench.analysis.best import best_single
from workbench.backends import registry
from workbench.backends.mixed import MixedBackend
from workbench.compat import thunder_api
from workbench.errors import OptionError, WorkbenchError
from workbench.options import FLAGS, BackendChoice, Options, bytes_in
from workbench.pipeline import Pipeline
from workbench.planning.plan import Plan, make_plan
from workbench.prediction.data_parallel import World
from workbench.prediction.fsdp_units import UnitChoice
from workbench.prediction.optimizers import OptimizerChoice
from workbench.record.run import Run
from workbench.record.store import StorePath
from workbench.views.progress import choose_progress


def profile(
    fn: Callable[..., Any],
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Measures ``fn(*args, **kwargs)`` under each backend, whole and piece by piece, and stores the run.

    `fn` is a module or any callable, compiled already or not. It is called many times; afterwards its
    parameters, buffers, inputs, `.grad` and the random number generators are as they were.

    >>> run = profile(model, (tokens,), {"labels": tokens}, backends=("eager", "inductor"))
    >>> run.totals
    """
    pipeline = Pipeline(Options.from_keywords(options), choose_progress())
    pipeline.profile(fn, *_call_of(fn, args, kwargs))
    assert pipeline.journal.run is not None
    return pipeline.journal.run


def estimate(
    fn: Callable[..., Any],
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    optimizer: OptimizerChoice = None,
    *,
    world_size: int = 1,
    fsdp_units: UnitChoice | Sequence[UnitChoice] | None = None,
    backward: bool | None = None,
    loss: Callable[[Any], Any] | None = None,
    name: str | None = None,
    store: StorePath = None,
) -> Run:
    """Predicts the memory and FLOPs of an eager step on fake tensors, so the model need not fit.

    It may be on the meta device. `optimizer` is an optimizer, its class or its name; its step follows.

    With a `world_size` above 1, it predicts one rank under DDP, and under FSDP with and without resharding
    after forward. The arguments are one rank's. FSDP shards each repeated block and the root, unless
    `fsdp_units` names the blocks: as modules, their classes, or paths such as ``"layers.*"``.

    >>> estimate(model, (tokens,), {"labels": tokens}, optimizer="adamw").totals
    """
    options = Options(name=name, backward=backward, loss=loss, store=store)
    world = World.of(world_size, fsdp_units)
    return estimating.estimate(fn, *_call_of(fn, args, kwargs), optimizer, world, options)


def plan_checkpoints(
    model: torch.nn.Module,
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    memory_limit: int | float | str = "2GiB",
    *,
    slots: int = 500,
    loss: Callable[[Any], Any] | None = None,
) -> Plan:
    """Finds the checkpoints that make an eager training step fastest within a memory limit.

    The limit, in bytes or as text, covers parameters, inputs, gradients and activations. It is counted in
    `slots`: more of them waste less, and take longer to solve.

    >>> plan = plan_checkpoints(model, (tokens,), {"labels": tokens}, memory_limit="6GiB")
    >>> plan.apply(model)(tokens, labels=tokens).loss.backward()
    """
    if not isinstance(model, torch.nn.Module):
        raise OptionError(f"plan_checkpoints needs a module, not {type(model).__name__}.")
    if type(slots) is not int or not 1 <= slots <= 20_000:
        raise OptionError(f"slots must be a whole number from 1 to 20,000, not {slots!r}.")
    limit_bytes, options = bytes_in("memory_limit", memory_limit), Options(backward=True, loss=loss)
    return make_plan(model, *_call_of(model, args, kwargs), limit_bytes, slots, options)


def _call_of(fn: object, args: object, kwargs: object) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if not callable(fn):
        raise OptionError(
            f"Expected a module or function, not {type(fn).__name__}. Pass model, not model(x)."
        )
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise OptionError(f"args must be a tuple, not {type(args).__name__}. For one argument, write (x,).")
    if not isinstance(kwargs, Mapping | None):
        raise OptionError(
            f"kwargs must be a dict, not {type(kwargs).__name__}. Put all arguments in one tuple."
        )
    return args, kwargs or {}


class Recording:
    """The context that `capture` gives. After its block, `run` is the stored run."""

    def __init__(self, options: Options) -> None:
        self._pipeline = Pipeline(options, choose_progress())
        self._context = self._pipeline.capture()
        self._entered = False

    @property
    def run(self) -> Run:
        if self._pipeline.journal.run is None:
            raise WorkbenchError(
                "There is no run: the `with` block hasn't ended, or it failed before any graph."
            )
        return self._pipeline.journal.run

    def __enter__(self) -> Recording:
        if self._entered:
            raise WorkbenchError("A recording can be used once. Call capture again for another.")
        self._entered = True
        self._context.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._context.__exit__(kind, error, traceback)


def capture(**options: Any) -> Recording:
    """Runs a block once, as it would run anyway, and then measures the graphs of what it called.

    It records compiled callables and outermost plain modules, with backward if the block ran one.

    >>> with capture(backends=("eager", "inductor")) as recording:
    ...     train_step()
    >>> recording.run
    """
    return Recording(Options.from_keywords(options))


def mixed_backend(run: Run, backends: BackendChoice = ()) -> Callable[..., Any]:
    """A ``torch.compile`` backend that gives each subgraph to its entry in ``run.best_backends()``.

    A loaded run knows its backends by name. Pass in `backends` those that were functions.

    >>> compiled = torch.compile(model, backend=mixed_backend(run))
    """
    run = run.rank()
    best = run.best_backends()
    default = best_single(run.totals) or next(iter(best["backend"].dropna()), None)
    if default is None:
        raise WorkbenchError(f"No backend was correct on any subgraph of run {run.id}, so there is no mix.")
    known = {**getattr(run._keepsakes, "backends", {}), **registry.resolve(backends)}  # noqa: SLF001
    for label in {default, *best["backend"].dropna()} - known.keys():
        if (name := run.meta["backend_names"][label]) is None:
            raise WorkbenchError(
                f"{label!r} was a function, which a stored run doesn't hold. Pass it in backends=."
            )
        known.update(registry.resolve({label: name}))
    return MixedBackend(best, run.nodes, known, default)


def load_thunder() -> ModuleType:
    """The ``thunder`` module. A plain ``import thunder`` fails on torch 2.13 and newer."""
    return thunder_api.load()


def _publish_options(function: Callable[..., Any]) -> None:
    """Shows the options in the signature and the help, from their one definition."""
    signature = inspect.signature(function)
    fixed = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    options = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(Options).parameters.values()]
    function.__signature__ = signature.replace(parameters=[*fixed, *options])  # type: ignore[attr-defined]
    function.__doc__ = f"{function.__doc__}\n" + "".join(
        f"    {name}: {flag.help}\n" for name, flag in FLAGS.items()
    )


_publish_options(profile)
_publish_options(capture)
