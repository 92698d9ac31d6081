"""Records one call of compiled code as a CUDA graph, and its backward pass as another, and replays them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.compat.runtime import autograd
from workbench.compat.runtime.cuda_capture import Capturer, refusing_synchronization
from workbench.errors import UnavailableError
from workbench.state.ambient import Ambient
from workbench.state.randomness import generators_kept

_TENSOR = object()


class Role(NamedTuple):
    """What the FX graph says about one of its inputs."""

    is_weight: bool
    is_written: bool = False


class _Call(NamedTuple):
    """One call of the compiled code, with an autograd history of its own."""

    leaves: list[Tensor]
    """The inputs that require grad."""
    constants: list[Any]
    """The outputs, with a marker in the place of each tensor."""
    results: list[Tensor]
    """The outputs that are tensors, followed by the inputs whose history a write has changed."""
    rewired: list[int]
    """The positions of those inputs."""
    written: list[int]
    """The positions of all inputs whose version counter has advanced."""


class _Backward(NamedTuple):
    graph: torch.cuda.CUDAGraph
    seeds: dict[int, Tensor]
    """The fixed memory for the gradient of each result that gets one."""
    gradients: list[Tensor | None]


class Recording:
    """A CUDA graph reads from fixed addresses. So a replay first copies its inputs there, except for weights.

    Inputs that aren't tensors are constants. The backward pass is recorded when it first runs, because only
    then is it known which outputs get gradients. Recording changes no input, weight or generator.
    """

    def __init__(
        self, compiled: Callable[..., Any], inputs: Sequence[Any], roles: Sequence[Role], capturer: Capturer
    ) -> None:
        self._compiled, self._capturer = compiled, capturer
        # A cached cast would be missing from the recording.
        self._ambient = dataclasses.replace(Ambient.current(), autocast_cache=False)
        tensors = {position: value for position, value in enumerate(inputs) if isinstance(value, Tensor)}
        self._copied = [position for position in tensors if not roles[position].is_weight]
        if any(_is_expanded(tensors[position]) for position in self._copied):
            raise UnavailableError(
                "An input is an expanded tensor, which a CUDA graph's replay can't copy into."
            )
        self._differentiable = [position for position, tensor in tensors.items() if tensor.requires_grad]
        self._with_history = {position for position in self._differentiable if not tensors[position].is_leaf}
        self._static = [value.data if isinstance(value, Tensor) else value for value in inputs]
        for position in self._copied:
            self._static[position] = _copy_of(tensors[position])
        self._first_values = {
            position: _copy_of(tensor)
            for position, tensor in tensors.items()
            if roles[position].is_weight and _may_change(tensor, roles[position])
        }
        """The values that each warm-up starts from, for the inputs that the code may write to."""
        self._written = self._warm_up_forward(tensors)
        with self._ambient.applied(), capturer.capturing() as self._forward:
            call = self._call(self._static)
        self._constants, self._rewired = call.constants, call.rewired
        self._results = [result.data for result in call.results]
        self._needs_grad = [torch.is_grad_enabled() and result.requires_grad for result in call.results]
        self._recorded_call = call if any(self._needs_grad) else None
        self._backward: _Backward | None = None
        self._replays = 0
        if self._recorded_call is None:
            self._first_values.clear()

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        results = list(_Replay.apply(self, *inputs) if any(self._needs_grad) else self.replay(inputs))
        rewired = {position: results.pop() for position in reversed(self._rewired)}
        for position in self._written:
            with torch.set_grad_enabled(position in rewired):
                inputs[position].copy_(rewired.get(position, self._static[position]))
        remaining = iter(results)
        return [next(remaining) if constant is _TENSOR else constant for constant in self._constants]

    def close(self) -> None:
        """Lets go of all tensors, even if the history of an output still refers to this recording."""
        self._static, self._results, self._first_values = [], [], {}
        self._recorded_call = self._backward = None
        self._replays += 1

    def replay(self, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        with torch.no_grad():
            for position in self._copied:
                self._static[position].copy_(inputs[position])
        self._forward.replay()
        self._replays += 1
        return tuple(result.detach() for result in self._results)

    def replay_in_autograd(self, ctx: Any, inputs: Sequence[Any]) -> tuple[Tensor, ...]:
        results = self.replay(inputs)
        ctx.recording, ctx.replay = self, self._replays
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(r for r, has in zip(results, self._needs_grad, strict=True) if not has))
        return results

    def replay_backward(self, replay: int, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Gives the gradient of each input. `replay` is the number of the forward replay that it follows."""
        if replay != self._replays:
            raise UnavailableError(
                "A graph is called again before its backward pass, and a CUDA graph's replay overwrites what "
                "the earlier call saved for it."
            )
        received = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        by_position: dict[int, Tensor | None] = {}
        if received:
            backward = self._backward = self._backward or self._record_backward(received)
            if received.keys() != backward.seeds.keys():
                raise UnavailableError(
                    "The outputs that get gradients differ between calls, and a CUDA graph records one set."
                )
            for index, gradient in received.items():
                backward.seeds[index].copy_(gradient)
            backward.graph.replay()
            detached = (None if gradient is None else gradient.detach() for gradient in backward.gradients)
            by_position = dict(zip(self._differentiable, detached, strict=True))
        return [by_position.get(position) for position in range(len(self._static))]

    def _warm_up_forward(self, tensors: dict[int, Tensor]) -> list[int]:
        """Returns the positions of the copied inputs that the code writes to."""
        with generators_kept(), self._capturer.on_side_stream(), self._ambient.applied():
            written = self._find_writes()
            if any(_shares_memory(position, tensors) for position in written):
                raise UnavailableError(
                    "An input that is written to shares its memory with another, and a CUDA graph's copies "
                    "of them would not."
                )
            self._first_values.update({position: _copy_of(tensors[position]) for position in written})
            with refusing_synchronization():
                self._call(self._disposable_inputs())
        return written

    def _find_writes(self) -> list[int]:
        """Makes the first call, which may wait for the device, because a backend compiles and tunes in it."""
        inputs = self._disposable_inputs(self._copied)
        counted = self._call(inputs).written
        # A custom kernel writes without advancing the version counter.
        return [p for p in self._copied if p in counted or not _have_equal_bytes(inputs[p], self._static[p])]

    def _record_backward(self, received: dict[int, Tensor]) -> _Backward:
        assert self._recorded_call is not None
        seeds = {index: torch.empty_like(self._results[index]).copy_(g) for index, g in received.items()}

        def warm_up() -> None:
            # A compiled backward frees or overwrites what its forward saved, so it needs a forward each time.
            with self._ambient.applied():
                call = self._call(self._disposable_inputs())
            _gradients(call, seeds)

        with generators_kept(), self._capturer.on_side_stream():
            warm_up()
            with refusing_synchronization():
                warm_up()
        with self._capturer.capturing(sharing_with=self._forward) as graph:
            gradients = _gradients(self._recorded_call, seeds)
        self._recorded_call, self._first_values = None, {}
        return _Backward(graph, seeds, gradients)

    def _disposable_inputs(self, also_copied: Collection[int] = ()) -> list[Any]:
        sources = {**{position: self._static[position] for position in also_copied}, **self._first_values}
        return [_copy_of(sources[p]) if p in sources else value for p, value in enumerate(self._static)]

    def _call(self, values: Sequence[Any]) -> _Call:
        # `data` shares the memory but not the version counter, so a replay's copies don't upset autograd.
        with torch.inference_mode(False):
            arguments = [value.data if isinstance(value, Tensor) else value for value in values]
            leaves = [arguments[position].requires_grad_() for position in self._differentiable]
            for position in self._with_history:
                arguments[position] = _NonLeaf.apply(arguments[position])
        before = {p: (autograd.version_of(arguments[p]), arguments[p].grad_fn) for p in self._copied}
        outputs = self._compiled(*arguments)
        written = [p for p, (version, _) in before.items() if autograd.version_of(arguments[p]) != version]
        rewired = [position for position in written if arguments[position].grad_fn is not before[position][1]]
        return _Call(
            leaves,
            [_TENSOR if isinstance(output, Tensor) else output for output in outputs],
            [*(output for output in outputs if isinstance(output, Tensor)), *(arguments[p] for p in rewired)],
            rewired,
            written,
        )


