"""What ``compat/fake_cuda`` assumes about autocast, the dispatcher, attention and torch function modes."""

from __future__ import annotations

from typing import Any

import torch

from workbench.compat.assumptions.registry import (
    assumption,
    expect,
    expect_attributes,
    expect_equal,
    expect_parameters,
    find,
)

_GPU_ESTIMATES = "estimates for a GPU"


@assumption(_GPU_ESTIMATES)
def every_operator_that_cuda_autocasts_has_a_policy() -> None:
    policies = find("workbench.compat.fake_cuda.autocast_casts.policies")()
    registered = find("torch._C._dispatch_get_registrations_for_dispatch_key")("AutocastCUDA")
    names = (name.removeprefix("aten::") for name in registered if name.startswith("aten::"))
    # cuDNN's operators are never reached from CPU tensors, and fake tensors have no named dimensions.
    unused = ("cudnn", "dimname", "names")
    missing = [n for n in names if n not in policies and not any(word in n.lower() for word in unused)]
    expect_equal("the autocast operators without a policy", missing, [])


@assumption(_GPU_ESTIMATES)
def a_spare_dispatch_key_sees_operators_inside_composites() -> None:
    key, scoped_library = find("torch._C.DispatchKey.AutocastIPU"), find("torch.library._scoped_library")
    registered = find("torch._C._dispatch_get_registrations_for_dispatch_key")
    expect_equal(f"the kernels of {key.name}", registered(key.name), [])
    seen = []

    def kernel(keys: Any, *args: Any) -> Any:
        seen.append(args[0].shape)
        return torch.ops.aten.nll_loss.default.redispatch(keys.remove(key), *args)

    with scoped_library("_", "IMPL") as others, scoped_library("aten", "IMPL") as library:
        others.fallback(torch.library.fallthrough_kernel, key.name)
        library.impl("nll_loss", kernel, key.name, with_keyset=True)
        with torch._C._IncludeDispatchKeyGuard(key), torch._C._SetExcludeDispatchKeyGuard(key, False):
            torch.nn.functional.cross_entropy(torch.ones(2, 3), torch.zeros(2, dtype=torch.long))
    expect_equal("the calls of nll_loss in cross_entropy", seen, [(2, 3)])
    expect(not torch._C._dispatch_has_backend_fallback(key), "the fallback outlived its library")


@assumption(_GPU_ESTIMATES)
def autocast_regions_keep_their_arguments() -> None:
    expect_parameters(torch.autocast.__init__, "self", "device_type", "dtype", "enabled", "cache_enabled")
    region = torch.autocast("cuda", torch.bfloat16, enabled=False)
    kept = region.device, region.fast_dtype, region._enabled
    expect_equal("the region's attributes", kept, ("cuda", torch.bfloat16, False))
    with region:
        expect_equal("the dtype in a disabled region", torch.get_autocast_dtype("cuda"), torch.bfloat16)
        torch.autocast_increment_nesting()
        expect(torch.autocast_decrement_nesting() > 0, "a disabled region doesn't count as a level")


@assumption(_GPU_ESTIMATES)
def torch_function_modes_see_devices_and_factories() -> None:
    seen = []

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Mode() as mode:
        expect(mode in find("torch.overrides._get_current_function_mode_stack")(), "the mode isn't listed")
        with torch._C.DisableTorchFunction(), find("torch._C._EnableTorchFunction")():
            _ = torch.ones(1).is_cuda
    expect_equal("the calls", seen, [torch.ones, find("torch.Tensor.is_cuda.__get__")])
    expect(torch.ones in find("torch.utils._device._device_constructors")(), "ones isn't listed as a factory")
    expect_attributes(find("torch.utils._device"), "CURRENT_DEVICE")


@assumption(_GPU_ESTIMATES)
def cudas_fused_operators_run_on_fake_cpu_tensors() -> None:
    aten, order = torch.ops.aten, find("torch._C._get_sdp_priority_order")()
    expect({0, 1, 2} <= set(order), f"the order of the attention kernels is {order}")
    with find("torch._subclasses.FakeTensorMode")():
        x = torch.empty(1, 2, 16, 8, dtype=torch.float16, requires_grad=True)
        for result in (
            aten._scaled_dot_product_flash_attention(x, x, x, 0.5, True),
            aten._scaled_dot_product_efficient_attention(x, x, x, None, True, 0.5, True),
            aten._scaled_dot_product_cudnn_attention(x, x, x, None, True, 0.5, True),
        ):
            expect_equal("the gradient's shape", torch.autograd.grad(result[0].sum(), x)[0].shape, x.shape)
        with torch._C._AutoDispatchBelowAutograd():
            inverse_rms = aten._fused_rms_norm(x, [8], None, None)[1]
        expect_equal("the dtype of RMSNorm's statistic", inverse_rms.dtype, torch.float32)
