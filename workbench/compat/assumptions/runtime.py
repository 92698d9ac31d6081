"""What ``compat/runtime`` assumes about autograd, the dispatcher, fake tensors, modules and the profiler."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch

from workbench.compat.assumptions.compiling import calls_of, compiling
from workbench.compat.assumptions.registry import (
    Skip,
    assumption,
    expect,
    expect_accepts,
    expect_attributes,
    expect_equal,
    find,
)
from workbench.compat.runtime.widening import widened

_BACKWARD = "measuring backward passes"
_STATE = "restoring your tensors after a run"
_MEMORY = "memory timelines"
_ESTIMATES = "estimates"
_PLANS = "checkpoint plans"
_DISPATCH = "torch.utils._python_dispatch"


def _leaf() -> Any:
    return torch.ones(2, requires_grad=True)


def _recording_mode(operators: list[Any]) -> Any:
    def dispatch(self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operators.append(func)
        return func(*args, **(kwargs or {}))

    members = {
        "__torch_dispatch__": dispatch,
        "supports_higher_order_operators": True,
        "ignore_compile_internals": classmethod(lambda cls: True),
    }
    return type("RecordingMode", (find(f"{_DISPATCH}.TorchDispatchMode"),), members)()


@contextlib.contextmanager
def _profiling(**options: Any) -> Iterator[Any]:
    if find("torch._C._autograd._profiler_enabled")():
        raise Skip("another profiler is running")
    # Kineto announces each start and stop on file descriptor 2.
    saved, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, 2)
    try:
        with torch.autograd.profiler.profile(use_kineto=True, **options) as profiler:
            yield profiler
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(null)


def _events(profiler: Any) -> list[Any]:
    events = list(profiler.kineto_results.experimental_event_tree())
    for event in events:
        events.extend(event.children)
    return events


@assumption(_BACKWARD)
def sequence_numbers_grow() -> None:
    next_number = find("torch._C._autograd._get_sequence_nr")
    start = next_number()
    first = _leaf().sin()
    second = first.cos()
    numbers = [first.grad_fn._sequence_nr(), second.grad_fn._sequence_nr(), next_number()]
    expect_equal("the numbers of two nodes and of the next", numbers, [start, start + 1, start + 2])


@assumption(_BACKWARD)
def running_backward_node_is_known() -> None:
    task_id, current_node = find("torch._C._current_graph_task_id"), find("torch._C._current_autograd_node")
    y, seen = _leaf().sin(), []
    y.grad_fn.register_prehook(lambda _: seen.append((task_id() != -1, current_node()._sequence_nr())))
    y.sum().backward()
    expect_equal("the state inside a backward pass", seen, [(True, y.grad_fn._sequence_nr())])
    expect_equal("the state outside it", (task_id(), current_node()), (-1, None))


@assumption(_BACKWARD)
def backward_and_grad_share_one_entry_point() -> None:
    x, seen = _leaf(), []
    loss = x.sin().sum()

    def observe(roots: Any, *args: Any, **kwargs: Any) -> None:
        seen.append((roots[0] is loss, args[1] if len(args) > 1 else kwargs.get("keep_graph")))

    with calls_of(torch.autograd, "_engine_run_backward", observe):
        torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward()
    expect_equal("the root and keep_graph of each call", seen, [(True, True), (True, False)])


@assumption(_ESTIMATES)
def callback_runs_at_the_end_of_backward() -> None:
    x, seen = _leaf(), []
    y, engine = x.sin(), find("torch.autograd.Variable._execution_engine")
    y.register_hook(lambda _: engine.queue_callback(lambda: seen.append(x.grad is not None)))
    y.sum().backward()
    expect_equal("whether the gradient was there for the callback", seen, [True])


@assumption("the memory that is saved for backward")
def nodes_show_their_saved_tensors() -> None:
    x = _leaf()
    node = x.sin().grad_fn
    saved = [getattr(node, name).data for name in dir(type(node)) if name.startswith("_raw_saved_")]
    expect_equal("the addresses of the saved tensors", [t.data_ptr() for t in saved], [x.data_ptr()])
    node.metadata["check"] = True
    expect(node.metadata.get("check"), "a node's metadata doesn't keep what is put in it")


@assumption(_STATE)
def version_counter_can_be_rewound() -> None:
    x = _leaf().clone()
    loss, version = x.sin().sum(), x._version
    with torch.no_grad():
        x[:1].add_(0)
    expect(x._version > version, "a write through a view didn't raise the version")
    find("torch._C._autograd._unsafe_set_version_counter")((x,), (version,))
    expect_equal("the version", x._version, version)
    loss.backward()


@assumption(_STATE)
def dispatch_mode_sees_operators_and_can_be_suspended() -> None:
    dispatch, aten, x = find(_DISPATCH), torch.ops.aten, torch.ones(2)
    operators: list[Any] = []
    with _recording_mode(operators) as mode:
        torch.tensor([1.0])
        with dispatch._disable_current_modes() as modes:
            x.cos()
            dispatch._push_mode(modes[0])
            try:
                x.sin()
            finally:
                dispatch._pop_mode()
    expect_equal("the suspended modes", list(modes), [mode])
    expect_equal("the operators that were seen", operators, [aten.lift_fresh.default, aten.sin.default])
    expect_attributes(dispatch, "set_is_in_mode_without_ignore_compile_internals")


@assumption("capturing graphs")
def dynamo_compiles_under_a_mode_that_ignores_it() -> None:
    operators: list[Any] = []
    with compiling(lambda x: x.sin()) as compiled, _recording_mode(operators):
        compiled.call(torch.ones(2))
    expect_equal("the number of graphs", len(compiled.graphs), 1)
    expect(torch.ops.aten.sin.default in operators, "the mode didn't see the compiled graph run")


@assumption(_STATE)
def schemas_say_what_is_written() -> None:
    aten = torch.ops.aten
    arguments = aten.add_.Tensor._schema.arguments
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    expect_equal("the arguments that add_ writes", written, ["self"])
    names = {argument.name for argument in aten.native_batch_norm.default._schema.arguments}
    expect({"running_mean", "running_var", "training"} <= names, f"native_batch_norm takes {sorted(names)}")
    expect(aten.view.default.is_view and not aten.sin.default.is_view, "is_view doesn't tell views apart")
    expect_equal("an operator's name", aten._unsafe_view.default.overloadpacket.__name__, "_unsafe_view")


@assumption("checking results against a more precise dtype")
def operators_can_be_widened() -> None:
    weight = torch.ones(1, requires_grad=True)
    with widened(torch.float64):
        remainder = (weight + 1e-12) - weight
        remainder.sum().backward()
    expect(remainder.item() > 0, "the sum was rounded to float32")
    expect(weight.dtype == torch.float32 and weight.grad == 0, "the weight changed, or got a wrong gradient")


@assumption("copying the inputs of graphs")
def tensors_show_their_storage_and_layout() -> None:
    x: Any = torch.ones(2, 2)
    view, is_dense = x[:, 0], find("torch._prims_common.is_non_overlapping_and_dense_or_false")
    expect(view._is_view() and view._base is x and not x._is_view(), "a view doesn't show its base")
    expect(is_dense(x.t()) and not is_dense(view), "dense tensors aren't told from those with gaps")
    expect(find("torch._C._has_storage")(x) and not x._is_zerotensor(), "a plain tensor has no storage")
    expect(x.untyped_storage() is view.untyped_storage(), "one storage has two Python objects")
    expect_equal("the storage's _cdata", view.untyped_storage()._cdata, x.untyped_storage()._cdata)
    sparse = x.to_sparse()
    expect_equal("a sparse tensor's parts", (sparse._indices().shape, sparse._values().shape), ((2, 4), (4,)))
    pytree = find("torch.utils._pytree")
    expect_equal("a tree's leaves", pytree.tree_leaves(pytree.tree_map(str, {"a": [1, (2,)]})), ["1", "2"])
    with find("torch._C.DisableTorchFunction")():
        expect(not find("torch._C._functorch.is_functorch_wrapped_tensor")(x), "a plain tensor is wrapped")


@assumption("profiling tensor subclasses, such as DTensors and quantised weights")
def wrapper_subclasses_can_be_recognised() -> None:
    def new(cls: Any, inner: Any) -> Any:
        return cls._make_wrapper_subclass(cls, inner.shape)

    members = {
        "__new__": new,
        "__torch_dispatch__": classmethod(lambda cls, *args, **kwargs: cls(torch.ones(2))),
        "__torch_function__": find("torch._C._disabled_torch_function_impl"),
        "__tensor_flatten__": lambda self: ([], None),
        "__tensor_unflatten__": staticmethod(lambda *args: None),
    }
    wrapper = type("Wrapper", (torch.Tensor,), members)(torch.ones(2))
    is_wrapper = find(f"{_DISPATCH}.is_traceable_wrapper_subclass")
    expect(is_wrapper(wrapper) and not is_wrapper(torch.ones(2)), "wrappers aren't told from plain tensors")
    wrapper._is_param = True
    expect(isinstance(wrapper, torch.nn.Parameter), "_is_param doesn't make a subclass a Parameter")


@assumption(_ESTIMATES)
def convolution_backend_can_be_selected() -> None:
    x, settings = torch.ones(1, 1, 3, 3), ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    backend = find("torch._C._select_conv_backend")(x, x, None, *settings)
    expect(isinstance(backend.name, str), "the backend has no name")
    expect_attributes(type(backend), "Mkldnn")


@assumption(_ESTIMATES)
def fake_tensors_can_be_made_from_meta_tensors() -> None:
    fake_tensor = find("torch._subclasses.fake_tensor")
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    fake = fake_tensor.FakeTensor(mode, torch.empty(2, 3, device="meta"), torch.device("cpu"))
    other = mode.from_tensor(torch.ones(3, 4), static_shapes=True)
    with mode:
        result = fake @ other
    expect(isinstance(result, find("torch._subclasses.FakeTensor")), "the result is no fake tensor")
    expect_equal("the result's shape and device", (result.shape, result.fake_device.type), ((2, 4), "cpu"))
    expect_equal("the result of prim.device", torch.ops.prim.device.default(fake).type, "cpu")
    expect(
        torch.Tag.nondeterministic_seeded in torch.ops.aten.rand.default.tags, "rand isn't tagged as random"
    )


@assumption(_ESTIMATES)
def fake_tensors_raise_when_values_are_needed() -> None:
    fake_tensor, aten = find("torch._subclasses.fake_tensor"), torch.ops.aten
    expect_attributes(fake_tensor, "UnsupportedOperatorException", "UnsupportedFakeTensorException")
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
    fake = mode.from_tensor(torch.ones(1), static_shapes=True)
    for operator, error_type in (
        (aten._local_scalar_dense.default, fake_tensor.DataDependentOutputException),
        (aten.nonzero.default, fake_tensor.DynamicOutputShapeException),
    ):
        with mode, contextlib.suppress(error_type):
            operator(fake)
            expect(False, f"{operator} didn't raise {error_type.__name__}")


@assumption("the modules that time and memory belong to")
def forward_is_called_from_call_impl() -> None:
    class Caller(torch.nn.Module):
        def forward(self) -> Any:
            frame = sys._getframe(1)
            return frame.f_code, frame.f_locals["self"]

    module = Caller()
    expect_equal("the caller of forward", module(), (find("torch.nn.Module._call_impl").__code__, module))


@assumption(_ESTIMATES)
def modules_keep_weights_in_two_dicts() -> None:
    module: Any = torch.nn.BatchNorm1d(2)
    module._parameters["weight"] = module._buffers["running_mean"] = replacement = torch.zeros(2)
    expect(module.weight is replacement, "a parameter isn't read from _parameters")
    expect(module.running_mean is replacement, "a buffer isn't read from _buffers")


@assumption(_PLANS)
def global_hooks_are_kept_in_dicts() -> None:
    home = find("torch.nn.modules.module")
    with (
        home.register_module_forward_pre_hook(print) as before,
        home.register_module_forward_hook(print, with_kwargs=True) as after,
    ):
        expect(home._global_forward_hooks_with_kwargs.pop(after.id, None), "the hook isn't marked")
        expect(before.id in home._global_forward_pre_hooks, "the hook isn't in _global_forward_pre_hooks")
        expect(after.id in home._global_forward_hooks, "the hook isn't in _global_forward_hooks")


@assumption("traces")
def profiler_records_fast_ranges() -> None:
    with _profiling() as profiler, find("torch._C._profiler._RecordFunctionFast")("a range"):
        is_enabled = find("torch._C._autograd._profiler_enabled")()
    expect(is_enabled, "_profiler_enabled is false while the profiler runs")
    expect("a range" in [event.name for event in _events(profiler)], "the range wasn't recorded")


@assumption(_MEMORY)
def profiler_reports_allocations() -> None:
    with _profiling(profile_memory=True) as profiler:
        address = torch.empty(1000, dtype=torch.uint8).data_ptr()
    allocation = find("torch._C._profiler._EventType").Allocation
    fields = [event.extra_fields for event in _events(profiler) if event.tag == allocation]
    found = [(each.ptr, each.alloc_size, each.device.type) for each in fields if abs(each.alloc_size) == 1000]
    expect_equal(
        "the allocation and the free", sorted(found), [(address, size, "cpu") for size in (-1000, 1000)]
    )
    expect_attributes(fields[0], "total_reserved")


@assumption(_MEMORY)
def profiler_links_forward_to_backward() -> None:
    x = _leaf()
    optimizer = torch.optim.SGD([x])
    with _profiling() as profiler:
        y = x.sin()
        y.sum().backward()
        optimizer.step()
    operator = find("torch._C._profiler._EventType").TorchOp
    events = {event.name: event for event in _events(profiler) if event.tag == operator}
    expect("Optimizer.step#SGD.step" in events, "the optimizer's step has no range")
    for name in ("aten::sin", "autograd::engine::evaluate_function: SinBackward0"):
        expect(name in events, f"there is no event named {name}")
        expect_equal(
            f"the number of {name}", events[name].extra_fields.sequence_number, y.grad_fn._sequence_nr()
        )
        expect(events[name].start_time_ns <= events[name].end_time_ns, f"{name} ends before it starts")


@assumption("memory snapshots on a GPU")
def cuda_memory_history_can_be_recorded() -> None:
    memory = find("torch.cuda.memory")
    expect_accepts(memory._record_memory_history, stacks="python", device=None)
    expect_accepts(memory._record_memory_history, None, device=None)
    expect_accepts(memory._snapshot, None)
    if torch.backends.cuda.is_built():
        expect_attributes(find("torch._C"), "_cuda_isHistoryEnabled")


@assumption("the first NaN or infinity")
def the_running_node_names_its_custom_function() -> None:
    seen = []

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return x * 2

        @staticmethod
        def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
            seen.append(getattr(find("torch._C._current_autograd_node")(), "_forward_cls", None))
            return gradient

    with torch.enable_grad():
        Own.apply(torch.ones((), requires_grad=True)).backward()
    expect(seen == [Own], "the node whose backward is running doesn't give its autograd function")


@assumption("FLOPs in inference mode")
def a_composite_operator_can_be_recognized() -> None:
    key = find("torch._C.DispatchKey.CompositeImplicitAutograd")
    operators = torch.ops.aten.einsum.default, torch.ops.aten.mm.default
    found = [operator.has_kernel_for_dispatch_key(key) for operator in operators]
    expect_equal("whether einsum and mm are composites", found, [True, False])