class _Replay(torch.autograd.Function):
    """One class serves all recordings. A class made for each would be part of a reference cycle."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, *inputs: Any) -> tuple[Tensor, ...]:
        return recording.replay_in_autograd(ctx, inputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.recording.replay_backward(ctx.replay, gradients)


class _NonLeaf(torch.autograd.Function):
    """Gives a leaf's memory as a tensor that autograd allows writes to. It launches no kernel."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def _gradients(call: _Call, seeds: dict[int, Tensor]) -> list[Tensor | None]:
    roots = [call.results[index] for index in seeds]
    return list(torch.autograd.grad(roots, call.leaves, list(seeds.values()), allow_unused=True))


def _may_change(weight: Tensor, role: Role) -> bool:
    """A norm updates its running statistics without declaring it, so all small buffers count."""
    return not _is_expanded(weight) and (role.is_written or (weight.dim() < 2 and not weight.requires_grad))


def _is_expanded(tensor: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _shares_memory(position: int, tensors: dict[int, Tensor]) -> bool:
    storage = tensors[position].untyped_storage()
    return any(other != position and t.untyped_storage() is storage for other, t in tensors.items())


def _copy_of(tensor: Tensor) -> Tensor:
    """Copies the values and strides. The copy has a version counter, even in inference mode."""
    with torch.inference_mode(False):
        copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        return copy.copy_(tensor.detach())


def _have_equal_bytes(first: Tensor, second: Tensor) -> bool:
    dense = (tensor.clone(memory_format=torch.contiguous_format).flatten() for tensor in (first, second))
    return torch.equal(*(tensor.view(torch.uint8) for tensor in dense))
