"""Holds what a run has only in the process that made it: real inputs, the user's backends and raw timings."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from pathlib import Path

import torch

from workbench.backends.backend import Backend
from workbench.errors import WorkbenchError
from workbench.session.results import Results
from workbench.session.tables.faults import excerpts
from workbench.state.tensor_store import TensorStore

_COPIED_BYTES = 256 * 2**20


class LiveState:
    """Keeps no tensor memory alive. Inputs are saved to disk, and large weights are weakly referenced."""

    def __init__(self, results: Results, backends: Mapping[str, Backend]) -> None:
        self.backends = backends
        self.rounds_us = {
            (replay.subgraph.id, label, phase): times_us
            for fingerprint, replay in results.partition.replays.items()
            for label, outcome in results.by_fingerprint.get(fingerprint, {}).items()
            for phase, times_us in outcome.rounds_us.items()
        }
        tensor_store = TensorStore(memory_limit_bytes=0)
        weakref.finalize(self, tensor_store.close)
        # Equal subgraphs share the inputs of the first, unless one went wrong on its own.
        failed = (
            s for s, outcomes in results.checked.items() if any(o.first_problem() for o in outcomes.values())
        )
        replays = [*results.partition.replays.values()]
        replays += [
            own for s in failed if (own := results.partition.with_inputs[s.fingerprint][s]) not in replays
        ]
        by_name = {replay.subgraph.id: replay for replay in replays} | excerpts(results.faults)
        self._inputs = {name: r.inputs.offloaded(tensor_store, _COPIED_BYTES) for name, r in by_name.items()}

    def save_inputs(self, subgraph: str, measured_as: str, path: Path) -> None:
        snapshot = self._inputs.get(subgraph) or self._inputs.get(measured_as)
        if snapshot is None:
            raise WorkbenchError(
                f"The inputs of {subgraph} weren't kept, because it wasn't selected for measuring."
            )
        values = snapshot.load().fresh(lambda storage: False)
        torch.save([value.detach() if isinstance(value, torch.Tensor) else value for value in values], path)
