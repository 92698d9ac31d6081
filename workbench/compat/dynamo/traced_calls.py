"""Lets a function rewrite its own part of the graph, whoever compiles it and with whatever backend.

Dynamo traces the function as usual, so guards, side effects and dynamic sizes are its own. `comptime` tells
which nodes the call has added, and a graph finalizer rewrites them just before the backend gets the graph.
"""

from __future__ import annotations

import contextlib
import itertools
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch.fx import GraphModule, Node

from workbench.compat.dynamo import tracing

Rewrite = Callable[[GraphModule], None]
_numbers = itertools.count()


def rewriting(fn: Callable[..., Any], prepare: Callable[[list[Node]], Rewrite]) -> Callable[..., Any]:
    """Wraps `fn`, for calls that Dynamo traces. A graph break inside it is an error, and logging is skipped.

    `prepare` gets the nodes of each traced call, and returns what to do to the finished graph.
    """
    earlier: set[Node] = set()
    settings = contextlib.ExitStack()

    def begin(context: Any) -> None:
        settings.callback(earlier.clear)
        settings.enter_context(tracing.ignoring_loggers())
        _output_graph(context).add_cleanup_hook(settings.close)
        earlier.update(context.graph().nodes)

    def end(context: Any) -> None:
        nodes = [node for node in context.graph().nodes if node not in earlier and node.op.startswith("call")]
        settings.close()
        _output_graph(context).add_graph_finalizer(prepare(nodes))

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.error_on_graph_break(True):
            comptime(begin)
            result = fn(*args, **kwargs)
            comptime(end)
        return result

    return with_own_code(call, "traced_call")


def _output_graph(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def with_own_code(fn: Any, name: str) -> Callable[..., Any]:
    """Copies a nested function, with a code object and a numbered name of its own.

    Dynamo's guards tell functions apart by their code. Its cache, its recompile limit and its history of
    sizes belong to the code too.
    """
    code = fn.__code__.replace(co_name=f"{name}_{next(_numbers)}")
    return types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)


def module_calls(node: Node, names: Mapping[int, str]) -> list[tuple[str, str]]:
    """Lists the calls that the node ran in, outermost first, of the modules whose ids are in `names`.

    Each is the module's name, and a key that tells its calls apart. Unlike the path that Dynamo records, the
    name doesn't depend on the variable through which the traced code reached the module.
    """
    ids = {key: key.partition("@")[0] for key in node.meta.get("nn_module_stack") or {}}
    return [(names[int(n)], key) for key, n in ids.items() if n.isdecimal() and int(n) in names]
