"""A module that shares another's parameters, and trains under a schedule."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from workbench.compat.dynamo import module_calls, routing, tracing
from workbench.compat.dynamo.frame_observer import compile_error
from workbench.compat.fx import graph_meta
from workbench.compat.inductor import compilers
from workbench.compat.runtime import dispatch
from workbench.compat.runtime.modules import Module, shallow_copy
from workbench.errors import WorkbenchError, describe
from workbench.planning.chain import Schedule
from workbench.planning.cuts import Cuts
from workbench.planning.program import Program
from workbench.split.fx_subgraph import uncut

_abandoned: list[routing.Route] = []


def twin_of(model: Module) -> Module:
    """Another module of its class, which holds the very same parameters, buffers and submodules."""
    model = tracing.uncompiled(model)
    twin = shallow_copy(model)
    if isinstance(own := vars(twin).get("forward"), Routed):
        twin.forward = own.original
    if getattr(twin.forward, "__self__", None) is model:
        twin.forward = types.MethodType(twin.forward.__func__, twin)
    return twin


class Routed:
    """A `forward` whose one graph goes to `handler`. It has a Dynamo of its own, and so its own limits."""

    def __init__(
        self,
        twin: torch.nn.Module,
        handler: Callable[[GraphModule], Callable[..., Any]],
        model: torch.nn.Module,
    ) -> None:
        self.original = self.__wrapped__ = twin.forward
        self._twin, self._model, self._training = twin, model, model.training
        self._compiled = torch.compile(self.original, backend=tracing.as_traced, fullgraph=True)
        self._modes = modes = list[Any]()

        def compile(graph: GraphModule, examples: Any, users: Any) -> Callable[..., Any]:
            handled = handler(graph_meta.copy_graph(graph))

            def run(*inputs: Any) -> Any:
                with dispatch.under_modes(modes):
                    return handled(*inputs)

            return run

        self._route = routing.Route(compile)
        # Not closed by the collector itself, which may run while Dynamo is at work on the same code.
        weakref.finalize(self, _abandoned.append, self._route)
        while _abandoned:
            _abandoned.pop().close()

    @tracing.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._twin.training = self._model.training  # They share their submodules, and so their mode.
        if not torch.is_grad_enabled() or (self._training and not self._model.training):
            return self.original(*args, **kwargs)
        try:
            # A FLOP counter or the like sees the graph's operators, and Dynamo doesn't see it.
            with (
                dispatch.modes_set_aside() as self._modes[:],
                module_calls.undiverted(),
                module_calls.without_global_hooks(),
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
            where = f" at {frames[-1].file}:{frames[-1].line}" if frames else ""
            raise WorkbenchError(
                f"A checkpoint plan needs one graph, and Dynamo stopped{where}: {describe(error)}"
            ) from error

    def __reduce__(self) -> NoReturn:
        raise WorkbenchError(
            "A planned module can't be copied or pickled. Use its state_dict, or the original."
        )


def planned(model: Module, cuts: Cuts, schedule: Schedule) -> Module:
    def handler(graph: GraphModule) -> Callable[..., Any]:
        if (subgraphs := cuts.subgraphs(graph)) is None:
            raise WorkbenchError(
                "This call runs other operations than the one that was planned. Plan for it."
            )
        return Program(uncut(graph, "", ""), subgraphs, schedule, cuts.written)

    def train(mode: bool = True) -> Module:
        twin.training = tracing.uncompiled(model.train(mode)).training
        return twin

    twin = twin_of(model)
    vars(twin).update(forward=Routed(twin, handler, tracing.uncompiled(model)), train=train)
    return twin
