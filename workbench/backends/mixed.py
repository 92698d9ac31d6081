"""A backend that compiles each part of a graph with the backend that was fastest for that part in a run."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd
from torch.fx import GraphModule

from workbench.backends.backend import Backend
from workbench.backends.composite import Choice, compose
from workbench.compat.fx import graph_meta
from workbench.errors import OptionError
from workbench.record.schema import records
from workbench.split.fx_subgraph import operations
from workbench.split.strategies import target_name

_LEAST_LIKENESS = 0.75
Signature = tuple[str, str | None]
"""The name of an operation and the path of its module."""


class MixedBackend:
    """A backend to pass to ``torch.compile(model, backend=...)``.

    A graph is matched to the run's graphs by its operations and modules, so the mix works for other sizes and
    for any kind of split. Adjacent nodes with the same backend stay in one subgraph, so that the backend can
    fuse them.
    """

    __name__ = "workbench_mixed"

    def __init__(
        self, best: pd.DataFrame, nodes: pd.DataFrame, backends: Mapping[str, Backend], default: str
    ) -> None:
        self._backends = backends
        self._default = default
        chosen = {row["subgraph"]: row["backend"] or default for row in records(best)}
        for label in (label for label in {default, *chosen.values()} if backends[label].settings):
            raise OptionError(f"The variant {label!r} has settings, which a part of a graph can't keep.")
        self._graphs: dict[str, dict[str, tuple[Signature, str]]] = {}
        for row in records(nodes):
            # A graph with several sets of shapes has its nodes once for each. The first set decides.
            known = self._graphs.setdefault(row["graph"], {})
            known.setdefault(row["node"], ((row["target"], row["module"]), chosen[row["subgraph"]]))

    def __call__(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        nodes = operations(gm)
        signatures = [(target_name(node), graph_meta.module_path(node)) for node in nodes]
        alignments = (_align(signatures, list(known.values())) for known in self._graphs.values())
        labels = max(alignments, key=len, default={})
        if len(labels) < _LEAST_LIKENESS * len(nodes):
            warnings.warn(
                f"A graph matches none of the run's graphs, so all of it goes to {self._default}.",
                stacklevel=2,
            )
            labels = dict.fromkeys(range(len(nodes)), self._default)
        choices: dict[str, Choice] = {
            nodes[position].name: (label, self._backends[label].compile) for position, label in labels.items()
        }
        return compose(gm, example_inputs, choices)

    def release(self) -> None:
        """Frees the CUDA graphs of the backends in the mix."""
        for backend in self._backends.values():
            if backend.release is not None:
                backend.release()


def _align(signatures: Sequence[Signature], known: Sequence[tuple[Signature, str]]) -> dict[int, str]:
    """The backend for each position in `signatures` that has a counterpart in `known`."""
    matcher = difflib.SequenceMatcher(None, signatures, [signature for signature, _ in known], autojunk=False)
    return {
        new + i: known[old + i][1] for new, old, size in matcher.get_matching_blocks() for i in range(size)
    }
