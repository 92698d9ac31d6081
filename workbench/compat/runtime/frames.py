"""Finds the module, and the line of the user's code, that a running Python frame belongs to."""

from __future__ import annotations

import bisect
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch.fx import GraphModule, Node

from workbench.compat.fx import graph_meta
from workbench.compat.inductor import provenance
from workbench.compat.runtime.modules import plain_path
from workbench.diagnostics.source_lines import is_machinery

_MODULE_CALL = torch.nn.Module._call_impl.__code__


class Place(NamedTuple):
    module: str | None = None
    file: str | None = None
    line: int | None = None


NOWHERE = Place()
_ByLine = Callable[[int], Place]


class _Code(NamedTuple):
    code: CodeType
    """The code is kept alive, so that no other object gets its id."""
    has_lines: bool
    generated: _ByLine | None


def place_of(node: Node) -> Place:
    stack = graph_meta.source_stack(node)
    return Place(graph_meta.module_path(node), *((stack[-1].file, stack[-1].line) if stack else ()))


def caller_of(frame: FrameType) -> FrameType | None:
    """Returns the calling frame. For a module's ``forward``, that is the caller of ``_call_impl``."""
    caller = frame.f_back
    is_forward = caller is not None and caller.f_code is _MODULE_CALL and frame.f_code.co_name == "forward"
    return caller.f_back if caller and is_forward else caller


class Locator:
    """Finds the `Place` of a frame.

    A line of generated code gets the place of the node that it came from. For Inductor's code, that node is
    looked up in `graphs`. With `for_a_job`, generated code whose node is unknown gets the line that called
    it, and an outermost module without weights, such as a loss, is named after its class.
    """

    def __init__(self, graphs: Sequence[GraphModule] = (), *, for_a_job: bool = False) -> None:
        self._graphs, self._is_for_a_job = graphs, for_a_job
        self._codes: dict[int, _Code] = {}
        """The keys are ids, because the code of two different graphs is equal if their operations are."""
        self._paths: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()
        self.roots: list[torch.nn.Module] = []
        """The outermost modules that have been seen so far."""

    def place(self, frame: FrameType | None) -> Place:
        file, line, modules = None, None, []
        while frame is not None:
            code = frame.f_code
            if code is _MODULE_CALL:
                if (module := frame.f_locals["self"]) in self._paths:
                    break
                modules.append(module)
            elif file is None and self.has_lines(frame):
                if (by_line := self._codes[id(code)].generated) is None:
                    file, line = code.co_filename, frame.f_lineno
                elif (place := by_line(frame.f_lineno)).file or not self._is_for_a_job:
                    return place
            frame = frame.f_back
        else:
            module = None
        if modules:
            self._name(modules[-1], None if module is None else self._paths[module])
        path = next((self._paths[m] for m in (*modules, module) if m is not None and m in self._paths), None)
        # A layer from torch contains no user code, so the line comes from a caller further out.
        while file is None and frame is not None:
            if self.has_lines(frame) and self._codes[id(frame.f_code)].generated is None:
                file, line = frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back
        return Place(path or None, file, line)

    def _name(self, module: torch.nn.Module, holder: str | None) -> None:
        if holder is None:
            self.roots.append(module)
            if self._is_for_a_job and next(module.parameters(), None) is None:
                self._paths[module] = type(module).__name__
        for path, inner in module.named_modules():
            self._paths.setdefault(inner, holder or plain_path(path))

    def has_lines(self, frame: FrameType) -> bool:
        """Whether the frame's code is the user's, or generated from it."""
        if (key := id(code := frame.f_code)) not in self._codes:
            self._codes[key] = _Code(code, not is_machinery(code.co_filename), self._lines_of(frame))
        return self._codes[key].has_lines

    def _lines_of(self, frame: FrameType) -> _ByLine | None:
        file, package = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if file.startswith(("<eval_with_key>", "fx_")) and isinstance(
            graph := frame.f_locals.get("self"), GraphModule
        ):
            nodes = list(graph.graph.nodes)
            first = frame.f_code.co_firstlineno
            places = {
                first + line: place_of(nodes[n])
                for line, n in (graph._lineno_map or {}).items()
                if n is not None
            }
            return lambda line: places.get(line, NOWHERE)
        if package.startswith("torch._inductor.runtime.compile_tasks."):
            return self._lines_of_inductor(provenance.commented_calls(file))
        return (
            (lambda line: NOWHERE) if file.startswith("thunder.") or package.startswith("thunder") else None
        )

    def _lines_of_inductor(self, calls: dict[int, tuple[str, ...]]) -> _ByLine:
        """A line gets the place of the next call, as a buffer is allocated just before it is filled."""
        named = {name for names in calls.values() for name in names}
        fitting = [graph for graph in self._graphs if named <= {node.name for node in graph.graph.nodes}]
        lines, places = sorted(calls), []
        for line in lines:
            found = {
                _first_place(node for node in g.graph.nodes if node.name in calls[line]) for g in fitting
            }
            places.append(found.pop() if len(found) == 1 else NOWHERE)
        return lambda line: [*places, NOWHERE][bisect.bisect_left(lines, line)]


def _first_place(nodes: Iterable[Node]) -> Place:
    return next(map(place_of, nodes), NOWHERE)
