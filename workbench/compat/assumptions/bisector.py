"""What the search for the stage of a fault assumes about the hook of torch's compiler bisector."""

from __future__ import annotations

import inspect
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from workbench.compat.assumptions.registry import assumption, expect, expect_equal, find

_FEATURE = "the stage of Inductor's faults"


@assumption(_FEATURE)
def the_bisectors_hook_switches_off_a_decomposition() -> None:
    asked, silu = [], torch.ops.aten.silu.default

    def hook(backend: str, subsystem: str, debug_info: object) -> bool:
        asked.append((subsystem, debug_info().split("'")[1::2]))  # type: ignore[operator]
        return True

    with mock.patch.object(
        find("torch._inductor.compiler_bisector.CompilerBisector"), "disable_subsystem", hook
    ):
        graph = make_fx(lambda x: silu(x), {silu: torch.sigmoid})(torch.ones(2)).graph
    expect_equal("what the hook is asked", asked, [("decomposition", ["aten.silu", "default"])])
    expect(silu in (node.target for node in graph.nodes), "the operator was decomposed all the same")


@assumption(_FEATURE)
def the_bisector_knows_inductors_passes_and_lowerings() -> None:
    names = {each.name for each in find("torch._inductor.compiler_bisector.BACKENDS")["inductor"]}
    missing = {"pre_grad_passes", "joint_graph_passes", "post_grad_passes", "lowerings"} - names
    expect(not missing, f"the bisector has no subsystem {sorted(missing)}")
    before, _, after = inspect.getsource(find("torch._inductor.graph.GraphLowering.run_node")).partition(
        "disable_subsystem"
    )
    expect(
        "V.set_current_node" in before and '"lowerings"' in after, "a lowering's node isn't known to the hook"
    )
