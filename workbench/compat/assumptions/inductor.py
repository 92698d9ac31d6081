"""What ``compat/inductor`` assumes about the backend registry, Inductor's caches and its generated code."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from workbench.compat.assumptions.compiling import calls_of, compiling, trace_log_payloads, with_graph
from workbench.compat.assumptions.registry import (
    assumption,
    expect,
    expect_accepts,
    expect_attributes,
    expect_equal,
    expect_parameters,
    find,
)

_INDUCTOR = "the Inductor backends"
_KERNEL_NODES = "the nodes and source lines of Inductor's kernels"
_HOOK = "set_kernel_post_grad_provenance_tracing"
# With these, a graph that only calls ATen kernels compiles quickly and starts no worker processes.
_QUICK = {
    "use_joint_graph_passes": False,
    "compile_threads": 1,
    "pattern_matcher": False,
    "fx_graph_cache": False,
}


def _product(x: Any) -> Any:
    return x @ x


def _annotate(graph: Any) -> None:
    for node in graph.graph.nodes:
        if node.op.startswith("call"):
            node.meta["custom"] = {"check": node.name}


@contextlib.contextmanager
def _temporary_cache() -> Iterator[None]:
    """Keeps generated code out of Inductor's cache, both on disk and in memory."""
    cache = find("torch._inductor.codecache.PyCodeCache")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=folder))
        for name in ("modules", "modules_no_attr", "linemaps"):
            if hasattr(cache, name):
                stack.enter_context(mock.patch.object(cache, name, type(getattr(cache, name))()))
        config = find("torch._inductor.config")
        stack.enter_context(config.patch({key: v for key, v in _QUICK.items() if hasattr(config, key)}))
        # Finding the processor's vector instructions builds test programs, and the answer is kept for good.
        stack.enter_context(
            mock.patch.object(find("torch._inductor.cpu_vec_isa"), "valid_vec_isa_list", list)
        )
        try:
            yield
        finally:
            for name in [name for name in sys.modules if name.startswith("torch._inductor.runtime.")]:
                if str(getattr(sys.modules[name], "__file__", "")).startswith(folder):
                    del sys.modules[name]


@assumption("choosing backends by name")
def backends_can_be_listed_and_looked_up() -> None:
    names = torch.compiler.list_backends(exclude_tags=())
    for name in ("eager", "aot_eager", "inductor"):
        expect(name in names, f"{name} isn't listed")
        expect(callable(find("torch._dynamo.lookup_backend")(name)), f"{name} can't be called")


@assumption(_INDUCTOR)
def modes_can_be_listed_and_applied() -> None:
    modes = find("torch._inductor.list_mode_options")()
    expect(modes["reduce-overhead"].get("triton.cudagraphs"), "reduce-overhead doesn't set triton.cudagraphs")
    backend = find("torch._TorchCompileInductorWrapper")("reduce-overhead", None, None)
    expect_accepts(backend.__call__, "graph", "inputs")


@assumption("saying what Inductor lacks on this machine")
def compilers_can_be_probed() -> None:
    expect_accepts(find("torch.utils._triton.has_triton"))
    expect_accepts(find("torch._inductor.cpp_builder.get_cpp_compiler"))
    expect_attributes(find("torch._inductor.exc"), "InvalidCxxCompiler")
    names = find("torch._inductor.config").cpp.cxx
    expect(isinstance(names, tuple | list), f"config.cpp.cxx is {names!r}, not a sequence of names")


@assumption("preparing Inductor in the background")
def cpp_kernels_can_be_loaded_ahead() -> None:
    find("torch.utils._filelock")
    cache = find("torch._inductor.codecache.CppPythonBindingsCodeCache")
    expect_accepts(cache.load_pybinding_async, ["float*"], "source")


@assumption("backends that call torch.compile themselves")
def dynamo_keeps_the_original_forward_from_src() -> None:
    original = find("torch._dynamo.convert_frame.original_forward_from_src")
    expect(original is find("torch.fx.graph_module._forward_from_src"), "it isn't FX's own function")


@assumption("the nodes of operators in traces of AOTAutograd's backends")
def boxed_function_gets_one_list() -> None:
    received = []

    def compiler(graph: Any, example_inputs: Any) -> Any:
        def boxed(inputs: Any) -> Any:
            received.append(type(inputs))
            return graph(*inputs)

        vars(boxed)["_boxed_call"] = True
        return boxed

    aot_eager = find("torch._dynamo.lookup_backend")("aot_eager")

    def backend(graph: Any, example_inputs: Any) -> Any:
        return aot_eager(graph, example_inputs, fw_compiler=compiler, bw_compiler=compiler)

    with compiling(_product, backend) as compiled:
        compiled.call(torch.ones(2, 2))
    expect_equal("the type of the argument", received, [list])


