"""Lets a check use ``torch.compile`` without leaving anything in Dynamo's caches and counters."""

from __future__ import annotations

import contextlib
import copy
import logging
import os
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any
from unittest import mock

import torch

from workbench.compat.assumptions.registry import Skip, expect_equal, find

FILE = "<workbench check>"
"""The file name of each compiled copy. Under its real name, it would not count as the user's code."""

# Compiling rebinds these globals, or adds to these containers.
_GLOBALS = (
    ("torch._dynamo.convert_frame", "FRAME_COUNTER"),
    ("torch._dynamo.utils", "curr_frame"),
    ("torch._dynamo.pgo", "_INIT_CODE_STATE"),
)
_CONTAINERS = (
    "torch._dynamo.convert_frame.FRAME_COMPILE_COUNTER",
    "torch._dynamo.eval_frame.cached_backends",
    "torch._dynamo.utils.counters",
    "torch._dynamo.utils.compilation_time_metrics",
    "torch._dynamo.utils.cumulative_time_spent_ns",
    "torch._dynamo.utils.graph_break_reasons",
    "torch._dynamo.utils.guard_failures",
    "torch._dynamo.utils._compilation_metrics",
)


class Compiled:
    """Compiles a copy of a function. Dynamo keeps its results on the copy's own code and globals."""

    def __init__(self, function: Any, backend: Any = None, **options: Any) -> None:
        self.code = function.__code__.replace(co_filename=FILE)
        self.globals = dict(function.__globals__)
        self.graphs: list[Any] = []
        """The graphs that Dynamo has handed to the default backend, which runs them as they are."""
        own = FunctionType(self.code, self.globals, closure=function.__closure__)
        self.call: Any = torch.compile(own, backend=backend or self._record, **options)

    def _record(self, graph: Any, example_inputs: Any) -> Any:
        self.graphs.append(graph)
        return graph.forward

    def cache_entries(self) -> list[Any]:
        return list(find("torch._C._dynamo.eval_frame._debug_get_cache_entry_list")(self.code))


@contextlib.contextmanager
def compiling(function: Any, backend: Any = None, **options: Any) -> Iterator[Compiled]:
    with dynamo_state_restored():
        compiled = Compiled(function, backend, **options)
        try:
            yield compiled
        finally:
            with contextlib.suppress(AttributeError):  # One check reports it if this function is gone.
                find("torch._C._dynamo.eval_frame.reset_code")(compiled.code)


def with_graph(function: Any, args: tuple[Any, ...], examine: Callable[[Any], None], **options: Any) -> None:
    """Calls `examine` with the function's one graph while it compiles. Dynamo clears parts of it later."""
    errors: list[Exception | None] = []

    def backend(graph: Any, example_inputs: Any) -> Any:
        try:
            examine(graph)
            errors.append(None)
        except Exception as error:  # Dynamo would wrap it in an error of its own.
            errors.append(error)
        return graph.forward

    with compiling(function, backend, fullgraph=True, **options) as compiled:
        compiled.call(*args)
    expect_equal("the number of graphs", len(errors), 1)
    if errors[0] is not None:
        raise errors[0]


@contextlib.contextmanager
def calls_of(owner: Any, name: str, observe: Callable[..., None]) -> Iterator[None]:
    """Calls `observe` with the arguments of each call of the owner's function, and then the function."""
    function = getattr(owner, name)

    def call(*args: Any, **kwargs: Any) -> Any:
        observe(*args, **kwargs)
        return function(*args, **kwargs)

    with mock.patch.object(owner, name, call):
        yield


@contextlib.contextmanager
def trace_log_payloads() -> Iterator[dict[str, str]]:
    """Yields a dict that collects the payloads of torch's structured log, by the kind of their record."""
    payloads: dict[str, str] = {}

    class Collector(logging.Handler):
        def emit(self, record: Any) -> None:
            if record.metadata and record.payload:
                kind = next(iter(record.metadata))
                payloads[record.metadata[kind]["name"] if kind == "artifact" else kind] = record.payload

    with mock.patch.object(logging.getLogger("torch.__trace"), "handlers", [Collector()]):
        yield payloads


@contextlib.contextmanager
def dynamo_state_restored() -> Iterator[None]:
    """Starts with an empty shape history, and afterwards restores it and Dynamo's counters.

    State that this torch doesn't have is passed over, so that it doesn't fail an unrelated check.
    """
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1" or getattr(
        find("torch._dynamo.config"), "disable", False
    ):
        raise Skip("torch.compile is disabled here")
    with contextlib.ExitStack() as stack:
        for module, name in _GLOBALS:
            with contextlib.suppress(AttributeError):
                stack.callback(setattr, find(module), name, find(f"{module}.{name}"))
        for path in _CONTAINERS:
            with contextlib.suppress(AttributeError):
                stack.callback(_refill, find(path), _copy_of(find(path)))
        with contextlib.suppress(AttributeError):
            stack.enter_context(mock.patch.object(find("torch._dynamo.pgo"), "_CODE_STATE", None))
        # Some checks provoke warnings, such as the one about the recompile limit.
        for handler in logging.getLogger("torch").handlers + logging.getLogger("torch._dynamo").handlers:
            stack.enter_context(mock.patch.object(handler, "level", logging.ERROR))
        stack.enter_context(torch.compiler.set_stance("default"))
        yield


def _copy_of(container: Any) -> Any:
    if not isinstance(container, dict):
        return list(container)
    return {key: copy.copy(v) if isinstance(v, dict | list) else v for key, v in container.items()}


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        dict.update(container, contents)  # A Counter's own `update` would add.
    else:
        container.extend(contents)
