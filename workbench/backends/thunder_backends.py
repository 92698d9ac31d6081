"""The backends that use lightning-thunder, and access to the traces of what Thunder has compiled."""

from __future__ import annotations

import ast
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from workbench.backends.backend import Backend, Script
from workbench.backends.composite import Choice, Composite, compose
from workbench.compat.dynamo.tracing import Compiler, without_lazy_graphs
from workbench.compat.fx import checkpoints, graph_meta
from workbench.compat.inductor import compilers
from workbench.compat.thunder import api as thunder_api
from workbench.compat.thunder import loader as thunder_import
from workbench.compat.thunder import symbol_ranges
from workbench.compat.thunder.cuda_graphs import CudaGraphTransforms
from workbench.record.schema import Finding
from workbench.split.fx_subgraph import operations
from workbench.split.strategies import target_name
from workbench.transforms import ranges

_ALL_FALL_BACK = "thunderfx-checkpoint-fallback"
_WITH_CUDA_GRAPHS = "thunder-cudagraph"
_WITHOUT_COMPILE = (
    "executors=[e for e in thunder.get_default_executors() if not e.name.startswith('torchcompile')]"
)
_JIT_OPTIONS: dict[str, tuple[Callable[[], dict[str, Any]], str]] = {
    "thunder": (dict, ""),
    "thunder-no-compile": (
        lambda: {"executors": thunder_api.executors_without_torch_compile()},
        _WITHOUT_COMPILE,
    ),
}


def names() -> list[str]:
    return [*_JIT_OPTIONS, _WITH_CUDA_GRAPHS, "thunderfx", _ALL_FALL_BACK]


def create(name: str) -> Backend:
    if name == _ALL_FALL_BACK:
        return Backend(_falling_back(_thunderfx, checkpoints.regions_of), _start)
    if name == "thunderfx":
        script = Script("thunder.dynamo.ThunderCompiler()", _loader_source())
        return Backend(
            _falling_back(_thunderfx, _unsupported_regions), _start, remarks=_remarks, script=script
        )
    if name == _WITH_CUDA_GRAPHS:
        transforms = CudaGraphTransforms()
        backend = _jit_backend(
            lambda module: thunder_api.load().jit(module, transforms=[transforms.new()]),
            "transforms=[CUDAGraphTransform()]",
        )
        return dataclasses.replace(
            backend, start=_start_on_cuda, cuda_graphs=True, release=transforms.release
        )
    options, options_text = _JIT_OPTIONS[name]
    return _jit_backend(lambda module: thunder_api.load().jit(module, **options()), options_text)


def from_users_jit(jit: Callable[..., Any]) -> Backend | None:
    """The backend for ``thunder.jit`` or a partial of it; None for any other function."""
    if not thunder_api.is_jit(getattr(jit, "func", jit)):
        return None
    return _jit_backend(jit, _options_text(getattr(jit, "keywords", {})))


def _jit_backend(jit: Callable[..., Any], options_text: str | None) -> Backend:
    def compile(module: GraphModule, example_inputs: Sequence[Any]) -> Any:
        return jit(thunder_api.for_jit(module))

    return Backend(
        _falling_back(compile, _unsupported_regions),
        _start,
        remarks=_remarks,
        script=None if options_text is None else _jit_script(options_text),
    )


def _thunderfx(module: GraphModule, example_inputs: Sequence[Any]) -> Any:
    with without_lazy_graphs():
        return thunder_api.load().dynamo.ThunderCompiler()(graph_meta.copy_graph(module), example_inputs)


def _start(device: torch.device) -> None:
    thunder_api.load()


def _start_on_cuda(device: torch.device) -> None:
    thunder_api.load()
    compilers.require_cuda(device)


def _unsupported_regions(module: GraphModule) -> list[Node]:
    return [region for region in checkpoints.regions_of(module) if thunder_api.region_obstacle(region)]


