"""Private API of autograd: the order of its nodes, its entry point and version counters.

A node's position is its sequence number, which says in which order a thread created its nodes.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from workbench.compat import patches
from workbench.compat.dynamo.tracing import not_traced_itself, untraced

_ROOT_POSITION = 2**64


def next_position() -> int:
    """Returns the position that this thread's next autograd node will have. Positions only grow."""
    return int(torch._C._autograd._get_sequence_nr())


def position_of(node: Node) -> int:
    return int(node._sequence_nr())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def running_position() -> int | None:
    """Returns the position of the node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


class RunningNode(NamedTuple):
    position: int
    name: str
    is_custom: bool
    """Whether it is that of a custom autograd function, whose class `name` then gives."""


def running_node() -> RunningNode | None:
    if (node := torch._C._current_autograd_node()) is None:
        return None
    function = getattr(node, "_forward_cls", None)
    return RunningNode(position_of(node), function.__name__ if function else node.name(), bool(function))


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """Yields the tensors that the node saved for backward, without recomputing what a checkpoint dropped."""
    for name in _saved_names(type(node)):
        held = getattr(node, name)
        for saved in held if isinstance(held, tuple) else (held,):
            if saved is not None and isinstance(tensor := saved.data, Tensor):
                yield tensor


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def custom_function_around(frame: FrameType | None) -> tuple[str, FrameType | None] | None:
    """Returns the name and the caller of the outermost custom autograd function whose forward is running.

    From torch 2.14 on, ``apply`` is written in C++ and has no frame.
    """
    names, found = dict(_forwards(torch.autograd.Function)), None
    while frame is not None:
        if frame.f_code in names:
            found = names[frame.f_code], frame.f_back
        frame = frame.f_back
    return found


def _forwards(base: type) -> Iterator[tuple[CodeType, str]]:
    kind: type
    for kind in base.__subclasses__():
        if "forward" in vars(kind) and inspect.isfunction(forward := inspect.unwrap(vars(kind)["forward"])):
            yield forward.__code__, kind.__name__
        yield from _forwards(kind)


def notes_of(node: Node) -> dict[str, Any]:
    """Returns a dict for the caller's own data, which lives as long as the node."""
    return node.metadata  # type: ignore[return-value]


def producers(tensor: Tensor, since_position: int) -> list[tuple[Node, int]]:
    """Returns the nodes since `since_position` that receive the tensor's gradient, with the output's index.

    For a view, the node of its base is included. After a write to the view or the base, the gradient goes
    to that node instead.
    """
    edges = [(t.grad_fn, t.output_nr) for t in (tensor, tensor._base) if t is not None]
    return [(node, output) for node, output in edges if node and node._sequence_nr() >= since_position]


def nodes_since(tensors: Iterable[Tensor], position: int) -> set[Node]:
    """Returns the nodes in the history of `tensors` that were made since `position`."""
    end, found = next_position(), set()
    pending = [node for tensor in tensors for node, _ in producers(tensor, position)]
    while pending:
        if (node := pending.pop()) not in found and position <= node._sequence_nr() < end:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions if earlier is not None]
    return found


def gradient_paths(roots: Iterable[Any]) -> Iterator[tuple[Node, int, int]]:
    """Yields (node, output index, consumer's position) for each edge of a backward pass from `roots`."""
    pending: list[Node] = []
    for root in roots:
        node, output = (root.grad_fn, root.output_nr) if isinstance(root, Tensor) else root[:2]
        if node is not None:
            yield node, output, _ROOT_POSITION
            pending.append(node)
    seen = set(pending)
    while pending:
        consumer = pending.pop()
        position = consumer._sequence_nr()
        for node, output in consumer.next_functions:
            if node is not None:
                yield node, output, position
                if node not in seen:
                    seen.add(node)
                    pending.append(node)


def around_backward(
    before: Callable[[Iterable[Any], bool], None], after: Callable[[], None] = lambda: None
) -> contextlib.AbstractContextManager[None]:
    """Calls two functions around each ``backward`` and ``autograd.grad``. Dynamo traces neither.

    `before` gets the roots of the pass, and whether the pass keeps the graph.
    """
    before, after = untraced(before), untraced(after)

    def wrap(engine: Callable[..., Any]) -> Callable[..., Any]:
        def run(roots: Any, *args: Any, **kwargs: Any) -> Any:
            before(roots, bool(args[1] if len(args) > 1 else kwargs.get("keep_graph")))
            try:
                return engine(roots, *args, **kwargs)
            finally:
                after()

        return not_traced_itself(run)

    return patches.wrapped(patches.RUN_BACKWARD, wrap)


def version_of(tensor: Tensor) -> int | None:
    """Returns how often the tensor was written to, or None for an inference tensor, which has no counter."""
    return None if tensor.is_inference() else tensor._version


def rewind_version(tensor: Tensor, version: int | None) -> None:
    """Resets the version counter, so that a backward pass which the user has yet to run still works."""
    if version is not None and tensor._version != version:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def after_this_backward(callback: Callable[[], None]) -> None:
    """Calls `callback` when the running backward pass ends. FSDP uses the same mechanism."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def hooks_of(tensor: Tensor) -> list[dict[Any, Any]]:
    """The hooks on a leaf's gradient, and those that run once it is accumulated."""
    return [tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}]
