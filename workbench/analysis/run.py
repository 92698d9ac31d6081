"""A stored run with its derived tables. The code for a table is imported only when it is first used."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.record import folder as layout
from workbench.record.run import StoredRun, of_one_rank

if TYPE_CHECKING:
    import pandas as pd


class AnalyzedRun(StoredRun):
    """The run that the views display. If it is distributed, `ranks` and `findings` also compare the ranks."""

    @of_one_rank
    def alive_at_peak(
        self, backend: str | None = None, *, source: str | None = None, device: str | None = None
    ) -> pd.DataFrame:
        """Lists what holds memory at a timeline's peak, by category, module and line, largest first."""
        from workbench.analysis import memory

        return memory.alive(memory.timeline(self.memory, backend, source, device))

    @of_one_rank
    def rollup(self, by: str = "module") -> pd.DataFrame:
        """Adds up a step's costs in `nodes` by `module`, `subgraph` or `node`, with the rates achieved."""
        from workbench.analysis.rollup import rollup

        return rollup(self.nodes, self.subgraphs, self.meta, by, has_breaks=not self.breaks.empty)

    def best_backends(self) -> pd.DataFrame:
        """Picks each subgraph's fastest correct backend, over forward and backward. See `mixed_backend`."""
        import pandas as pd

        from workbench.analysis.best import best_backends

        runs = self._parts.values() or [self]
        return pd.concat([best_backends(run.timings, run.subgraphs) for run in runs], ignore_index=True)

    def _read_table(self, name: str) -> pd.DataFrame:
        table = super()._read_table(name)
        if self._parts:
            from workbench.analysis.joined import across_ranks

            table = across_ranks(self, name, table)
        elif self.meta.get("imported") == "trace" and name in ("ranks", "findings"):
            from workbench.analysis import imported_ranks

            if name == "ranks":
                table = imported_ranks.rank_table(super()._read_table("steps"), self._manifest["traces"])
            elif self._only_rank is not None:
                stored = layout.read_table(self.path, name)
                table = imported_ranks.own_findings(stored, self._only_rank, super()._read_table)
        if name == "findings" and len(table):
            from workbench.analysis.finding_costs import ranked, with_costs

            # The costs are joined by line, so they come from the tables as stored, whatever a subclass hides.
            table = ranked(table if self._parts else with_costs(table, super()._read_table), self)
        return table
