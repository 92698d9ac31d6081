"""The public `Run`: a stored run with its analysis, views and exports. Each loads when it is first used."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.analysis.run import AnalyzedRun
from workbench.api.display import Displayed
from workbench.errors import WorkbenchError
from workbench.record import folder as layout
from workbench.record.run import of_one_rank

if TYPE_CHECKING:
    from workbench.api.diffs import Diff
    from workbench.session.live_state import LiveState
    from workbench.session.run_recorder import RecordedRun
    from workbench.views.widget import Workbench


class Run(AnalyzedRun, Displayed):
    """The result of `profile`, `capture`, `import_trace` or `load`. Its tables are pandas DataFrames.

    >>> run.totals[["backend", "step_us", "ratio", "verdict"]]
    >>> print(run.code("g0.s1", "inductor"))
    >>> run.to_html("report.html")
    """

    _live_state: LiveState | None = None

    def diff(self, a: str | int | None = None, b: str | int | None = None) -> Diff:
        """What changed from backend `a` to backend `b`, by default the first two. Numbers pick ranks.

        >>> run.diff("eager", "inductor").nodes
        """
        from workbench.analysis.diff import sides_within
        from workbench.api.diffs import Diff

        return Diff(*sides_within(self, a, b))

    def to_tensorboard(self, logdir: str | os.PathLike[str]) -> Path:
        """Writes the traces as torch-tb-profiler reads them, for ``tensorboard --logdir``."""
        from workbench.views.tensorboard import write_logs

        for run in self._parts.values() or [self]:
            if run._manifest["traces"] or run is self.rank():  # noqa: SLF001
                written = write_logs(run, run._manifest["traces"], Path(logdir))  # noqa: SLF001
        return written

    @of_one_rank
    def write_repro(
        self,
        subgraph: str,
        backend: str,
        path: str | os.PathLike[str],
        *,
        inputs: bool = False,
        minimal: bool = False,
    ) -> Path:
        """Writes a script that runs one subgraph under one backend, and needs only torch and that backend.

        Its inputs are random, with the real layout. `inputs=True` puts the real ones in a file beside it.
        With `minimal=True` it has only the nodes at which the backend goes wrong, as `faults` lists them.
        """
        from workbench.repro import script

        subject = (script.of_fault if minimal else script.of_subgraph)(self, subgraph, backend)
        stored = self._manifest["code"].get(subject.key, {})
        blueprint = layout.read_json(self._code_path(stored.get("blueprint"), subgraph))
        if inputs and self._live_state is None:
            raise WorkbenchError(
                "The real inputs are at hand only in the run that profile or capture returned: a stored "
                "run has no tensor values. Leave out inputs=True, for random ones of the same layout."
            )
        return script.write_repro(
            self,
            subject,
            blueprint,
            Path(path),
            self._live_state.save_inputs if inputs and self._live_state else None,
        )

    def show(self, *, plan: Any = None) -> Workbench:
        """The workbench, as a widget: the same one that displaying the run shows. Read its `selection`.

        With a `plan` from `plan_checkpoints`, its memory view has the plan's frontier too.
        """
        from workbench.views.widget import widget_of

        return widget_of(self, plan)

    def to_html(self, path: str | os.PathLike[str], source: bool = True, *, plan: Any = None) -> Path:
        """Writes the workbench as one offline file. With `source=False` it holds no code and no paths."""
        from workbench.views.report import write_report

        return write_report(self, Path(path), source=source, plan=plan)


def open_recorded(recorded: RecordedRun) -> Run:
    """A run that this process has just made. If it is distributed, its methods answer for this rank."""
    run = Run(recorded.folder)
    run._home = recorded.rank_id  # noqa: SLF001
    run.rank()._live_state = recorded.live_state  # noqa: SLF001
    return run


def live_state_of(run: Run) -> LiveState | None:
    """None for a run that was loaded from the store."""
    return run.rank()._live_state  # noqa: SLF001
