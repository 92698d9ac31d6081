"""Finds the FX nodes that each Inductor kernel came from, forward and backward, with a cold or warm cache.

Inductor's own provenance has nothing for the backward pass, and after a cache hit it names the nodes of
whichever graph was compiled first. So each node gets its name as an annotation, which AOTAutograd passes on
to the backward graph. The names go into a comment above each call in the generated code, and into the cache's
key. Nothing else in the code changes.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import linecache
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch.fx import GraphModule, Node

from workbench.compat import patches
from workbench.compat.fx import graph_meta
from workbench.compat.runtime.dispatch import is_view

Push = Callable[[str, Sequence[str], bool], None]
"""Opens a range. It takes the callee's name, its FX nodes, and whether it is a generated CPU kernel."""

_KEY = "workbench_node"
_VERSION = 2
"""This is part of the cache's key. Raise it when the comments change."""
_COMMENT = "# FX nodes: "
_SETUP_CALLS = re.compile(
    r"get_\w*stream|empty_strided|reinterpret_tensor|alloc_from_pool|assert_|copy_\w*misaligned"
)
_KERNEL_SIZE = re.compile(r"\w+numel(_\w+)?")
_ZEROING = re.compile(r"(workspace|semaphores)_\w+\.zero_")
"""Clears a kernel's scratch memory, between the comment and the launch."""
_FINAL_REDUCTION = re.compile(r"(workspace_\d+)\[.*?\]\.view\(.*?\)(\.\w+)\(dim=0\)")
"""Follows the launch of a mix-order reduction, and reduces its partial results."""


def annotate(module: GraphModule) -> GraphModule:
    """Annotates each operation with its name, in place. A nested graph's nodes get the caller's name."""
    for node in module.graph.nodes:
        if node.op.startswith("call"):
            for member in (node, *_nested_nodes(node)):
                member.meta["custom"] = {**member.meta.get("custom", {}), _KEY: node.name}
    return module


def _nested_nodes(caller: Node) -> Iterator[Node]:
    for source in caller.all_input_nodes:
        if source.op == "get_attr" and len(source.users) == 1:
            body = graph_meta.attribute_of(source)
            for inner in body.modules() if isinstance(body, GraphModule) else ():
                yield from (
                    node for node in getattr(inner, "graph", body.graph).nodes if node.op.startswith("call")
                )


def name_of(node: Node) -> str | None:
    """Returns the name that `annotate` gave this node, or the node that it was derived from."""
    return (node.meta.get("custom") or {}).get(_KEY)


def origin_of(node: Node) -> str | None:
    """Works like `name_of`, but a node without an annotation takes that of its latest input.

    For example, a sum of gradients has none. As in eager mode, it belongs to the node of its last term.
    """
    for _ in range(16):
        if name_of(node) is not None or not node.all_input_nodes:
            break
        node = max(node.all_input_nodes)
    return name_of(node)


def names_in(module: GraphModule) -> list[str | None]:
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
    return [name_of(node) for graph in graphs for node in graph.nodes]


