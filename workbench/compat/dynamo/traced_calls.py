"""Lets a function rewrite its own part of the graph, whoever compiles it and with whatever backend.

Dynamo traces the function as usual, so guards, side effects and dynamic sizes are its own. `comptime` tells
which nodes the call has added, and a graph finalizer rewrites them just before the backend gets the graph.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._dynamo.comptime import comptime
from torch.fx import GraphModule, Node

from workbench.compat.dynamo import tracing

Rewrite = Callable[[GraphModule], None]
_OWN_FRAME = re.compile(rf' *File "{re.escape(__file__)}", .*\n(?: {{4}}.*\n?)*')
_numbers = itertools.count()


def rewriting_forward(
    actual: Callable[..., Any],
    applies: Callable[[Any], bool],
    eager: Callable[..., Any],
    prepare: Callable[[list[Node]], Rewrite],
) -> Callable[..., Any]:
    """Returns a function to bind as a module's `forward`. It is `actual`, unless ``applies(module)``.

    Then it calls `eager`, or if Dynamo is tracing, `actual` with its graph rewritten. `prepare` gets the
    nodes of each traced call, and returns what to do to the finished graph. In such a call, a graph break is
    an error and logging is skipped.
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
        for node in nodes:
            node.meta["stack_trace"] = _OWN_FRAME.sub("", node.meta.get("stack_trace") or "")
        _output_graph(context).add_graph_finalizer(prepare(nodes))

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not applies(self):
            return actual(self, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            return eager(*args, **kwargs)
        with torch._dynamo.error_on_graph_break(True):
            comptime(begin)
            result = actual(self, *args, **kwargs)
            comptime(end)
        return result

    own = _with_own_code(forward)
    vars(own)["__wrapped__"] = actual
    return own


def _output_graph(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output


def _with_own_code(fn: Any) -> Callable[..., Any]:
    """Copies a nested function, with a code object and a numbered name of its own.

    Dynamo's guards tell functions apart by their code. Its cache, its recompile limit and its history of
    sizes belong to the code too.
    """
    code = fn.__code__.replace(co_name=f"{fn.__name__}_{next(_numbers)}")
    return types.FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)


def module_calls(node: Node, names: Mapping[int, str]) -> list[tuple[str, str]]:
    """Lists the calls that the node ran in, outermost first, of the modules whose ids are in `names`.

    Each is the module's name, and a key that tells its calls apart. Unlike the path that Dynamo records, the
    name doesn't depend on the variable through which the traced code reached the module.
    """
    ids = {key: key.partition("@")[0] for key in node.meta.get("nn_module_stack") or {}}
    return [(names[int(n)], key) for key, n in ids.items() if n.isdecimal() and int(n) in names]