@assumption(_KERNEL_NODES)
def annotations_reach_the_backward_graph() -> None:
    graphs = []

    def compiler(graph: Any, example_inputs: Any) -> Any:
        graphs.append(graph)
        return graph.forward

    def backend(graph: Any, example_inputs: Any) -> Any:
        _annotate(graph)
        return find("torch._dynamo.backends.common.aot_autograd")(fw_compiler=compiler)(graph, example_inputs)

    with compiling(lambda x: x.sin(), backend) as compiled:
        compiled.call(torch.ones(2, requires_grad=True)).sum().backward()
    expect_equal("the number of graphs", len(graphs), 2)
    for graph, tag in zip(graphs, ("is_forward", "is_backward"), strict=True):
        last = [node for node in graph.graph.nodes if node.op == "call_function"][-1]
        expect_equal(f"the annotation of {last.name}", last.meta.get("custom"), {"check": "sin"})
        expect_equal(f"the partitioner_tag of {last.name}", last.meta.get("partitioner_tag"), tag)


@assumption(_KERNEL_NODES)
def provenance_hook_can_comment_generated_code() -> None:
    debug, modules = find("torch._inductor.debug"), []
    cache, virtualized = find("torch._inductor.codecache.PyCodeCache"), find("torch._inductor.virtualized.V")
    load = cache.load_by_key_path

    def comment(scheduled: Any, kernel_name: str, is_extern: bool = False) -> None:
        expect_attributes(virtualized.graph, "is_backward", "cpp_wrapper")
        expect_attributes(scheduled, "origins")
        virtualized.graph.wrapper_code.writeline(f"# from {scheduled.fx_node.meta['custom']['check']}")

    def load_and_note(*args: Any, **kwargs: Any) -> Any:
        modules.append(load(*args, **kwargs))
        return modules[-1]

    def backend(graph: Any, example_inputs: Any) -> Any:
        _annotate(graph)
        return find("torch._inductor.compile_fx.compile_fx")(graph, example_inputs)

    # These bind the hook when they are imported, and must not keep the replacement.
    find("torch._inductor.codegen.cpp"), find("torch._inductor.codegen.triton")
    with (
        _temporary_cache(),
        compiling(_product, backend) as compiled,
        calls_of(debug, _HOOK, comment),
        mock.patch.object(cache, "load_by_key_path", load_and_note),
        trace_log_payloads() as payloads,
    ):
        compiled.call(torch.ones(2, 2))
        expect(modules, "the generated code wasn't loaded through PyCodeCache.load_by_key_path")
        name, source = modules[-1].__name__, Path(modules[-1].__file__).read_text()
    expect(name.startswith("torch._inductor.runtime.compile_tasks."), f"the generated module is named {name}")
    expect("extern_kernels.mm(" in source.partition("# from matmul")[2], "the comment isn't above the call")
    expect("# from matmul" in payloads.get("inductor_output_code", ""), "inductor_output_code wasn't logged")


@assumption(_KERNEL_NODES)
def fused_kernels_call_the_provenance_hook() -> None:
    hook = find(f"torch._inductor.debug.{_HOOK}")
    expect_accepts(hook, "nodes", "name", is_extern=False)
    expect_attributes(find("torch._inductor.scheduler.BaseSchedulerNode"), "get_nodes")
    # Generating such a kernel needs a compiler or a GPU, so this only reads the source.
    for name in ("cpp", "triton"):
        module = find(f"torch._inductor.codegen.{name}")
        expect(f"{_HOOK}(" in inspect.getsource(module), f"{module.__name__} doesn't call {_HOOK}")


@assumption(_KERNEL_NODES)
def mix_order_reductions_are_commented_without_a_name() -> None:
    comment = find("torch._inductor.codegen.triton.TritonScheduling").codegen_comment
    expect_parameters(comment, "self", "node_schedule", "kernel_name")
    # Generating such a kernel needs a GPU, so this only reads the source.
    source = inspect.getsource(
        find("torch._inductor.codegen.simd.SIMDScheduling")._codegen_mix_order_reduction
    )
    expect("self.codegen_comment(" in source, "a mix-order reduction no longer calls codegen_comment")
    expect(".{opname}(dim=0)" in source, "its partial results are reduced by another expression")


@assumption(_KERNEL_NODES)
def extra_attribute_changes_the_cache_key() -> None:
    codecache = find("torch._inductor.codecache")
    expect_parameters(codecache.FxGraphHashDetails.__init__, "self", "gm")

    def examine(graph: Any) -> None:
        details = codecache.FxGraphHashDetails(None, [], {}, [])
        before = codecache.FxGraphCachePickler(graph).get_hash(details)
        details.extra = "names"
        expect(codecache.FxGraphCachePickler(graph).get_hash(details) != before, "the key stayed the same")

    with _temporary_cache():
        with_graph(_product, (torch.ones(2, 2),), examine)


@assumption("reporting cache hits, and graphs that ran without CUDA graphs")
def counters_keep_their_names() -> None:
    counters = find("torch._dynamo.utils.counters")
    expect(isinstance(counters.default_factory()["absent"], int), "a counter doesn't start as a number")
    for module, name in (("codecache", "fxgraph_cache_hit"), ("cudagraph_utils", "cudagraph_skips")):
        source = inspect.getsource(find(f"torch._inductor.{module}"))
        expect(f'counters["inductor"]["{name}"]' in source, f"{module} no longer counts {name}")
