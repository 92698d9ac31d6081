"""Compares two traces: those of two runs, of two backends in a run, or of two ranks in a run."""

from __future__ import annotations

import dataclasses
import functools

import pandas as pd

from workbench.analysis.diff import by_name, by_node, context, findings
from workbench.analysis.diff.causes import Causes, causes_by_node, causes_by_operator
from workbench.analysis.diff.side import Side
from workbench.analysis.run import AnalyzedRun
from workbench.errors import OptionError, unknown_name
from workbench.record import schema
from workbench.record.run import backend_labels, is_compile_log


class DiffTables:
    """The changes from side `a` to side `b`. Each table is a DataFrame with the largest change first."""

    def __init__(self, a: Side, b: Side) -> None:
        self._a, self._b = Side.comparable(a, b)
        self.a, self.b = Side.labels(a, b)
        self.paired: bool = _is_paired(a, b)
        self.partial: bool = a.is_partial or b.is_partial

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """Step time, GPU time, peak memory and counts, side by side."""
        return context.summary(self._a, self._b)

    @functools.cached_property
    def causes(self) -> pd.DataFrame:
        """What happened to each node or operator, with equal blocks added up.

        The changes that lie beyond the spread of the traced executions have a `rank`, and come first.
        """
        return self._causes.table

    @functools.cached_property
    def _causes(self) -> Causes:
        if self._matched and not by_node.sides_without_nodes(self._matched):
            return causes_by_node(self._a, self._b, self._matched)
        return causes_by_operator(self._a, self._b, self._operators)

    @functools.cached_property
    def ops(self) -> pd.DataFrame:
        """The changes for each operator and kernel."""
        return self._operators.table

    @functools.cached_property
    def _operators(self) -> by_name.Operators:
        return by_name.ops(self._a, self._b)

    @functools.cached_property
    def calls(self) -> pd.DataFrame:
        """The changes for each position in the call tree. Each row comes below its caller."""
        return by_name.calls(self._a, self._b)

    @functools.cached_property
    def nodes(self) -> pd.DataFrame:
        """The changes for each FX node. Nodes that share a kernel on either side form one row."""
        return by_node.nodes(self._a, self._b, self._matched)

    @functools.cached_property
    def _matched(self) -> list[list[by_node.Share]]:
        return by_node.matched(self._a, self._b)

    @functools.cached_property
    def modules(self) -> pd.DataFrame:
        """The changes for each module. Work counts toward the innermost module that contains it."""
        return by_node.modules(self._a, self._b, self.nodes)

    @functools.cached_property
    def memory(self) -> pd.DataFrame:
        """The memory that is allocated at each side's peak, by category, module and line."""
        return context.memory(self._a, self._b)

    @functools.cached_property
    def code(self) -> pd.DataFrame:
        """Unified diffs of the FX graphs and the generated code that differ."""
        return context.code(self._a, self._b)

    @functools.cached_property
    def breaks(self) -> pd.DataFrame:
        return context.breaks(self._a, self._b)

    @functools.cached_property
    def recompiles(self) -> pd.DataFrame:
        return context.recompiles(self._a, self._b)

    @functools.cached_property
    def environment(self) -> pd.DataFrame:
        """The versions, hardware and options that differ."""
        return context.environment(self._a, self._b)

    @functools.cached_property
    def findings(self) -> pd.DataFrame:
        found = findings.derive(
            self, self._causes, by_node.sides_without_nodes(self._matched), self._a, self._b
        )
        return schema.make_table("findings", map(dataclasses.asdict, found)).drop(columns="rank_id")

    def __repr__(self) -> str:
        marks = ["paired" if self.paired else "unpaired"]
        if self.partial:
            marks.append("partial")
        return f"<Diff from {self.a!r} to {self.b!r} ({', '.join(marks)})>"


def _is_paired(a: Side, b: Side) -> bool:
    if a.run.id != b.run.id or a.rank != b.rank or a.is_imported:
        return False
    verdicts = a.total["verdict"], b.total["verdict"]
    return a.shares_rounds_with(b) or ("baseline" in verdicts and None not in verdicts)


def sides(diff: DiffTables) -> tuple[Side, Side]:
    return diff._a, diff._b  # noqa: SLF001


def sides_between(a: AnalyzedRun, b: AnalyzedRun, backends: tuple[str, ...]) -> tuple[Side, Side]:
    """Returns the sides of a diff of two runs.

    `backends` names one backend for both runs, or one for each. The default is the last one that they share,
    but a tuned run's is its winner.
    """
    shared = [backend for backend in a.meta["backends"] if backend in b.meta["backends"]]
    if len(backends) > 2:
        raise OptionError(f"A diff takes one backend, or one for each run, not {len(backends)}.")
    chosen = backends or shared[-1:] or [next(reversed(run.meta["backends"]), None) for run in (a, b)]
    if not backends and ("tune" in a.meta or "tune" in b.meta):
        return side_of(a, _result_of(a)), side_of(b, _result_of(b))
    return side_of(a, chosen[0]), side_of(b, chosen[-1])


def _result_of(run: AnalyzedRun) -> str | None:
    if "tune" in run.meta:
        return str(run.meta["tune"]["winner"] or run.meta["backends"][0])
    return next(reversed(run.meta["backends"]), None)


def sides_within(run: AnalyzedRun, a: str | int | None, b: str | int | None) -> tuple[Side, Side]:
    backends, ranks = run.meta["backends"], run.meta.get("ranks", ())
    if tune := run.meta.get("tune"):
        finalists = (backends[0], tune["winner"], tune["default"])
        backends = [label for label in dict.fromkeys([*finalists, *backends]) if label in backends]
    names_a_rank = len(ranks) > 1 and (isinstance(a, int) or isinstance(b, int))
    known = ranks if names_a_rank or len(backends) < 2 or is_compile_log(run) else backends
    if a is None:
        a = next((choice for choice in known if choice != b), None)
    if b is None:
        b = next((choice for choice in known if choice != a), None)
    if a is None or b is None:
        raise OptionError(f"Run {run.id} has no two backends or ranks to compare. Diff it with another run.")
    return side_of(run, a), side_of(run, b)


def side_of(run: AnalyzedRun, choice: str | int | None) -> Side:
    backends, ranks = run.meta["backends"], run.meta.get("ranks", [0])
    if choice is None or choice in backend_labels(run):
        return Side(run.rank(), choice)
    if not str(choice).isdecimal():
        raise unknown_name("backend", choice, backends)
    if int(choice) not in ranks:
        raise unknown_name("rank", choice, map(str, ranks))
    return Side(run.rank(int(choice)), next(reversed(backends), None), int(choice))
