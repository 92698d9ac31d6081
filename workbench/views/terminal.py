"""Prints runs, diffs and the results of ``workbench doctor`` in the terminal."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from workbench.analysis.ranks import by_interest
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.results import VariantResults
from workbench.record.run import has_variants, is_compile_log, is_profiled
from workbench.record.schema import OBSERVED
from workbench.views import sheets
from workbench.views.console import STYLES, plain, table
from workbench.views.recipes import recipe_of
from workbench.views.sentences import sentences, stored_headline
from workbench.views.sheets.columns import Row, Sheet, words

if TYPE_CHECKING:
    from workbench.analysis.diff import DiffTables

_MOST_ROWS, _MOST_STEPS, _MOST_OWNERS = 10, 12, 5
_TOO_WIDE = ("Why", "Nodes", "Stack", "File")


def print_run(out: Console, run: AnalyzedRun, *, subgraphs: bool = True) -> None:
    out.print(plain(f"{run.name} · {run.id} · {run.meta['status']}", "dim"))
    _print_sentences(out, sentences(run))
    if len(run.rank().observed):
        _print_sheets(out, [sheets.real_steps.steps(run, _MOST_STEPS, with_bars=True)])
        out.print(plain(sheets.real_steps.legend(run, _MOST_STEPS), "dim"))
        if (run.rank().memory["backend"] == OBSERVED).any():
            _print_sheets(out, [sheets.memory.owners(run, _MOST_OWNERS, "At the real peak")])
    for line in (*stored_headline(run), *sheets.run.context(run)):
        out.print(plain(line, "dim"))
    if has_variants(run):
        _print_variants(out, run, in_full=subgraphs)
        return
    if is_compile_log(run):
        by_phase = [sheets.compiles.phases(run.rank())] if subgraphs else []
        _print_sheets(out, [sheets.compile_logs.ranks(run), *by_phase])
        _print_findings(out, sheets.run.findings_of(run))
        return

    shown = (sheets.run.timings, sheets.run.contrasts, sheets.compiles.phases) if subgraphs else ()
    details = [sheet(run.rank()) for sheet in shown]
    if not is_profiled(run):
        details = [sheets.traces.steps(run), sheets.traces.idle_causes(run)]
        details += [sheets.traces.ops(run, _MOST_ROWS), sheets.memory.peaks(run)]
        details += [sheets.memory.segments(run), sheets.memory.owners(run, _MOST_ROWS)]
    _print_sheets(
        out,
        [
            sheets.run.totals(run),
            sheets.ranks.overview(run),
            sheets.ranks.waiting(run),
            *details,
            sheets.memory.optimizers(run.rank()),
        ],
    )
    _print_findings(out, sheets.run.findings_of(run))


def print_how_to_show_a_rank(out: Console, run: AnalyzedRun) -> None:
    if len(ranks := by_interest(run)) > 1:
        command = sheets.ranks.command("show", run, ranks[1])
        out.print(plain(f"For one rank: {command}", "dim"), soft_wrap=True)


def _print_variants(out: Console, run: AnalyzedRun, *, in_full: bool) -> None:
    phases = [sheets.compiles.phases(run)] if in_full else []
    _print_sheets(out, [sheets.variants.overview(VariantResults.of(run)), *phases])
    _print_findings(out, sheets.run.findings_of(run))
    if recipe := recipe_of(run)[0]:
        out.print(plain("\nRecipe\n", "bold"))
        out.print(plain(recipe.rstrip()), soft_wrap=True)  # A line that is broken can't be pasted.


def print_diff(out: Console, diff: DiffTables) -> None:
    out.print(plain(f"{diff.a} → {diff.b}", "bold"))
    _print_findings(out, sheets.run.findings(diff.findings))
    changes = sheets.diff.largest(diff, _MOST_ROWS)
    owners = sheets.memory.diff_owners(diff.memory.head(0 if changes.rows else _MOST_ROWS))
    _print_sheets(out, [sheets.diff.summary(diff), changes, owners, sheets.diff.environment(diff)])


def _print_sentences(out: Console, rows: Sequence[Row]) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(plain(row["topic"], "bold"), plain(f"{row['text']} {row['place']}".strip()))
    out.print(grid)


def _print_sheets(out: Console, shown: Sequence[Sheet]) -> None:
    for sheet in shown:
        if sheet.rows:
            kept = {n: column for n, column in enumerate(sheet.columns) if column.title not in _TOO_WIDE}
            rows = [[row[n] for n in kept] for row in sheet.rows]
            out.print(table([c.title for c in kept.values()], rows, [c.numeric for c in kept.values()]))


def _print_findings(out: Console, findings: Sequence[Row]) -> None:
    for finding in findings:
        label = plain(f"{finding['severity']}: ", STYLES[finding["severity"]])
        label += plain(f"[{finding['cost']}] " if finding["cost"] else "", "bold")
        out.print(label + plain(f"{finding['message']} {finding['place']}".strip()))
        if finding["fix"]:
            out.print(plain(textwrap.indent(finding["fix"], "  "), "dim"))


def summary_text(run: AnalyzedRun) -> str:
    text = io.StringIO()
    print_run(Console(file=text, width=110, force_jupyter=False, color_system=None), run, subgraphs=False)
    return text.getvalue().rstrip()


def print_doctor_report(out: Console, meta: Row, rows: Sequence[Row]) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in meta["versions"].items() if version)
    out.print(plain(f"{versions}; {meta['platform']}; {meta['device']} ({meta['device_name']})"))
    columns = [
        words("Backend", "backend"),
        words("Verdict", "status"),
        words("Note", "error"),
    ]
    _print_sheets(out, [Sheet.of(columns, [*map(dict, rows)])])
