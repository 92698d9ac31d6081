"""Defines a step: one call of the user's function and, for training, its backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench import units
from workbench.compat.distributed import parallel
from workbench.compat.dynamo import callbacks, routing, tracing
from workbench.compat.fx import graph_meta
from workbench.compat.runtime import autograd, dispatch, subclasses
from workbench.distributed import collective_guard, lockstep
from workbench.dynamo.gradients import GradientSeeds, dense_values
from workbench.errors import OptionError, WorkbenchError
from workbench.options import Options
from workbench.state import interrupts
from workbench.state.ambient import Ambient
from workbench.state.finite import are_finite
from workbench.state.mutations import MutationTracker
from workbench.state.objects import leaves
from workbench.state.step_counters import MovedCounters
from workbench.state.tensor_store import TensorStore
from workbench.state.user_state import UserState


class Step:
    """Runs the user's function repeatedly from the same state. `dry_run` must be called first."""

    def __init__(
        self,
        fn: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        options: Options,
        tensor_store: TensorStore,
    ) -> None:
        self.fn = fn
        self.ambient = Ambient.current()
        self.has_dry_run = False
        self.fits_under: tracing.Compiler | None = None
        """The compiler that ran the dry run, if the step doesn't fit in memory without one."""
        self._is_at_the_start = False
        self.has_backward = False
        self.runs_own_backward = False
        self.records_unused_autograd = False
        self.has_finite_results = True
        """Whether the dry run's results were free of NaN and infinity. Ranks don't look."""
        self.description = ""
        self._args, self._kwargs = _without_history((tuple(args), dict(kwargs)))
        self._options = options
        self.seeds = GradientSeeds()
        self._owner = getattr(fn, "__self__", fn)
        self._tensor_store = tensor_store
        self._guard = collective_guard.CollectiveGuard()
        self.state = self._users_state = self._present_state()

    @property
    def name(self) -> str:
        return name_of(self.fn)

    def under_dynamo(self) -> Callable[..., Any]:
        """Wraps the function in torch.compile. A function that is already compiled keeps its settings."""
        if tracing.is_compiled(self.fn) and self._options.dynamic is None:
            return self.fn  # type: ignore[no-any-return]
        return tracing.compile_as_traced(self.fn, self._options.dynamic)

    def dry_run(self, compiler: tracing.Compiler | None = None) -> None:
        """Runs the step, to learn what it changes and whether it has a backward pass.

        It runs eagerly. If that has run out of memory, it can be called again with a compiler.
        """
        if compiler is not None:
            self.close()
            self.state = self._users_state = self._present_state()
        self.fits_under, self._is_at_the_start = compiler, False
        self._dry_run_once()
        # The first steps create an optimizer's state and DDP's buckets, so a later step must be measured.
        for is_second in (True, False, False):
            is_early = self.state.has_unsettled_buckets or (
                is_second and self.state.has_started_an_optimizer()
            )
            if not lockstep.anyone("another dry run", is_early):
                break
            self.state.restore_all_but_optimizers()
            self.state = self._present_state()
            self._dry_run_once()
        self.has_dry_run = True

    def close(self) -> None:
        """Restores all of the user's state to what it was before profiling."""
        self.state.restore_thoroughly()
        if self._users_state is not self.state:
            self._users_state.restore_thoroughly()

    def lost_changes(self) -> list[str]:
        return [*self._users_state.lost_changes(), *self.state.lost_changes()]

    def _present_state(self) -> UserState:
        roots = {"self": self.fn, "args": self._args, "kwargs": self._kwargs, "loss": self._options.loss}
        return UserState(roots, self._tensor_store, _require_its_ranks)

    def _dry_run_once(self) -> None:
        with self._in_lockstep(), self._dry_running() as fn:
            output, loss = self.first_forward(fn)
            if self.has_backward:
                self._require_own_history()
                self.drop_gradients()
                self.first_backward(output, loss)
        if lockstep.team() is None:
            self.has_finite_results = are_finite(value for _, value in self.results(output, loss))

    def results(self, output: Any, loss: Tensor | None) -> Iterator[tuple[str, Any]]:
        """Names what the run that has just ended has left: its outputs, loss, gradients and changes."""
        yield "the loss", loss
        yield from ((f"`{name}`", value) for name, value in leaves(output, "output", into_objects=True))
        for leaf in self.state.leaves():
            yield "a gradient", leaf.grad
        for value in self.state.mutations.written_values():
            yield "a tensor that the step changes", value

    @property
    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        return self._args, self._kwargs

    @contextlib.contextmanager
    def _dry_running(self) -> Iterator[Callable[..., Any]]:
        if (compiler := self.fits_under) is None:
            with callbacks.all_eager(), self.state.dry_running():
                yield tracing.uncompiled(self.fn)
            return
        route = routing.Route(
            lambda module, inputs, _: noting_inputs(compiler, self.state.mutations)(module, inputs)
        )
        with contextlib.closing(route), route.active(), self.state.dry_running(is_compiled=True):
            yield self.under_dynamo()

    @contextlib.contextmanager
    def _in_lockstep(self) -> Iterator[None]:
        try:
            with self._guard.started():
                yield
        except Exception:
            self.recover()
            raise

    def recover(self) -> None:
        """Cleans up after a failed step. DDP communicates afterwards, so all ranks must do this or none."""
        if not lockstep.absent_ranks():
            self.state.recover()

    def first_forward(self, fn: Callable[..., Any] | None = None) -> tuple[Any, Tensor | None]:
        """Calls the function, eagerly by default, and decides from its output what the step is."""
        kept_graph: list[bool] = []

        def note_backward(roots: Any, keeps_graph: bool) -> None:
            if not torch.compiler.is_compiling():  # AOTAutograd runs a backward pass to trace it.
                kept_graph.append(keeps_graph)

        with self.ambient.applied():
            with autograd.around_backward(note_backward):
                output = self._call(tracing.uncompiled(self.fn) if fn is None else fn)
            self.has_backward, self.description = self._plan(output, not all(kept_graph))
            self.runs_own_backward = bool(kept_graph)
            any_backward = self.has_backward or kept_graph
            self.records_unused_autograd = not any_backward and bool(_differentiable(output))
            return output, self._loss(output)

    def first_backward(self, output: Any, loss: Tensor | None) -> None:
        arguments = self.backward_arguments(output, loss)
        with self.ambient.for_backward().applied():
            torch.autograd.backward(*arguments)

    def tensors(self) -> list[Tensor]:
        """Lists the tensors among the arguments, and the parameters if the function is a module."""
        own = self._owner.parameters() if isinstance(self._owner, torch.nn.Module) else ()
        return [*dispatch.tensors_in((self._args, self._kwargs)), *own]

    @contextlib.contextmanager
    def with_substitutes(
        self, substitute: Callable[[Any], Any], originals: Callable[[], list[Tensor]]
    ) -> Iterator[None]:
        """Runs once with each argument replaced by ``substitute(argument)``, and then undoes all effects."""
        self._args, self._kwargs = dispatch.map_leaves(substitute, (self._args, self._kwargs))
        try:
            with self.state.watching_objects():
                yield
        finally:
            for tensor in originals():
                if tensor.is_leaf and tensor.requires_grad:
                    tensor.grad = None
            self.state.restore()

    @contextlib.contextmanager
    def from_the_start(self, counters: MovedCounters | None = None) -> Iterator[None]:
        interrupts.check()
        self.state.restore(with_values=not self._is_at_the_start)
        self._is_at_the_start = False
        if self.has_backward:
            self.drop_gradients()
        try:
            with counters.installed(self.state.optimizers()) if counters else contextlib.nullcontext():
                yield
        finally:
            self.state.restore()
            self._is_at_the_start = True

    def runs_eagerly(self) -> bool:
        try:
            with callbacks.all_eager():
                self.run(tracing.uncompiled(self.fn))
        except Exception:
            return False
        return True

    def run(self, fn: Callable[..., Any], counters: MovedCounters | None = None) -> None:
        with self._in_lockstep(), self.from_the_start(counters):
            with self.ambient.applied():
                output, loss = self.forward(fn)
            if self.has_backward:
                with self.ambient.for_backward().applied():
                    torch.autograd.backward(*self.backward_arguments(output, loss))

    def forward(self, fn: Callable[..., Any]) -> tuple[Any, Tensor | None]:
        output = self._call(fn)
        return output, self._loss(output)

    def backward_arguments(
        self, output: Any, loss: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor] | None]:
        if loss is not None:
            return [loss], None
        roots = list(map(dense_values, _differentiable(output)))
        return roots, self.seeds.matching(roots)

    def drop_gradients(self) -> None:
        for leaf in self.state.leaves():
            leaf.grad = None

    def leaf_names(self) -> dict[int, str]:
        """Names for the tensors that take gradients, by id."""
        names = {id(leaf): f"a tensor of shape {list(leaf.shape)}" for leaf in self.state.leaves()}
        for module in reversed(self.state.outermost_modules()):
            names.update({id(parameter): name for name, parameter in module.named_parameters()})
        for path, arguments in (("args", self._args), ("kwargs", self._kwargs)):
            names.update({id(value): name for name, value in leaves(arguments, path, into_objects=False)})
        return names

    def _call(self, fn: Callable[..., Any]) -> Any:
        output = fn(*self._args, **self._kwargs)
        for tensor in dispatch.tensors_in(output) if lockstep.team() else ():
            subclasses.awaited(tensor)
        return output

    def _plan(self, output: Any, ran_its_own: bool) -> tuple[bool, str]:
        """Returns whether the workbench runs a backward pass, and a description of the step."""
        wanted = self._options.backward
        if ran_its_own and not wanted:
            return False, "one call, which runs its own backward pass"
        if wanted is False:
            return False, "forward only (backward=False)"
        if wanted is None and isinstance(self._owner, torch.nn.Module) and not _is_training(self._owner):
            return False, "forward only (the module is in eval mode)"
        if not _differentiable(output):
            if wanted:
                raise OptionError(
                    "A backward pass was requested, but no output needs gradients. "
                    "Check for torch.no_grad(), and that a parameter or input has requires_grad=True."
                )
            return False, "forward only (no output needs gradients)"
        if self._options.loss is not None:
            return True, "forward and backward, from loss(output)"
        if _own_loss(output) is not None:
            return True, "forward and backward, from the output's own loss"
        return True, "forward and backward, from seeded random gradients"

    def _loss(self, output: Any) -> Tensor | None:
        if not self.has_backward:
            return None
        if self._options.loss is None:
            return _own_loss(output)
        loss = self._options.loss(output)
        if not _is_loss(loss):
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise OptionError(
                f"loss must return a real one-element tensor that needs gradients, but it returned {got}."
            )
        return loss  # type: ignore[no-any-return]

    def _require_own_history(self) -> None:
        for tensor in self.state.mutations.tensors_with_history():
            raise WorkbenchError(
                f"The function reads a tensor of shape {list(tensor.shape)} that has autograd history from "
                "before the call, which a backward pass would free. Detach it, or pass it as an argument."
            )


