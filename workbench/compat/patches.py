"""Lists everything that the workbench patches in torch, and applies and undoes those patches.

>>> with patches.wrapped(patches.RUN_BACKWARD, lambda run: log_calls_of(run)):
...     loss.backward()

Several patches of one target wrap each other. They may end in any order, for example on two threads. When the
last one ends, the target has torch's own value again. `scope` undoes patches that an interrupt left in force.

Only `thunder/loader.py` patches torch by itself, because its source is copied into repro scripts.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

TARGETS: list[Target] = []
_INHERITED = object()


@dataclass(frozen=True, eq=False)
class Target:
    """An attribute in torch that is patched. `path` is its name within the module, as in ``Class.method``."""

    module: str
    path: str
    feature: str
    """What users lose if a release of torch no longer has the attribute."""
    is_optional: bool = False
    """Whether some supported releases or builds lack the attribute, and then need no patch."""

    is_inherited: bool = False
    """Whether the class gets the attribute from a base in C++, so that undoing the patch deletes it."""

    def __post_init__(self) -> None:
        TARGETS.append(self)

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    @functools.cached_property
    def owner(self) -> Any:
        return functools.reduce(getattr, self.path.split(".")[:-1], importlib.import_module(self.module))

    @functools.cached_property
    def name(self) -> str:
        return self.path.rpartition(".")[2]


_CAPTURE = "capturing graphs"
_KERNEL_NODES = "the nodes and source lines of Inductor's kernels"
_WATCHING = "watching a job with capture"
_PLANS = "checkpoint plans"
_AFTER_DESTROY = "capturing a script that destroys its process group"
_GPU_ESTIMATES = "estimates for a GPU"
_PROVENANCE_HOOK = "set_kernel_post_grad_provenance_tracing"

FRAME_CALLBACK = Target("torch._dynamo.eval_frame", "_callback_from_stance", _CAPTURE)
SHAPE_HISTORY = Target("torch._dynamo.pgo", "_CODE_STATE", _CAPTURE)
MODULE_CALL = Target("torch.nn", "Module._call_impl", _WATCHING)
CONVERT_FRAME = Target("torch._dynamo.convert_frame", "CatchErrorsWrapper.__call__", _WATCHING)
CALL_BACKEND = Target("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", _WATCHING)
RANGE_ENTER = Target("torch.autograd.profiler", "record_function.__enter__", _WATCHING)
RANGE_EXIT = Target("torch.autograd.profiler", "record_function.__exit__", _WATCHING)
PREPARE_PROFILER = Target("torch.autograd.profiler", "_prepare_profiler", _WATCHING)
ENABLE_PROFILER = Target("torch.autograd.profiler", "_enable_profiler", _WATCHING)
SCALER_STEP = Target("torch.amp", "GradScaler.step", _WATCHING)
LOADER_ITER = Target("torch.utils.data", "DataLoader.__iter__", _WATCHING)
CUDA_MEMORY_STATS = Target("torch._C", "_cuda_memoryStats", _WATCHING, is_optional=True)
CUDA_RESET_PEAKS = Target("torch._C", "_cuda_resetPeakMemoryStats", _WATCHING, is_optional=True)
STRUCTURED_LOG = Target("torch._logging", "trace_structured", "the causes of graph breaks and recompiles")
COMPILE_EVENT_END = Target(
    "torch._dynamo.utils", "ChromiumEventLogger.log_event_end", "compile time by phase"
)
RUN_BACKWARD = Target("torch.autograd", "_engine_run_backward", "measuring backward passes")
FX_FORWARD_FROM_SOURCE = Target(
    "torch.fx.graph_module", "_forward_from_src", "backends that call torch.compile themselves"
)
LOAD_GENERATED_CODE = Target("torch._inductor.codecache", "PyCodeCache.load_by_key_path", _KERNEL_NODES)
GRAPH_CACHE_KEY = Target("torch._inductor.codecache", "FxGraphHashDetails.__init__", _KERNEL_NODES)
KERNEL_PROVENANCE = (
    Target("torch._inductor.debug", _PROVENANCE_HOOK, _KERNEL_NODES),
    Target("torch._inductor.codegen.cpp", _PROVENANCE_HOOK, _KERNEL_NODES),
    Target("torch._inductor.codegen.triton", _PROVENANCE_HOOK, _KERNEL_NODES),
)
COMPILE_KERNEL = (
    Target("torch._inductor.async_compile", "AsyncCompile.triton", "the column compile_cached"),
    Target("torch._inductor.async_compile", "AsyncCompile.cpp_pybinding", "the column compile_cached"),
)
TRITON_KERNEL_COMMENT = Target(
    "torch._inductor.codegen.triton", "TritonScheduling.codegen_comment", _KERNEL_NODES
)
CALLS_WITHOUT_PROVENANCE = tuple(
    Target("torch._inductor.ir", f"{kind}.codegen", _KERNEL_NODES)
    for kind in (
        "DeviceCopy",
        "DynamicScalar",
        "IndexPutFallback",
        "InplaceBernoulliFallback",
        "InplaceCopyFallback",
        "MutatingFirstArgExternKernel",
        "ScatterFallback",
        "SubgraphBuffer",
    )
)
BUILD_KERNEL = Target("torch._inductor.cpp_builder", "CppBuilder.build", "compiling on spare cores")
WAIT_FOR_KERNELS = Target("torch._inductor.async_compile", "AsyncCompile.wait", "compiling on spare cores")
BISECTOR_HOOK = Target(
    "torch._inductor.compiler_bisector",
    "CompilerBisector.disable_subsystem",
    "the stage of Inductor's faults",
)
RAW_ACCESS = tuple(
    Target("torch", f"Tensor.{name}", "undoing the writes of Triton kernels and of NumPy", is_inherited=True)
    for name in ("data_ptr", "numpy")
)
FAKE_TENSOR_LOG_DISABLED = Target("torch._subclasses.fake_tensor", "log.disabled", "estimates")
FAKE_TENSOR_DEVICE = Target("torch._subclasses.fake_tensor", "FakeTensor.device", _GPU_ESTIMATES)
AUTOCAST_INIT = Target("torch.amp", "autocast.__init__", _GPU_ESTIMATES)
AUTOCAST_ENTER = Target("torch.amp", "autocast.__enter__", _GPU_ESTIMATES)
AUTOCAST_EXIT = Target("torch.amp", "autocast.__exit__", _GPU_ESTIMATES)
CLEAR_AUTOCAST_CACHE = Target("torch", "clear_autocast_cache", _GPU_ESTIMATES)
PUSH_SAVED_TENSOR_HOOKS = Target("torch._C._autograd", "_push_saved_tensors_default_hooks", _GPU_ESTIMATES)
HIGHER_ORDER_KEYS = Target("torch._ops", "_compute_keyset", _GPU_ESTIMATES)
GROUP_BY_DEVICE = Target("torch._C", "_group_tensors_by_device_and_dtype", _GPU_ESTIMATES)
FOREACH_TYPES = (
    Target("torch.optim.optimizer", "_foreach_supported_types", _GPU_ESTIMATES),
    Target("torch.utils._foreach_utils", "_foreach_supported_types", _GPU_ESTIMATES),
)
FLATTEN_RNN_WEIGHTS = Target("torch.nn", "RNNBase.flatten_parameters", _GPU_ESTIMATES)
CUDA_CALLS_WITHOUT_MEMORY = (
    Target("torch.cuda", "synchronize", _GPU_ESTIMATES),
    Target("torch.cuda", "_exchange_device", _GPU_ESTIMATES),
    Target("torch.cuda", "_maybe_exchange_device", _GPU_ESTIMATES),
    Target("torch.cuda.nvtx", "range_push", _GPU_ESTIMATES),
    Target("torch.cuda.nvtx", "range_pop", _GPU_ESTIMATES),
)
CUDA_CURRENT_DEVICE = Target("torch.cuda", "current_device", _GPU_ESTIMATES)
GLOBAL_FORWARD_PRE_HOOKS = Target("torch.nn.modules.module", "_global_forward_pre_hooks", _PLANS)
GLOBAL_FORWARD_HOOKS = Target("torch.nn.modules.module", "_global_forward_hooks", _PLANS)
IS_IN_DISPATCH_MODE = Target(
    "torch.utils._python_dispatch",
    "_is_in_any_mode_without_ignore_compile_internals",
    _PLANS,
    is_optional=True,
)
DDP_COMPILE = Target(
    "torch._dynamo.backends.distributed", "DDPOptimizer.compile_fn", "capturing graphs under DDP"
)
SHOULD_PARTITION = Target(
    "torch._inductor.scheduler",
    "Scheduler.should_partition",
    "the reasons for which CUDA graphs were skipped",
)
FSDP1_PRE_FORWARD = Target(
    "torch.distributed.fsdp.fully_sharded_data_parallel", "_root_pre_forward", "profiling under FSDP1"
)
INIT_PROCESS_GROUP = Target("torch.distributed", "init_process_group", _AFTER_DESTROY)
DESTROY_PROCESS_GROUP = Target("torch.distributed", "destroy_process_group", _AFTER_DESTROY)


@dataclass(frozen=True)
class _Value:
    stored: Any
    """The entry in the owner's ``__dict__``. For a class method, that is the descriptor."""
    value: Any
    """What reading the attribute gives."""