def _falling_back(compiler: Compiler, regions_for_inductor: Callable[[GraphModule], list[Node]]) -> Compiler:
    """Wraps `compiler` so that some nested graphs go to Inductor instead.

    Each of them goes as a whole, because a checkpointed region that is split no longer recomputes anything.
    """

    def compile(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        nodes = operations(module)
        nested = [*regions_for_inductor(module), *filter(thunder_api.is_unreadable_function, nodes)]
        elsewhere = {
            *nested,
            *(item for node in nested for item in node.users if item.target is operator.getitem),
        }
        ours: Choice = ("thunder", compiler)
        theirs: Choice = ("inductor", compilers.inductor("default"))
        return compose(
            module, example_inputs, {node.name: theirs if node in elsewhere else ours for node in nodes}
        )

    return compile


def _remarks(module: GraphModule) -> Iterator[Finding]:
    for node in operations(module):
        if thunder_api.is_unreadable_function(node):
            message = (
                "Under Thunder, a custom autograd function falls back to Inductor, "
                "because this version of torch is too new for Thunder."
            )
            yield Finding("function-fallback", "warning", message, None, *_place(node))
        elif checkpoints.is_region(node) and (obstacle := thunder_api.region_obstacle(node)):
            culprit, reason = obstacle
            message = (
                "Under Thunder, a whole checkpointed region falls back to Inductor, "
                f"because it calls {target_name(culprit)}: {reason}."
            )
            fix = "Move that operation out of the region, to keep the rest in Thunder."
            yield Finding("checkpoint-fallback", "warning", message, fix, *_place(culprit))


def _place(node: Node) -> tuple[str | None, int | None]:
    return next(((frame.file, frame.line) for frame in reversed(graph_meta.source_stack(node))), (None, None))


def _jitted_parts(compiled: object) -> Iterator[Any]:
    if thunder_api.is_jitted(compiled):
        yield compiled
    elif isinstance(compiled, Composite | GraphModule):
        for part in compiled.parts() if isinstance(compiled, Composite) else compiled.children():
            yield from _jitted_parts(part)


def traces_of(compiled: object) -> str | None:
    """Thunder's traces for every part of `compiled` that Thunder made and has run."""
    return "\n\n".join(map(thunder_api.traces_text, _jitted_parts(compiled))) or None


def with_symbol_ranges(compiled: Any) -> Any:
    """Puts a profiler range around each Thunder symbol. Code without any is returned unchanged."""
    if thunder_api.is_jitted(compiled):
        return symbol_ranges.with_symbol_ranges(compiled, ranges.push, ranges.pop)
    if not any(True for _ in _jitted_parts(compiled)):
        return compiled
    if isinstance(compiled, Composite):
        return compiled.adapted(functools.cache(with_symbol_ranges))
    ranged = graph_meta.copy_graph(compiled)
    for name, child in compiled.named_children():
        setattr(ranged, name, with_symbol_ranges(child))
    return ranged


def _loader_source() -> str:
    loader = inspect.getsource(thunder_import.load_thunder)
    lazy = "torch._dynamo.config.use_lazy_graph_module = False  # Thunder fails on lazy graph modules"
    imports = "from collections.abc import Callable\nfrom types import ModuleType"
    return f"{imports}\n\n\n{loader}\n\nthunder = load_thunder()\n{lazy}\n"


def _jit_script(options_text: str) -> Script:
    imports = (
        "from thunder.transforms.cudagraph import CUDAGraphTransform\n" if "CUDAGraph" in options_text else ""
    )
    definition = (
        "def thunder_backend(gm, example_inputs):\n"
        "    thunder.dynamo.utils.checkpoint_converter(gm, gm)\n"
        "    type(gm).__call__ = torch.nn.Module.__call__  # Thunder hangs in FX's error handler\n"
        f"    return thunder.jit({', '.join(filter(None, ['gm', options_text]))})\n"
    )
    return Script("thunder_backend", f"{_loader_source()}{imports}\n\n{definition}")


def _options_text(options: Mapping[str, Any]) -> str | None:
    """Writes keyword arguments as source text. Returns None unless all are plain values or executors."""
    plain = dict(options)
    if plain.get("executors"):
        plain["executors"] = [getattr(executor, "name", executor) for executor in plain["executors"]]
    try:
        ast.literal_eval(repr(plain))
    except (SyntaxError, ValueError):
        return None
    return ", ".join(f"{name}={value!r}" for name, value in plain.items())
