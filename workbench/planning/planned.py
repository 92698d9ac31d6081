"""Builds a module that shares another module's parameters, and trains under a checkpoint schedule."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from workbench.compat.dynamo import routing, tracing
from workbench.compat.dynamo.frame_observer import compile_error
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import compilers
from workbench.compat.runtime import dispatch, global_hooks, job_hooks
from workbench.compat.runtime.modules import Module, shallow_copy
from workbench.errors import WorkbenchError, describe
from workbench.planning.chain import Schedule
from workbench.planning.cuts import Cuts
from workbench.planning.program import Program
from workbench.record import places
from workbench.split.fx_subgraph import uncut

_routes_to_close: list[routing.Route] = []


def sharing_copy(model: Module) -> Module:
    """Returns another module of the same class, with the very same parameters, buffers and submodules."""
    model = tracing.uncompiled(model)
    copy = shallow_copy(model)
    if isinstance(own := vars(copy).get("forward"), RoutedForward):
        copy.forward = own.original
    if getattr(copy.forward, "__self__", None) is model:
        copy.forward = types.MethodType(copy.forward.__func__, copy)
    return copy


class RoutedForward:
    """A `forward` that is traced as one graph, which is passed to `handler`.

    It has its own Dynamo cache, and so its own recompile limits.
    """

    def __init__(
        self,
        copy: torch.nn.Module,
        handler: Callable[[GraphModule], Callable[..., Any]],
        model: torch.nn.Module,
    ) -> None:
        self.original = self.__wrapped__ = copy.forward
        self._copy, self._model, self._training = copy, model, model.training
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
        self._copy.training = self._model.training  # They share their submodules, and so their mode.
        if not torch.is_grad_enabled() or (self._training and not self._model.training):
            return self.original(*args, **kwargs)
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


def planned(model: Module, cuts: Cuts, schedule: Schedule) -> Module:
    def handler(graph: GraphModule) -> Callable[..., Any]:
        if (subgraphs := cuts.subgraphs(graph)) is None:
            raise WorkbenchError(
                "This call runs other operations than the call that was planned. Make a new plan for it."
            )
        return Program(uncut(graph, "", ""), subgraphs, schedule, cuts.written)

    def train(mode: bool = True) -> Module:
        copy.training = tracing.uncompiled(model.train(mode)).training
        return copy

    copy = sharing_copy(model)
    vars(copy).update(forward=RoutedForward(copy, handler, tracing.uncompiled(model)), train=train)
    return copy
