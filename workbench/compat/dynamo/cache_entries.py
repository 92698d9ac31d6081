"""Tells the user's entries in Dynamo's cache from those of a route, and removes a route's entries."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo import eval_frame as frame_cache
from torch._dynamo import eval_frame
from torch._dynamo.backends import registry
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch.fx import GraphModule

from workbench.compat.dynamo.callbacks import as_backend
from workbench.compat.dynamo.tracing import Compiler, as_traced

if TYPE_CHECKING:
    from workbench.compat.dynamo.routing import Route

# Dynamo counts an entry toward a frame's recompile limit only if the frame holds every live object in
# the entry's `id_matched_objs`. No frame has a local of this name.
_UNCOUNTED = "<workbench>"
_ALWAYS_ALIVE: weakref.ref[object] = weakref.ref(torch)
_entries_of: Callable[[CodeType], list[Any]] = frame_cache._debug_get_cache_entry_list


class RoutedBackend:
    """The backend in a route's cache entries. Two are equal if their routes and the user's backends are."""

    __name__ = "workbench"

    def __init__(self, route: Route, users_compiler: Compiler) -> None:
        self.route = route
        self.users_compiler = users_compiler
        self.identity = eval_frame.innermost_backend(users_compiler)
        self.users_backend = getattr(self.identity, "compiler_fn", self.identity)
        self.is_users = self.users_backend is not as_traced

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RoutedBackend) and (self.route, self.identity) == (
            other.route,
            other.identity,
        )

    def __hash__(self) -> int:
        return id(self.route)

    def __call__(self, graph: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        # Dynamo inlines a nested region that is used once, but doesn't generate the code again.
        if "invoke_subgraph" in graph.code:
            graph.recompile()
        return as_backend(as_backend(self.route.handler)(graph, example_inputs, self.users_compiler))


def name_of_backend(compiler: Compiler) -> str:
    identity = eval_frame.innermost_backend(compiler)
    backend = getattr(identity, "compiler_fn", identity)
    return str(
        getattr(identity, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__)
    )


def registered_name_of(compiler: Compiler) -> str | None:
    """The name that gives this same backend in ``torch.compile``, with no mode or options."""
    identity, name = eval_frame.innermost_backend(compiler), name_of_backend(compiler)
    if getattr(identity, "config", None) or getattr(identity, "kwargs", None):
        return None
    is_inductor = isinstance(identity, torch._TorchCompileInductorWrapper)
    return name if is_inductor or registry._COMPILER_FNS.get(name) is function_of(compiler) else None


def function_of(compiler: Compiler) -> object:
    """What the user passed to ``torch.compile``, or what the name that they passed stands for."""
    identity = eval_frame.innermost_backend(compiler)
    return getattr(identity, "compiler_fn", identity)


def has_users(code: CodeType) -> bool:
    return any(map(_is_users, _entries_of(code)))


def count_users(code: CodeType, backend: object) -> int:
    return sum(_is_users(entry) and entry.backend == backend for entry in _entries_of(code))


@contextlib.contextmanager
def counting_only(code: CodeType, route: Route, *, is_users: bool) -> Iterator[int]:
    """Makes only the route's entries with this `is_users` count toward the recompile limit.

    Yields the number of other entries.
    """
    others = [
        entry.guard_manager
        for entry in _entries_of(code)
        if not (_route_of(entry) is route and entry.backend.is_users == is_users)
    ]
    hidden = [guards for guards in others if _UNCOUNTED not in guards.id_matched_objs]
    for guards in hidden:
        guards.id_matched_objs[_UNCOUNTED] = _ALWAYS_ALIVE
    try:
        yield len(others)
    finally:
        for guards in hidden:
            del guards.id_matched_objs[_UNCOUNTED]


def remove(code: CodeType, route: Route) -> None:
    """Removes the entries that a closed route has for this code."""
    if not any(map(_is_in_use, _entries_of(code))):
        frame_cache.reset_code(code)
        return
    for entry in _entries_of(code):
        if _route_of(entry) is route:
            _invalidate(entry)


def _route_of(entry: Any) -> Route | None:
    return entry.backend.route if isinstance(entry.backend, RoutedBackend) else None


def _is_users(entry: Any) -> bool:
    is_invalidated = _UNCOUNTED in entry.guard_manager.id_matched_objs
    return not is_invalidated and _route_of(entry) is None


def _is_in_use(entry: Any) -> bool:
    return _is_users(entry) if (route := _route_of(entry)) is None else route.is_open


def _invalidate(entry: Any) -> None:
    """Dynamo can't delete a single entry. An invalidated one holds nothing and never matches."""
    deleted = DeletedGuardManagerWrapper("the entry of a finished workbench run")
    deleted.id_matched_objs[_UNCOUNTED] = _ALWAYS_ALIVE
    if invalidate := getattr(frame_cache, "_invalidate_cache_entry", None):  # as in torch 2.16
        invalidate(entry.guard_manager, deleted)
    else:
        entry.guard_manager.extra_state.invalidate(entry, deleted)
