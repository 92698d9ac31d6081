"""The Summary tab of a benchmark or a tuned run."""

from __future__ import annotations

from workbench import units
from workbench.analysis.conclusions.variants.evidence import RECIPE_HEADING, rows_tab
from workbench.analysis.payback import payback
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.variants.results import VariantResults
from workbench.analysis.variants.winners import recommended
from workbench.views import sheets, summary
from workbench.views.pages import blocks, listings
from workbench.views.pages.blocks import View
from workbench.views.pages.site import Site
from workbench.views.pages.variants import sweep
from workbench.views.recipes import recipe_of
from workbench.views.sentences import sentences
from workbench.views.sheets.columns import Row

_SHOWN_FINDINGS = 3
_Card = tuple[str, str, str]


def summary_view(site: Site, run: AnalyzedRun, results: VariantResults) -> View:
    found = sheets.run.findings_of(run)
    cards = [
        {"title": title, "value": value, "about": about, "tab": rows_tab(results)}
        for title, value, about in _cards(results)
    ]
    return [
        {"type": "conclusions", "rows": sentences(run)},
        *([{"type": "cards", "cards": cards}] if cards else []),
        *_recipe(run),
        *(sweep.charts(site, results) if results.names else _chart_and_table(run, results)),
        *([blocks.heading("Findings")] if found else []),
        *blocks.findings(found, _SHOWN_FINDINGS),
        *map(blocks.note, sheets.run.context(run)),
    ]


def _recipe(run: AnalyzedRun) -> View:
    text, why_hidden = recipe_of(run)
    if not text:
        return [blocks.heading(RECIPE_HEADING), blocks.note(why_hidden)] if why_hidden else []
    about = "" if run.meta["tune"]["is_confirmed"] else "It is the best so far, and hasn't been confirmed."
    return [
        blocks.heading(RECIPE_HEADING, about),
        {"type": "recipe", "text": text, **listings.listing(text.rstrip())},
    ]


def _chart_and_table(run: AnalyzedRun, results: VariantResults) -> View:
    title, figure = summary.main_figure(run)
    about = "Down and to the left is better. Point at a marker for its name." if "memory" in title else ""
    if results.tune:
        sheet = sheets.variants.candidates(results, results.finalists)
    else:
        sheet = sheets.variants.variants(results)
    return [
        *([blocks.heading(title, about), blocks.chart(figure, title)] if figure.data else []),
        *([blocks.table(sheet)] if sheet.rows else []),
    ]


def _cards(results: VariantResults) -> list[_Card]:
    """They describe the winner. A sweep has none, since its figures depend on the size."""
    best = results.winner if results.tune else None if results.names else recommended(results)
    if best is None or best["backend"] == results.baseline or best["ratio"] is None:
        return []
    baseline, name = results.totals[results.baseline], results.called(results.baseline)
    whose = "the recipe" if results.tune else results.called(best["backend"])
    cards = [_speed_card(f"Speed of {whose}", best, name)]
    if (against := results.tune.get("against_default")) and best["backend"] != results.tune["default"]:
        cards.append(_speed_card("Against the default", against, "torch.compile"))
    if best["peak_bytes"]:
        before = f"{units.size(baseline['peak_bytes'])} for {name}" if baseline["peak_bytes"] else ""
        cards.append(("Peak memory", units.size(best["peak_bytes"]), before))
    if best["compile_s"]:
        found = payback(best, baseline)
        when = f"repaid after {units.counted(found.calls, 'step')}" if found and found.calls else ""
        about = ", ".join(filter(None, ["warm cache" if best["compile_cached"] else "", when]))
        cards.append(("Compile", units.seconds(best["compile_s"]), about))
    if best["precision"]:
        cards.append(("Relative error", units.error(best["relative_error"]), f"in {best['precision']}"))
    return cards


def _speed_card(title: str, row: Row, against: str) -> _Card:
    interval = f"95% interval {1 / row['ratio_high']:.2f} to {1 / row['ratio_low']:.2f}"
    return title, f"{1 / row['ratio']:.2f}×", f"as fast as {against}; {interval}"
