"""The sentence about what holds the peak of memory."""

from __future__ import annotations

from workbench import units
from workbench.analysis import memory, observed
from workbench.analysis.conclusions.facts import Conclusion, Evidence, Facts, line_of, percent
from workbench.record.run import is_distributed, is_profiled
from workbench.record.schema import OBSERVED, records

_TOPIC = "Memory"
_MOST_CATEGORIES, _SMALLEST_SHARE = 3, 0.1
_CLEARLY_HIGHER = 1.01


def what_holds_the_peak(facts: Facts) -> Conclusion | None:
    run = facts.rank
    if run.memory.empty or ("job" in run.meta and memory.real_backend(run.memory) is None):
        return _without_timeline(facts)
    rows = memory.timeline(run.memory, memory.real_backend(run.memory))
    owners, first = memory.alive(rows), records(rows.head(1))[0]
    if not (peak_bytes := owners["size_bytes"].sum()):
        return None
    peak, backend = units.size(peak_bytes), first["backend"]
    if "imported" in run.meta:
        text = f"{first['device']} peaks at {peak}"
    elif backend == OBSERVED:
        text = f"A real step peaks at {peak}"
        # The timeline covers only the steps that ran under the profiler.
        if (highest := observed.peak_bytes(records(run.observed)) or 0) > _CLEARLY_HIGHER * peak_bytes:
            text = f"The real steps reach {units.size(highest)}; those that were traced peak at {peak}"
    else:
        text = f"The {'predicted ' if first['source'] == 'predicted' else ''}peak is {peak} under {backend}"
    text += f" on rank {run.meta['rank_id']}" if is_distributed(facts.whole) else ""
    shares = owners.groupby("category")["size_bytes"].sum().nlargest(_MOST_CATEGORIES) / peak_bytes
    if parts := [f"{percent(share)} {name}" for name, share in shares.items() if share >= _SMALLEST_SHARE]:
        text += f", of which {units.joined(parts)}".replace("% ", "% is ", 1)
        owners = owners[owners["category"] == shares.index[0]]
    else:
        text += f", and the largest owner holds {percent(owners['size_bytes'].iloc[0] / peak_bytes)} of it"
    lines = owners.groupby(["file", "line"])["size_bytes"].sum().nlargest(1).reset_index()
    target = next(map(line_of, records(lines)), {})
    return Conclusion(
        _TOPIC, f"{text}{_other_peaks(facts, backend)}.", [Evidence("Memory", target, "Alive at")]
    )


def _peaks(facts: Facts) -> dict[str, float]:
    rows = records(facts.rank.totals) if "imported" not in facts.rank.meta else []
    return {
        row["backend"]: row["peak_bytes"]
        for row in rows
        if row["status"] == "ok" and row["peak_bytes"] and row["backend"] not in facts.mismatches
    }


def _other_peaks(facts: Facts, shown: str) -> str:
    """A replay's peak isn't set against the real one, which also has what the job keeps."""
    others = [f"{units.size(size)} under {name}" for name, size in _peaks(facts).items() if name != shown]
    return f"; it is {units.joined(others)}" if others and shown != OBSERVED else ""


def _without_timeline(facts: Facts) -> Conclusion | None:
    if real_bytes := observed.peak_bytes(records(facts.rank.observed)):
        lead = f"The real steps peak at {units.size(real_bytes)}"
    elif is_profiled(facts.rank) and (peaks := _peaks(facts)):
        sizes = [f"{units.size(size)} under {name}" for name, size in peaks.items()]
        lead = f"The peak is {units.joined(sizes)}"
    elif len(segments := facts.rank.segments):
        lead = f"The snapshot ends with {units.size(segments['allocated_bytes'].sum())} allocated"
        return Conclusion(
            _TOPIC, f"{lead}, and its peak is unknown.", [Evidence("Memory", heading="Segments")]
        )
    else:
        return None
    rest = (
        "what holds it isn't known yet"
        if facts.may_go_on
        else "the run has no timeline to show what holds it"
    )
    return Conclusion(_TOPIC, f"{lead}, and {rest}.", [Evidence("Memory")])
