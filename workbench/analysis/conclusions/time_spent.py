"""The sentence about where the time goes."""

from __future__ import annotations

from collections import Counter, defaultdict

from workbench import units
from workbench.analysis import observed
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts, Row, percent
from workbench.analysis.line_costs import LineCosts, flops_by_line, times_by_line
from workbench.analysis.missing_flops import missing_from, total_in_words
from workbench.analysis.operators import costliest
from workbench.analysis.run import AnalyzedRun
from workbench.analysis.steps import count_steps, length_in_words, means, whole_steps
from workbench.record.run import is_distributed, is_profiled
from workbench.record.schema import records

_TOPIC = "Time"
_MOSTLY_OUTSIDE = 0.5
_PHASES = {
    "data": "loading data",
    "optimizer": "the optimizer",
    "compile": "compiling",
    "other": "other code",
}


def where_time_goes(facts: Facts) -> Conclusion | None:
    run = facts.rank
    if "estimated" in run.meta:
        return _of_estimate(run)
    if not is_profiled(run):
        return _of_trace(run) if len(run.steps) else None
    if typical := observed.typical_step(records(run.observed)):
        return _of_job(facts, typical)
    return _of_step(facts)


def _on_rank(facts: Facts) -> str:
    return f" on rank {facts.rank.meta['rank_id']}" if is_distributed(facts.whole) else ""


def _of_job(facts: Facts, typical: observed.TypicalStep) -> Conclusion:
    phases = sorted(typical.phases_us.items(), key=lambda pair: -pair[1])
    shares = [(name, time_us / typical.wall_us) for name, time_us in phases[:3] if time_us]
    parts = [f"{percent(share)} in {_PHASES.get(name, name)}" for name, share in shares if share >= 0.05]
    caveat = f" ({typical.caveat})" if typical.caveat else ""
    text = f"A real step takes {units.duration(typical.wall_us)}{_on_rank(facts)}{caveat}"
    text += f", with {units.joined(parts)}" if parts else ""
    evidence = [Evidence("Summary", heading="Real steps")]
    if (backend := _timed_backend(facts)) and (largest := _largest_subgraph(facts, backend)):
        text += f"; in replay under {backend}, {largest[0]}"
        evidence.append(largest[1])
    line_share, line_evidence = _costliest_line(facts.rank, backend)
    if line_share:
        text += ", and" if evidence[1:] else f"; in replay under {backend},"
        text += f" the costliest line has {percent(line_share)} of the traced time"
    return Conclusion(_TOPIC, f"{text}.", [*evidence, *line_evidence])


def _timed_backend(facts: Facts) -> str | None:
    """The baseline, unless it has no time at all."""
    rows = [*records(facts.rank.totals), *facts.timings]
    timed = {row["backend"] for row in rows if row["status"] == "ok" or _has_early_time(row)}
    return next((backend for backend in facts.rank.meta["backends"] if backend in timed), None)


def _has_early_time(row: Row) -> bool:
    """The baseline's whole step may be timed before there is anything to compare it with."""
    return bool(row["status"] == "skipped" and row.get("step_us"))


def _of_step(facts: Facts) -> Conclusion:
    if (backend := _timed_backend(facts)) is None:
        return _untimed(facts)
    total: Row = next(
        (row for row in records(facts.rank.totals) if row["backend"] == backend), defaultdict(lambda: None)
    )
    largest = _largest_subgraph(facts, backend)
    line_share, line_evidence = _costliest_line(facts.rank, backend)
    where, details = f"under {backend}{_on_rank(facts)}", [largest[0]] if largest else []
    if total["step_us"] is not None:
        subject = "The unsplit graphs take" if total["basis"] == "graphs" else "A step takes"
        lead = f"{subject} {units.duration(total['step_us'])} {where}"
        if (share := (total["parts_us"] or total["step_us"]) / total["step_us"]) < _MOSTLY_OUTSIDE:
            lead += f", and its subgraphs add up to only {percent(share)} of that"
    elif total["parts_us"] is not None:
        lead = f"As an estimate from the parts, a step takes {units.duration(total['parts_us'])} {where}"
    else:
        rows = facts.finished(backend)
        time_us, so_far = sum(map(_time_us, rows)), " so far" if facts.may_go_on else ""
        lead = f"The time of a step is unknown{so_far}"
        if rows:
            lead = f"Timed{so_far} {where}: {facts.coverage(rows)}, with {units.duration(time_us)} of a step"
    if line_share:
        details.append(f"the costliest line has {percent(line_share)} of the traced time")
    text = f"{lead}; {', and '.join(details)}." if details else f"{lead}."
    evidence = [*([largest[1]] if largest else []), *line_evidence]
    return Conclusion(_TOPIC, text, evidence or [Evidence("Backends", {"backend": backend})])


