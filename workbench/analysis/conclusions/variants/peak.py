"""The sentence about how the variants' peaks compare, and where one runs out of memory."""

from __future__ import annotations

from workbench import units
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts
from workbench.analysis.conclusions.variants import evidence
from workbench.analysis.variants import sweep_text
from workbench.analysis.variants.regions import point_name
from workbench.analysis.variants.results import Row, VariantResults

_MOST_PEAKS = 5


def how_peaks_compare(facts: Facts, results: VariantResults) -> Conclusion | None:
    clauses = [*_peaks(results), *_out_of_memory(results)]
    if not clauses:
        return None
    links = [evidence.measurements(results)] if results.names or facts.whole.memory.empty else []
    links += [] if facts.whole.memory.empty else [Evidence("Memory")]
    return Conclusion("Memory", f"{'; '.join(clauses)}.", links)


def _peaks(results: VariantResults) -> list[str]:
    labels = results.finalists if results.tune else results.labels
    rows = [results.totals[label] for label in labels if label in results.totals]
    rows = [r for r in rows if r["status"] == "ok" and r["peak_bytes"] and r["backend"] not in results.wrong]
    if not rows:
        return []
    first, *others = rows
    if len(rows) > _MOST_PEAKS:
        others = sorted(others, key=lambda row: row["peak_bytes"])[: _MOST_PEAKS - 1]
    peaks = [_peak(results, row, first) for row in (first, *others)]
    lead = f"At {point_name(point)}, the" if (point := results.benchmark["point"]) else "The"
    limit = results.tune.get("memory_limit")
    return [
        f"{lead} peak is {units.joined(peaks)}",
        *([f"the limit is {units.size(limit)}"] if limit else []),
    ]


def _peak(results: VariantResults, row: Row, first: Row) -> str:
    label, share = row["backend"], row["peak_bytes"] / first["peak_bytes"] - 1
    change = f" ({units.signed_percent(share)})" if row is not first else ""
    is_recipe = label == results.tune.get("winner") != results.baseline
    under = "under the recipe" if is_recipe else f"under {results.called(label)}"
    if results.tune and label == results.baseline:
        under = "as the code stands"
    return f"{units.size(row['peak_bytes'])}{change} {under}"


def _out_of_memory(results: VariantResults) -> list[str]:
    if results.names:
        return sweep_text.problems(results, ["oom"])
    labels = [results.baseline] if results.tune else results.labels
    return [
        f"{results.called(label)} runs out of memory" for label in labels if results.rows_of(label, "oom")
    ]
