"""Finds the nodes with which a Dynamo graph changes global state, as for ``with torch.autocast(...)``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

# A subgraph can enter these contexts again, since the entry takes constants and the exit takes its result.
_REOPENABLE: dict[Any, Callable[..., Any]] = {
    torch.amp.autocast_mode._enter_autocast: torch.amp.autocast_mode._exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode: torch.autograd.grad_mode._exit_inference_mode,
}
# A graph is never split inside the contexts below. They are matched by name, as torch moves them around.
_OPENERS = (
    "_increment_nesting",
    "_enter_dual_level",
    "_saved_tensors_hooks_disable",
    "pop_dynamic_layer_stack",
)
_CLOSERS = (
    "_decrement_nesting",
    "_exit_dual_level",
    "_saved_tensors_hooks_enable",
    "push_dynamic_layer_stack",
)
_SETTERS = (
    "_sdpa_kernel",
    "_set_fwd_grad_enabled",
    "_set_deterministic_algorithms",
    "set_inplace_requires_grad_allowed",
    "set_stream",
)


@dataclass(frozen=True)
class OpenRegions:
    """The state that is in force between two nodes."""

    entries: tuple[Node, ...]
    grad_enabled: bool
    allows_cut: bool

    def reopen(self, graph: Graph, copies: dict[Node, Node], outer_grad_enabled: bool) -> None:
        """Adds the nodes that put a new subgraph into this state."""
        for entry in self.entries:
            copies[entry] = graph.node_copy(entry)
        if self.grad_enabled != outer_grad_enabled:
            graph.call_function(torch._C._set_grad_enabled, (self.grad_enabled,))

    def close(self, graph: Graph, copies: dict[Node, Node], outer_grad_enabled: bool) -> None:
        """Adds the nodes that leave this state, so that a subgraph restores what it changed."""
        for entry in reversed(self.entries):
            graph.call_function(_REOPENABLE[entry.target], (copies[entry],))
        if self.grad_enabled != outer_grad_enabled:
            graph.call_function(torch._C._set_grad_enabled, (outer_grad_enabled,))


def is_reopenable(node: Node) -> bool:
    return node.op == "call_function" and node.target in _REOPENABLE


def is_exit(node: Node) -> bool:
    return any(node.target is exit for exit in _REOPENABLE.values())


def is_repeatable(node: Node) -> bool:
    """Whether the node changes a state that `OpenRegions` can set up again in another graph."""
    return is_reopenable(node) or is_exit(node) or node.target is torch._C._set_grad_enabled


def as_statement(node: Node) -> str | None:
    """Returns a change of state as a user would write it. Entering a context becomes a ``with`` line."""
    arguments = ", ".join(map(repr, node.args)) if changes_state(node) else ""
    if node.target is torch._C._set_grad_enabled:
        return f"torch.set_grad_enabled({arguments})"
    if node.target is torch.amp.autocast_mode._enter_autocast:
        return f"with torch.autocast({arguments}):"
    return f"with torch.inference_mode({arguments}):" if is_reopenable(node) else None


def changes_state(node: Node) -> bool:
    switches = (torch._C._set_grad_enabled, *_REOPENABLE, *_REOPENABLE.values())
    named = _name(node).endswith((*_OPENERS, *_CLOSERS, *_SETTERS, "_backend_from_string"))
    return node.op == "call_function" and (named or any(node.target is switch for switch in switches))


def regions_before_each(nodes: Sequence[Node], grad_enabled: bool) -> list[OpenRegions]:
    """Returns the state before each of `nodes`, given the grad mode that the graph is called in."""
    # A `with` block ends by restoring the value that it found, so a setter's last value is the initial one.
    initial = {_name(node): _setting(node) for node in nodes if _name(node) in _SETTERS}
    settings = dict(initial)
    entries: list[Node] = []
    depth = 0
    states = []
    for node in nodes:
        states.append(OpenRegions(tuple(entries), grad_enabled, depth == 0 and settings == initial))
        if node.target is torch._C._set_grad_enabled:
            grad_enabled = bool(node.args[0])
        elif is_reopenable(node):
            entries.append(node)
        elif is_exit(node):
            entries = [entry for entry in entries if entry is not node.args[0]]
        elif _name(node) in _SETTERS:
            settings[_name(node)] = _setting(node)
        else:
            depth += _name(node).endswith(_OPENERS) - _name(node).endswith(_CLOSERS)
    return states


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "") if node.op == "call_function" else ""


def _setting(node: Node) -> str:
    return repr(map_arg(node.args[:1], lambda argument: argument.args))
