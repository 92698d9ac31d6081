"""Builds a module that shares another module's parameters, and trains under a checkpoint schedule."""

from __future__ import annotations

import contextlib
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from workbench.compat.dynamo import routing, traced_calls, tracing
from workbench.compat.dynamo.frame_observer import compile_error
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import compilers
from workbench.compat.runtime import dispatch, global_hooks, job_hooks
from workbench.compat.runtime.modules import Module, shallow_copy
from workbench.errors import WorkbenchError, describe
from workbench.planning.chain import Schedule
from workbench.planning.cuts import Cuts, other_operations, submodule_names
from workbench.planning.graph_regions import GraphRegions
from workbench.planning.program import Program
from workbench.record import places
from workbench.split.fx_subgraph import uncut

_ROUTED = "_workbench_forward"
_routes_to_close: list[routing.Route] = []


def sharing_copy(model: Module) -> Module:
    """Returns another module of the same class, with the very same parameters, buffers and submodules."""
    model = tracing.uncompiled(model)
    copy = shallow_copy(model)
    if (routed := vars(copy).pop(_ROUTED, None)) is not None:
        copy.forward = routed.original
        del copy.train
    if getattr(copy.forward, "__self__", None) is model:
        copy.forward = types.MethodType(copy.forward.__func__, copy)
    return copy


class RoutedForward:
    """A `forward` that is traced as one graph, which is passed to `handler`.

    It has its own Dynamo cache, and so its own recompile limits.
    """

    def __init__(
        self, forward: Callable[..., Any], handler: Callable[[GraphModule], Callable[..., Any]]
    ) -> None:
        self.original = self.__wrapped__ = forward
        self._compiled = torch.compile(self.original, backend=tracing.as_traced, fullgraph=True)
        self._modes = modes = list[Any]()

        def compile(graph: GraphModule, examples: Any, users: Any) -> Callable[..., Any]:
            handled = handler(graph_meta.copy_graph(graph))

            def run(*inputs: Any) -> Any:
                with dispatch.under_modes(modes):
                    return handled(*inputs)

            return run

        self._route = routing.Route(compile)
        # The garbage collector only queues the route for closing, as it may run while Dynamo compiles the
        # same code.
        weakref.finalize(self, _routes_to_close.append, self._route)
        while _routes_to_close:
            _routes_to_close.pop().close()

    @tracing.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            # A dispatch mode, such as a FLOP counter, sees the graph's operators but is hidden from Dynamo.
            with (
                dispatch.without_modes() as self._modes[:],
                job_hooks.unpatched_module_calls(),
                global_hooks.without_global_hooks(),
                tracing.for_one_graph(),
                self._route.active(),
            ):
                return self._compiled(*args, **kwargs)
        except Exception as error:
            if isinstance(cause := compilers.underlying_error(error), WorkbenchError):
                raise cause from None
            if not tracing.is_dynamos(error):
                raise
            frames = compile_error(error).stack
            where = f" at {places.written(frames[-1].file, frames[-1].line, parts=None)}" if frames else ""
            raise WorkbenchError(
                f"A checkpoint plan needs one graph, and Dynamo stopped{where}: {describe(error)}"
            ) from error

    def __reduce__(self) -> NoReturn:
        raise WorkbenchError(
            "A planned module can't be copied or pickled. Use its state_dict, or the original module."
        )


def planned(model: Module, cuts: Cuts, schedule: Schedule, regions: GraphRegions) -> Module:
    """In eager, the module runs `schedule` on its own graph. Under ``torch.compile``, it adds `regions`."""
    source, copy = tracing.uncompiled(model), sharing_copy(model)
    was_training, original = source.training, _unbound(copy.forward, copy)

    def handler(graph: GraphModule) -> Callable[..., Any]:
        if (subgraphs := cuts.subgraphs(graph, submodule_names(copy))) is None:
            raise other_operations()
        return Program(uncut(graph, "", ""), subgraphs, schedule, cuts.written)

    def applies(module: Module) -> bool:
        if module.training != source.training:  # They share their submodules, and so their mode.
            module.training = source.training
        is_in_inference = not torch.is_grad_enabled() or (was_training and not source.training)
        return not (is_in_inference or torch.compiler.is_exporting())

    def train(mode: bool = True) -> Module:
        copy.training = tracing.uncompiled(model.train(mode)).training
        return copy

    routed = RoutedForward(copy.forward, handler)
    forward = traced_calls.rewriting_forward(
        original, applies, routed, lambda nodes: regions.prepare(submodule_names(copy), nodes)
    )
    vars(copy).update({_ROUTED: routed, "forward": types.MethodType(forward, copy), "train": train})
    return copy


def _unbound(forward: Any, module: torch.nn.Module) -> Callable[..., Any]:
    """Returns `forward` as a function that takes the module first. Libraries read its signature."""
    if getattr(forward, "__self__", None) is module:
        return forward.__func__  # type: ignore[no-any-return]

    def unbound(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
        first = next(iter(inspect.signature(unbound).parameters.values()))
        parameters = [first, *inspect.signature(forward).parameters.values()]
        vars(unbound)["__signature__"] = inspect.Signature(parameters)
    return unbound