@dataclass(eq=False)
class _Patch:
    target: Target
    wrap: Callable[[Any], Any]
    thread: int
    covered: _Value
    """What the target holds without this patch and the newer ones."""
    result: _Value = _Value(None, None)
    is_on: bool = True


_patches: list[_Patch] = []
"""The patches that are in force, oldest first."""
_lock = threading.RLock()


@contextlib.contextmanager
def wrapped(target: Target, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces the target's value with ``wrap(value)``. If an older patch ends, `wrap` is called again."""
    with switchable(target, wrap):
        yield


@contextlib.contextmanager
def switchable(target: Target, wrap: Callable[[Any], Any]) -> Iterator[Callable[[bool], None]]:
    """Works like `wrapped`, and gives a function that turns the patch off and on again at little cost."""
    patch = _Patch(target, wrap, threading.get_ident(), _Value(None, None))
    try:
        _apply(patch)
        yield functools.partial(_switch, patch)
    finally:
        _undo(patch)


def replaced(target: Target, value: object) -> contextlib.AbstractContextManager[None]:
    return wrapped(target, lambda _: value)


def removed(target: Target) -> contextlib.AbstractContextManager[None]:
    """Gives the target torch's own value for a while, whatever patches are in force."""
    return replaced(target, original(target)) if target in active() else contextlib.nullcontext()


def observed(target: Target, observe: Callable[..., None]) -> contextlib.AbstractContextManager[None]:
    """Calls `observe` with the arguments of each call of the target, and then the target itself."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            observe(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    return wrapped(target, wrap)


def original(target: Target) -> Any:
    """Returns the value that the target has without the workbench's patches."""
    with _lock:
        for patch in _patches:
            if patch.target is target:
                return patch.covered.value
        return getattr(target.owner, target.name)


def active() -> list[Target]:
    """Returns the target of each patch that is in force, oldest first."""
    return [patch.target for patch in _patches]


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """On leaving, undoes in reverse order every patch that this thread made inside and didn't end."""
    earlier, thread = list(_patches), threading.get_ident()
    try:
        yield
    finally:
        # The stack undoes the newest first, and goes on with the others if one is interrupted.
        with contextlib.ExitStack() as stack:
            for patch in list(_patches):
                if patch.thread == thread and patch not in earlier:
                    stack.callback(_undo, patch)


def _apply(patch: _Patch) -> None:
    target = patch.target
    if target.is_optional and not hasattr(target.owner, target.name):
        return
    with _lock:
        value = getattr(target.owner, target.name)
        patch.covered = _Value(vars(target.owner).get(target.name, _INHERITED), value)
        _patches.append(patch)
        setattr(target.owner, target.name, _wrap(patch).stored)


def _wrap(patch: _Patch) -> _Value:
    value = patch.wrap(patch.covered.value)
    # Stored as a plain function, the wrapper of a class method would get an instance as its first argument.
    takes_no_instance = isinstance(patch.covered.stored, classmethod | staticmethod)
    patch.result = _Value(staticmethod(value) if takes_no_instance else value, value)
    return patch.result if patch.is_on else patch.covered


def _switch(patch: _Patch, is_on: bool) -> None:
    with _lock:
        if is_on != patch.is_on and patch in _patches:
            patch.is_on = is_on
            _put_under_newer_patches(patch, patch.result if is_on else patch.covered)


def _undo(patch: _Patch) -> None:
    """Puts back what the patch covered, and applies the newer patches of its target again.

    Older patches are left alone, because torch may have assigned to the target while they were in force.
    """
    with _lock:
        if patch in _patches:
            _put_under_newer_patches(patch, patch.covered)
            _patches.remove(patch)


def _put_under_newer_patches(patch: _Patch, current: _Value) -> None:
    target = patch.target
    for newer in _patches[_patches.index(patch) + 1 :]:
        if newer.target is target:
            newer.covered = current
            current = _wrap(newer)
    if current.stored is not _INHERITED:
        setattr(target.owner, target.name, current.stored)
    elif target.name in vars(target.owner):
        delattr(target.owner, target.name)
