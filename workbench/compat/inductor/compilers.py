"""Dynamo's registry of backends, and what Inductor needs and reports."""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch
import torch._dynamo
import torch._inductor
from torch._dynamo import convert_frame
from torch._dynamo.utils import counters
from torch.fx import GraphModule

from workbench.compat import patches
from workbench.errors import UnavailableError


def registered_names() -> list[str]:
    return torch.compiler.list_backends(exclude_tags=())


def registered(name: str) -> Callable[..., Any]:
    return torch._dynamo.lookup_backend(name)


def is_torchs_own(name: str) -> bool:
    """Whether a new process has this backend too, without any code of the user's."""
    function = getattr(backend := registered(name), "func", backend)
    return str(getattr(function, "__module__", "")).startswith("torch.")


def register(name: str, backend: Callable[..., Any]) -> None:
    if name not in registered_names():
        torch._dynamo.register_backend(backend, name=name)


def inductor_modes() -> dict[str, bool]:
    """Maps each mode other than the default to whether it uses CUDA graphs."""
    modes = torch._inductor.list_mode_options()
    return {mode: bool(flags.get("triton.cudagraphs")) for mode, flags in modes.items() if mode != "default"}


def inductor(mode: str) -> Callable[..., Any]:
    """Returns the same backend that ``torch.compile(mode=mode)`` uses."""
    return torch._TorchCompileInductorWrapper(mode, None, None)


def uses_cuda_graphs(compiler: Callable[..., Any]) -> bool:
    """Takes the backend that ``torch.compile`` has made of its arguments."""
    backend = torch._dynamo.eval_frame.innermost_backend(compiler)
    if isinstance(backend, torch._TorchCompileInductorWrapper):
        return bool(backend.config.get("triton.cudagraphs"))
    return getattr(backend, "compiler_name", None) == "cudagraphs"


def frozen_constants(modules: Iterable[ModuleType]) -> list[torch.Tensor]:
    """The weights that freezing has put into generated modules, which may be folded or packed copies."""
    named = (item for module in dict.fromkeys(modules) for item in vars(module).items())
    return [v for name, v in named if name.startswith("_frozen_param") and isinstance(v, torch.Tensor)]


def constant_bytes(constant: torch.Tensor) -> int:
    """A weight that is packed for oneDNN has no storage to ask."""
    return int(torch.ops.mkldnn._nbytes(constant) if constant.is_mkldnn else constant.nbytes)


def what_inductor_lacks(device: torch.device) -> str | None:
    if device.type == "cuda":
        from torch.utils._triton import has_triton

        return None if has_triton() else "Inductor needs Triton on a GPU, and found none that works here."
    from torch._inductor import config, cpp_builder, exc

    try:
        cpp_builder.get_cpp_compiler()
    except (exc.InvalidCxxCompiler, OSError, RuntimeError):
        tried = ", ".join(name for name in config.cpp.cxx if name)
        return (
            f"Inductor needs a C++ compiler on the CPU, and found none (it tried {tried}). "
            "Install g++ or clang++, or set CXX to the compiler's path."
        )
    return None


def inductor_warmup() -> Callable[[], None]:
    """Returns a function that probes the CPU and precompiles Inductor's headers. It imports nothing."""
    import torch.utils._filelock
    import torch.utils.cpp_extension  # noqa: F401
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    def prepare() -> None:
        # The kernel itself would be built only if somebody asked for the result.
        CppPythonBindingsCodeCache.load_pybinding_async(["float*"], 'extern "C" void kernel(float*) {}')

    return prepare


def wait_for_compile_workers() -> None:
    """Until its pool of processes is ready, Inductor compiles Triton kernels one after another."""
    from torch._inductor.async_compile import AsyncCompile

    with contextlib.suppress(concurrent.futures.TimeoutError):  # Inductor then goes on without the pool.
        AsyncCompile.wait_pool_ready()


def require_cuda(device: torch.device) -> None:
    if device.type != "cuda":
        where = f"the step runs on {device}" if torch.cuda.is_available() else "this machine has none"
        raise UnavailableError(f"CUDA graphs need a GPU, and {where}.")


def call_outside_dynamo(function: Callable[[GraphModule], Any], module: GraphModule) -> Any:
    """Calls ``function(module)`` in such a way that `function` can be ``torch.compile``.

    While Dynamo traces, it marks all new FX code as skipped. Without this, the module would run eagerly.
    """
    with patches.replaced(patches.FX_FORWARD_FROM_SOURCE, convert_frame.original_forward_from_src):
        module.recompile()
        return function(module)


def taking_a_list(fn: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Tells AOTAutograd to pass the inputs as one list, which `fn` may empty to free them."""

    def boxed(inputs: list[Any]) -> Any:
        return fn(inputs)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def cache_hits() -> int:
    """Returns how many graphs Inductor has loaded from its cache on disk in this process."""
    return counters["inductor"]["fxgraph_cache_hit"]


def cuda_graph_refusals() -> int:
    return counters["inductor"]["cudagraph_skips"]


def underlying_error(error: BaseException) -> BaseException:
    """Returns the backend's own exception, without the wrappers that Dynamo and Inductor put around it."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error