def noting_inputs(compiler: tracing.Compiler, mutations: MutationTracker) -> tracing.Compiler:
    """Wraps a compiler for `MutationTracker.dry_running_compiled`."""

    def compile(module: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        attributes = graph_meta.attributes_of(module)
        compiled = compiler(module, examples)

        def run(*inputs: Any) -> Any:
            mutations.note_graph_inputs([inputs, attributes])
            return compiled(*inputs)

        return run

    return compile


def name_of(fn: Any) -> str:
    owner = getattr(fn, "__self__", fn)
    fn = tracing.uncompiled(owner if isinstance(owner, torch.nn.Module) else fn)
    return getattr(fn, "__name__", type(fn).__name__).strip("<>")


def _require_its_ranks(wrapper: torch.nn.Module) -> None:
    if parallel.reduces_gradients(wrapper) and (absent := lockstep.absent_ranks()):
        raise OptionError(
            f"A DDP model can't be profiled without {units.ranks_named(absent)}. Make the same call on every "
            "rank, after dist.barrier() if the ranks reach it at very different times. Or profile its "
            ".module with all_ranks=False."
        )


def _is_training(module: torch.nn.Module) -> bool:
    return bool(tracing.uncompiled(module).training)


def _is_loss(value: Any) -> bool:
    is_real = isinstance(value, Tensor) and value.layout == torch.strided and not value.is_complex()
    return is_real and value.numel() == 1 and value.requires_grad


def _own_loss(output: Any) -> Tensor | None:
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return next((candidate for candidate in (output, named) if _is_loss(candidate)), None)


def _differentiable(output: Any) -> list[Tensor]:
    """The outputs that need gradients. Those inside objects, such as a cache, count only if no others do."""
    for into_objects in (False, True):
        values = (value for _, value in leaves(output, "", into_objects=into_objects))
        if found := [value for value in values if isinstance(value, Tensor) and value.requires_grad]:
            return found
    return []


def _without_history(arguments: Any) -> Any:
    """Detaches the arguments, so that the workbench's backward passes don't enter the user's graph."""
    values = (value for _, value in leaves(arguments, "", into_objects=False))
    cut = {id(v): v.detach().requires_grad_() for v in values if isinstance(v, Tensor) and not v.is_leaf}
    return dispatch.map_leaves(lambda value: cut.get(id(value), value), arguments) if cut else arguments
