"""The sentences about a run that was imported from a compile log."""

from __future__ import annotations

from workbench import units
from workbench.analysis import compile_log
from workbench.analysis.compile_log.ranks import groups
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts, line_of, percent
from workbench.analysis.conclusions.next_step import FINDINGS, cure
from workbench.record.run import is_distributed
from workbench.record.schema import records

_PHASES = {
    "tracing": "tracing",
    "guards": "building guards",
    "backend": "the backend's other work",
    "aot_autograd": "AOTAutograd",
    "graph_passes": "graph passes",
    "inductor": "Inductor's other work",
    "lowering": "lowering",
    "scheduling": "scheduling",
    "codegen": "generating code",
    "kernel_build": "building kernels",
    "autotuning": "autotuning",
}
_ACTIONS = {
    "dynamo-error": "Fix the compile that failed",
    "ranks-differ": "Make the ranks compile the same",
    "recompile-limit": "Keep under the recompile limit",
    "recompile": "Stop the costliest recompiles",
    "graph-break": "Remove the first graph break",
    "log-no-compiles": "Record the log again",
    "log-partial": "Get the whole log",
}
"""In the order of their urgency. A log doesn't say what a break costs."""


def about_compile_log(facts: Facts) -> list[Conclusion]:
    found = [_time(facts), _graphs(facts), _caches(facts), _ranks(facts), _next(facts)]
    return [conclusion for conclusion in found if conclusion is not None]


def _time(facts: Facts) -> Conclusion | None:
    run = facts.rank
    if not (time_s := compile_log.total_s(run.frames)):
        return None
    where = f" on rank {run.meta['rank_id']}" if is_distributed(facts.whole) else ""
    is_known = (
        not run.meta.get("partial") and run.frames.query("outcome != 'limit'")["compile_s"].notna().all()
    )
    text = f"Compiling took {'' if is_known else 'at least '}{units.seconds(time_s)}{where}"
    phases_s = run.compiles.groupby("phase")["compile_s"].sum().to_dict()
    phases_s["autotuning"] = phases_s.get("autotuning", 0) + run.frames["autotune_s"].sum()
    if phases_s[phase := max(phases_s, key=lambda phase: phases_s[phase])]:
        text += f", {percent(min(phases_s[phase] / time_s, 1))} of it for {_PHASES.get(str(phase), phase)}"
    evidence = [Evidence("Compiles")]
    if len(rows := records(run.frames.assign(total_s=run.frames[list(compile_log.TIMES)].sum(axis=1)))) > 1:
        longest = max(rows, key=lambda row: row["total_s"])
        text += f"; the longest compile, of {longest['function']}, took {units.seconds(longest['total_s'])}"
        evidence += [Evidence("Source", place)] if (place := line_of(longest)) else []
    return Conclusion("Time", f"{text}.", evidence)


def _graphs(facts: Facts) -> Conclusion:
    run = facts.rank
    if run.frames.empty:
        return Conclusion("Graphs", "The log has no compile.", [FINDINGS])
    tables = {name: getattr(run, name) for name in ("frames", "graphs", "breaks", "recompiles")}
    text = f"The log has {compile_log.counts(tables)}"
    if lost_s := run.recompiles["compile_s"].sum():
        text += f"; recompiling took {units.seconds(lost_s)}"
    return Conclusion("Graphs", f"{text}.", [Evidence("Graphs")])


def _caches(facts: Facts) -> Conclusion | None:
    clauses = []
    for cache, title in (("inductor", "Inductor's cache"), ("aot_autograd", "AOTAutograd's cache")):
        results = facts.rank.caches.loc[facts.rank.caches["cache"] == cache, "result"].tolist()
        if results:
            clause = f"{title} hit for {results.count('hit'):,} of {units.counted(len(results), 'graph')}"
            bypasses = results.count("bypass")
            clauses.append(clause + (f" and was bypassed for {bypasses:,}" if bypasses else ""))
    if not clauses:
        return None
    return Conclusion("Cache", f"{'; '.join(clauses)}.", [Evidence("Compiles", heading="Cache lookups")])


def _ranks(facts: Facts) -> Conclusion | None:
    if not is_distributed(facts.whole):
        return None
    usual, *others = groups(facts.whole)
    if others:
        differing = units.ranks_named(sorted(rank_id for group in others for rank_id in group))
        text = f"{differing.capitalize()} didn't compile the same as {units.ranks_named(sorted(usual))}."
        return Conclusion("Ranks", text, [FINDINGS])
    extent = "" if facts.whole.meta["status"] == "complete" else ", as far as their logs go"
    every = "Both" if len(usual) == 2 else f"All {len(usual):,}"
    return Conclusion("Ranks", f"{every} ranks compiled the same operations in the same order{extent}.")


def _next(facts: Facts) -> Conclusion | None:
    findings = [row for row in records(facts.whole.findings) if row["severity"] != "info"]
    for code, action in _ACTIONS.items():
        if finding := next((row for row in findings if row["code"] == code), None):
            return cure(finding, action)
    if facts.rank.graphs.empty:
        return None
    text = "Nothing here is urgent. To learn what the graphs cost when they run, use wb.capture in the job."
    return Conclusion("Next", text)
