"""Spares a process of the suite the work that no test is about."""

import gc
import os


def economize():
    import torch._dynamo.guards
    import torch._inductor.config

    torch.set_num_threads(1)  # the suite runs in two processes
    gc.set_threshold(50_000)
    # After each compile Dynamo flushes the processor's caches, to time the guards for its own telemetry.
    torch._dynamo.guards.profile_guard_manager = lambda *arguments: 0.0
    # Scalar kernels build a third faster, and without a probe of the processor. Children inherit this.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"
    torch._inductor.config.cpp.vec_isa_ok = False


def freeze_the_heap():
    """Hides what is alive now from full collections, and from each profile's search for gradients.

    So a test of what becomes of a `.grad` must make the tensor itself.
    """
    gc.collect()
    gc.freeze()