def _untimed(facts: Facts) -> Conclusion:
    count = len(facts.rank.graphs)
    if not count:
        text = (
            "No graph has been captured yet."
            if facts.may_go_on
            else "No graph was captured, so no time was measured."
        )
    else:
        captured = f"{units.counted(count, 'graph')} {'was' if count == 1 else 'were'} captured"
        rest = "the first times are still to come" if facts.may_go_on else "no backend was timed"
        text = f"{captured}, and {rest}."
    return Conclusion(_TOPIC, text, [Evidence("Graphs")])


def _time_us(row: Row) -> float:
    return float(row["median_us"] * row["calls"])


def _largest_subgraph(facts: Facts, backend: str) -> tuple[str, Evidence] | None:
    """Equal subgraphs count together. With only one kind of subgraph, there is nothing to tell apart."""
    rows = facts.finished(backend)
    times_us: dict[str, float] = defaultdict(float)
    for row in rows:
        times_us[row["measured_as"]] += _time_us(row)
    if len(facts.rank.subgraphs) < 2 or not sum(times_us.values()):
        return None
    name = max(times_us, key=times_us.__getitem__)
    copies = Counter(row["subgraph"] for row in rows if row["measured_as"] == name)
    label = units.shortened(next(row["label"] for row in rows if row["measured_as"] == name), 50)
    subject = (
        f"{name} ({label}) takes" if len(copies) == 1 else f"the {len(copies):,} subgraphs like {label} take"
    )
    amount = f"{percent(times_us[name] / sum(times_us.values()))} of the time in subgraphs"
    if len({row["subgraph"] for row in rows}) < len(facts.rank.subgraphs):
        so_far = " so far" if facts.may_go_on else ""
        amount = f"{units.duration(times_us[name])}, the most among the {facts.coverage(rows)} timed{so_far}"
    return f"{subject} {amount}", Evidence(
        "Backends", {"subgraph": name, "backend": backend}, "Subgraphs by backend"
    )


def _costliest_line(run: AnalyzedRun, backend: str | None) -> tuple[float | None, list[Evidence]]:
    costs = times_by_line(run).get(backend or "")
    return _top_line(costs, backend) if costs else (None, [])


def _top_line(costs: LineCosts, backend: str | None) -> tuple[float | None, list[Evidence]]:
    if not any(costs.own.values()):
        return None, []
    file, line = top = max(costs.own, key=costs.own.__getitem__)
    return costs.own[top] / costs.overall, [
        Evidence("Source", {"file": file, "line": line, "backend": backend})
    ]


def _of_estimate(run: AnalyzedRun) -> Conclusion:
    costs = flops_by_line(run)
    share, evidence = _top_line(costs, None)
    text = "An estimate has no times"
    if costs.overall:
        total = total_in_words(costs.overall, missing_from(run.nodes["uncounted"]), "in a step")
        text += f", but it counts {total}"
        text += f", and the costliest line does {percent(share)} of them" if share else ""
    return Conclusion(_TOPIC, f"{text}.", evidence or [Evidence("Memory", heading="Costs of nodes")])


def _of_trace(run: AnalyzedRun) -> Conclusion:
    steps = whole_steps(run.steps)
    mean = means(steps)
    subject = "a step takes" if count_steps(steps) else "the trace spans"
    text = f"{subject} {length_in_words(mean)}"
    text = f"In this partial trace, {text}" if run.meta.get("partial") else text[0].upper() + text[1:]
    if window_us := mean["window_us"]:
        text += f", with the GPU busy for {percent(1 - (mean['idle_us'] or 0) / window_us)} of the time"
    # The host's operators overlap with the GPU's kernels, so the two don't add up.
    ops = costliest(run.ops, len(run.ops))
    is_on_gpu = ops["kind"].isin(["kernel", "cuda_graph", "memcpy", "memset"]) & bool(window_us)
    ops = ops[is_on_gpu] if is_on_gpu.any() else ops
    if not (self_us := ops["self_us"].sum()):
        return Conclusion(_TOPIC, f"{text}.", [Evidence("Trace")])
    top, whose = records(ops.head(1))[0], "the GPU's work" if is_on_gpu.any() else "the operators' time"
    name, share = units.shortened(top["name"], 60), percent(top["self_us"] / self_us)
    text += f"; {name} takes the most, {share} of {whose}."
    return Conclusion(_TOPIC, text, [Evidence("Trace", {"op": top["name"]})])