@contextlib.contextmanager
def commenting(modules: list[ModuleType]) -> Iterator[None]:
    """Makes Inductor comment the code of annotated graphs, and adds the modules it loads to `modules`."""

    def noting_modules(load: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
        def load_and_note(*args: Any, **kwargs: Any) -> ModuleType:
            modules.append(module := load(*args, **kwargs))
            return module

        return load_and_note

    with contextlib.ExitStack() as stack:
        load_inductor()  # This comes first, or a module would import the patched hook and keep it.
        stack.enter_context(patches.wrapped(patches.LOAD_GENERATED_CODE, noting_modules))
        stack.enter_context(patches.wrapped(patches.GRAPH_CACHE_KEY, _with_names_in_key))
        for target in patches.KERNEL_PROVENANCE:
            stack.enter_context(
                patches.replaced(target, functools.partial(_comment_in_hook, patches.original(target)))
            )
        stack.enter_context(patches.observed(patches.TRITON_KERNEL_COMMENT, _comment_if_unnamed))
        for target in patches.CALLS_WITHOUT_PROVENANCE:
            stack.enter_context(patches.observed(target, lambda call, wrapper: _comment(call, True)))
        yield


def _with_names_in_key(describe: Callable[..., None]) -> Callable[..., None]:
    def describe_with_names(self: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        describe(self, gm, *args, **kwargs)
        if isinstance(gm, GraphModule) and any(names := names_in(gm)):
            self.workbench_nodes = " ".join(map(str, [_VERSION, *names]))

    return describe_with_names


def load_inductor() -> None:
    """Imports the modules that `commenting` patches. That takes a second, so it is done only when needed."""
    for target in (patches.LOAD_GENERATED_CODE, *patches.KERNEL_PROVENANCE):
        importlib.import_module(target.module)


def _comment_in_hook(
    hook: Callable[..., Any], scheduled: Any, kernel_name: str, is_extern: bool = False
) -> Any:
    _comment(scheduled, is_extern)
    return hook(scheduled, kernel_name, is_extern=is_extern)


def _comment_if_unnamed(scheduling: Any, node_schedule: Any, kernel_name: str | None = None) -> None:
    """Inductor calls its hook only for a kernel whose name it passes. A mix-order reduction passes none."""
    if not kernel_name:
        _comment(node_schedule, False)


def _comment(scheduled: Any, is_extern: bool) -> None:
    from torch._inductor.virtualized import V

    if is_extern:
        origins = [scheduled.fx_node] if isinstance(scheduled.fx_node, Node) else list(scheduled.origins)
    else:
        leaves = (leaf for node in scheduled if not isinstance(node, type) for leaf in node.get_nodes())
        origins = [origin for leaf in leaves if leaf.node is not None for origin in leaf.node.origins]
    # A kernel names only the nodes that it is the first to compute, or most kernels would share nodes. A view
    # costs nothing. What a later kernel or the backward pass recomputes counts for the nodes that use it.
    named: set[Node] = vars(V.graph.wrapper_code).setdefault("workbench_named", set())
    computing = [node for node in origins if not _is_view(node)]
    first = [
        node for node in computing if node not in named and not _is_recomputed(node, V.graph.is_backward)
    ]
    named.update(first)
    names = _names(first, name_of) or _names(computing, name_of) or _names(origins, origin_of)
    if names and not V.graph.cpp_wrapper:
        V.graph.wrapper_code.writeline(_COMMENT + ", ".join(names))


def _is_view(node: Node) -> bool:
    return node.target is operator.getitem or is_view(node.target)


def _is_recomputed(node: Node, in_backward: bool) -> bool:
    return in_backward and node.meta.get("partitioner_tag") == "is_forward"


def _names(nodes: Iterable[Node], find: Callable[[Node], str | None]) -> list[str]:
    return sorted(set(filter(None, map(find, nodes))))


@contextlib.contextmanager
def with_call_ranges(modules: Iterable[ModuleType], push: Push, pop: Callable[[], None]) -> Iterator[None]:
    """Makes the generated modules put a range around each commented call. The kernels stay the same."""
    with contextlib.ExitStack() as stack:
        for module in dict.fromkeys(modules):
            vars(module).update(_workbench_push=push, _workbench_pop=pop)
            if "_workbench_code" not in vars(module):
                vars(module)["_workbench_code"] = _ranged_code(str(module.__file__))
            for function in _functions(module):
                code = function.__code__
                if ranged := vars(module)["_workbench_code"].get((code.co_name, code.co_firstlineno)):
                    stack.callback(setattr, function, "__code__", code)
                    function.__code__ = ranged
        yield


def _functions(module: ModuleType) -> set[FunctionType]:
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    values = (value for holder in (module, *classes) for value in vars(holder).values())
    return {
        value for value in values if isinstance(value, FunctionType) and value.__globals__ is vars(module)
    }


def commented_calls(file: str) -> dict[int, tuple[str, ...]]:
    """Maps the line of each commented call in the generated code to its FX nodes."""
    return _with_ranges(file)[1]


def _with_ranges(file: str) -> tuple[ast.Module, dict[int, tuple[str, ...]]]:
    lines = linecache.getlines(file)
    adder = _AddRanges(
        {n: line.strip() for n, line in enumerate(lines, 1) if line.lstrip().startswith(_COMMENT)}
    )
    return adder.visit(ast.parse("".join(lines))), adder.calls


def _ranged_code(file: str) -> dict[tuple[str, int], CodeType]:
    tree, calls = _with_ranges(file)
    pending, found = [compile(tree, file, "exec")] if calls else [], {}
    while pending:
        code = pending.pop()
        found[code.co_name, code.co_firstlineno] = code
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return found


class _AddRanges(ast.NodeTransformer):
    """Puts a push and a pop around the first call after each comment, passing over allocations and checks.

    The calls that clear a kernel's workspace before it, or reduce it afterwards, get that kernel's nodes too.
    """

    def __init__(self, comments: dict[int, str]) -> None:
        self._comments = sorted(comments.items(), reverse=True)
        self._nodes: tuple[str, ...] = ()
        self._awaits_launch = False
        self.calls: dict[int, tuple[str, ...]] = {}

    def visit_Assign(self, statement: ast.Assign | ast.Expr) -> Any:
        if not isinstance(statement.value, ast.Call) or _is_setup(statement, statement.value):
            return statement
        while self._comments and self._comments[-1][0] < statement.lineno:
            self._nodes = tuple(self._comments.pop()[1].removeprefix(_COMMENT).split(", "))
            self._awaits_launch = True
        callee = ast.unparse(statement.value.func)
        if self._nodes and (reduction := _FINAL_REDUCTION.match(ast.unparse(statement.value))):
            callee = reduction[1] + reduction[2]
        elif self._awaits_launch:
            self._awaits_launch = bool(_ZEROING.fullmatch(callee))
        else:
            self._nodes = ()
            return statement
        arguments = callee.removesuffix(".run"), self._nodes
        self.calls[statement.lineno] = self._nodes
        opening, closing = ast.parse(
            f"_workbench_push(*{arguments}, {callee.startswith('cpp_')})\n_workbench_pop()"
        ).body
        return [opening, statement, closing]

    visit_Expr = visit_Assign  # type: ignore[assignment]


def _is_setup(statement: ast.Assign | ast.Expr, call: ast.Call) -> bool:
    """Whether the call launches nothing: it allocates, checks, or computes a kernel's dynamic size."""
    is_size = isinstance(statement, ast.Assign) and _KERNEL_SIZE.fullmatch(ast.unparse(statement.targets[0]))
    return bool(is_size or _SETUP_CALLS.match(ast.unparse(call.func)))
