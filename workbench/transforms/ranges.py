"""Named ranges that Nsight (through NVTX) and torch.profiler both see."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from workbench.compat.runtime.profiling import cheap_range

TOKEN = "workbench#"


class Note(NamedTuple):
    name: str
    nodes: list[str]
    is_cpu_kernel: bool
    is_autograd_step: bool


@dataclass
class _Settings:
    notes: list[Note] | None = None
    names: Mapping[str, str] = field(default_factory=dict)
    nvtx: bool = True


_settings = _Settings()
_open: list[Any] = []


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[Any]:
    before = getattr(_settings, name)
    setattr(_settings, name, value)
    try:
        yield value
    finally:
        setattr(_settings, name, before)


def noting() -> contextlib.AbstractContextManager[list[Note]]:
    """Yields a list that collects the ranges. The profiler then sees each as `TOKEN` and its list index."""
    return _setting("notes", [])


def renaming(names: Mapping[str, str]) -> contextlib.AbstractContextManager[object]:
    """Renames nodes in ranges, for code that runs in place of an equal graph with other node names."""
    return _setting("names", names)


def without_nvtx() -> contextlib.AbstractContextManager[object]:
    return _setting("nvtx", False)


def renamed(node: str) -> str:
    return _settings.names.get(node, node)


class _Nvtx(NamedTuple):
    push: Callable[[str], object]
    pop: Callable[[], object]
    mark: Callable[[str], object]


@functools.cache
def _nvtx() -> _Nvtx:
    try:
        import nvtx
    except ImportError:
        if torch.version.cuda is None:
            return _Nvtx(lambda name: None, lambda: None, lambda name: None)
        return _Nvtx(torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop, torch.cuda.nvtx.mark)
    return _Nvtx(nvtx.push_range, nvtx.pop_range, nvtx.mark)


def _announce_nodes(name: str, nodes: list[str]) -> None:
    """Lists the nodes of the next range in a mark, unless its name has them. importers/nsight reads it."""
    if nodes != (name.split()[1:2] if name.startswith("node ") else []):
        _nvtx().mark(f"next range: nodes {','.join(nodes)}")


def _push(name: str, nodes: Sequence[str], is_cpu_kernel: bool, is_autograd_step: bool) -> None:
    if _settings.nvtx:
        if _settings.notes is None:
            _announce_nodes(name, list(map(renamed, nodes)))
        _nvtx().push(name)
    if (notes := _settings.notes) is None:
        _open.append(torch.profiler.record_function(name))
    else:
        _open.append(cheap_range(f"{TOKEN}{len(notes)}"))
        notes.append(Note(name, list(map(renamed, nodes)), is_cpu_kernel, is_autograd_step))
    _open[-1].__enter__()


def push(
    name: str, nodes: Sequence[str] = (), *, is_cpu_kernel: bool = False, is_autograd_step: bool = False
) -> None:
    """Opens a range inside another. If no range is open, as during a warm-up, it does nothing."""
    if _open:
        _push(name, nodes, is_cpu_kernel, is_autograd_step)


def push_call(callee: str, nodes: Sequence[str], is_cpu_kernel: bool) -> None:
    """Opens the range of a call in Inductor's generated code."""
    is_library_call = len(nodes) == 1 and "." in callee
    name = f"node {renamed(nodes[0])} ({callee})" if is_library_call else f"kernel {callee}"
    push(name, nodes, is_cpu_kernel=is_cpu_kernel)


def pop() -> None:
    if _open:
        _open.pop().__exit__(None, None, None)
        if _settings.nvtx:
            _nvtx().pop()


@contextlib.contextmanager
def named(name: str, nodes: Sequence[str] = (), *, outermost: bool = False) -> Iterator[int]:
    """Opens a range and yields its number. On exit, it also closes inner ranges that an error left open."""
    depth, number = len(_open), len(_settings.notes or ())
    if _open or outermost:
        _push(name, nodes, False, False)
    try:
        yield number
    finally:
        while len(_open) > depth:
            pop()
