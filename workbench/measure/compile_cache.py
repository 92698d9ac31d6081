"""Keeps what backends have compiled, so that a later comparison doesn't compile it again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from workbench.compat.dynamo.standalone import Standalone
from workbench.measure.workload import Compiled


class CompileCache:
    def __init__(self) -> None:
        self.subgraphs: defaultdict[Hashable, list[Standalone]] = defaultdict(list)
        """A subgraph with dynamic sizes has one entry for each range of sizes that needed a compile."""
        self.steps: dict[Hashable, Compiled] = {}

    def close(self) -> None:
        """Frees the code, and takes the compiled steps out of Dynamo's caches."""
        self.subgraphs.clear()
        while self.steps:
            self.steps.popitem()[1].close()
