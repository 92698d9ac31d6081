"""Compiles a graph with Inductor in a forked process, only to fill Inductor's cache on disk."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from workbench.compat import patches
from workbench.compat.dynamo import compile_phases
from workbench.compat.inductor import compilers, kernel_reuse


@dataclass(frozen=True)
class ForkedCompile:
    phases_s: dict[str, float]
    """What each phase would take with the machine to itself, from the processor time that it took."""
    was_cached: bool


def can_share_results() -> bool:
    """Freezing and tuning run real operators, whose threads a forked process doesn't have."""
    inductor, aot = torch._inductor.config, torch._functorch.config
    has_caches = inductor.fx_graph_cache and aot.enable_autograd_cache and not inductor.force_disable_caches
    return bool(has_caches and not (inductor.freezing or inductor.max_autotune or inductor.max_autotune_gemm))


def with_backward_at_once(is_wanted: bool) -> contextlib.AbstractContextManager[object]:
    """Compiles the backward pass without running the forward pass. This is part of the cache's key."""
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=is_wanted)  # type: ignore[no-any-return]


def compile_in_child(compile: Callable[[], object]) -> ForkedCompile:
    """Must be called in the forked process, whose clock and thread pool it replaces for good."""
    from torch._inductor.async_compile import AsyncCompile, get_compile_threads

    AsyncCompile.pool.cache_clear()  # Its threads are in the parent.
    time.time_ns = time.thread_time_ns  # This process is paused at times, and gets only spare cores.
    hits, builds = compilers.cache_hits(), list[None]()
    with (
        compile_phases.timing() as phases_s,
        kernel_reuse.watching("inductor") as kernels,
        patches.observed(patches.BUILD_KERNEL, lambda *args, **kwargs: builds.append(None)),
        # Nothing is run here, so the backward pass is lowered while the forward pass's kernels are built.
        patches.replaced(patches.WAIT_FOR_KERNELS, lambda *args, **kwargs: None),
    ):
        compile()
        if get_compile_threads() > 1:
            AsyncCompile.pool().shutdown(wait=True)
    if builds:  # The parent has built some of the kernels, for its subgraphs.
        each_s = (os.times().children_user + os.times().children_system) / len(builds)
        turns = math.ceil(max(len(kernels.asked), len(builds)) / get_compile_threads())
        phases_s["kernel_build"] = phases_s.get("kernel_build", 0) + each_s * turns
    return ForkedCompile(phases_s, compilers.cache_hits() > hits)
