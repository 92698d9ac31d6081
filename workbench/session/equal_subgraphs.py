"""Checks each equal subgraph on its own inputs and weights, with the code compiled for the first of them."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from torch.fx import GraphModule

from workbench.backends.backend import Backend
from workbench.distributed import lockstep
from workbench.measure.comparison import compare
from workbench.measure.compile_cache import CompileCache
from workbench.measure.outcome import Outcomes
from workbench.measure.replay import SubgraphWorkload
from workbench.measure.settings import Settings
from workbench.measure.variant import CheckRule, backend_variants
from workbench.split.subgraphs import Replay, Subgraph
from workbench.state.tensor_store import TensorStore


def check_equals(
    replays: Mapping[str, Replay],
    module: GraphModule,
    measured: Outcomes,
    backends: Mapping[str, Backend],
    rule: CheckRule,
    cache: CompileCache,
    settings: Settings,
) -> dict[Subgraph, Outcomes]:
    """`module` was compiled into `cache` and gave `measured`. All ranks have the same keys in `replays`."""
    timed = [
        label for label, o in measured.items() if any(m.median_us is not None for m in o.phases.values())
    ]
    labels = [label for label in timed if backends[label].compile is not None]
    plans = lockstep.gather("the equal subgraphs", [list(replays), labels])
    if not (labels and replays) or any(plan != plans[0] for plan in plans):
        return {}
    settings.announce(f"checking {len(replays)} more subgraphs like it")
    quiet = dataclasses.replace(settings, is_timed=False, measures_peak=False, announce=lambda activity: None)

    def check(
        replay: Replay, labels: Sequence[str], cache: CompileCache, module: GraphModule | None
    ) -> Outcomes:
        with contextlib.closing(TensorStore()) as tensor_store:
            workload = SubgraphWorkload(replay, tensor_store, cache, equal_module=module)
            return compare(
                backend_variants(workload, {label: backends[label] for label in labels}, rule), quiet
            )

    found: dict[Subgraph, Outcomes] = {}
    # A backend may have folded the first subgraph's weights into its code. Until it has been wrong with code
    # of its own, a subgraph that fails is therefore compiled again.
    in_doubt = [label for label in labels if measured[label].first_problem() is None]
    for replay in replays.values():
        if settings.is_out_of_time():
            break
        outcomes = found[replay.subgraph] = check(replay, labels, cache, module)
        for label in list(in_doubt):
            if lockstep.anyone("a compile of its own", outcomes[label].first_problem()):
                outcomes |= check(replay, [label], CompileCache(), None)
                if lockstep.anyone("a fault of its own", outcomes[label].first_problem()):
                    in_doubt.remove(label)
    return found
