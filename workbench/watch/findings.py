"""The findings about a real job: slow data, growing memory, slow steps, and what couldn't be observed."""

from __future__ import annotations

import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from workbench import units
from workbench.analysis.observed import SMALLEST_GROWTH_BYTES, Row, typical_step
from workbench.diagnostics.source_lines import SourceLine, innermost_own
from workbench.options import Options
from workbench.record import places
from workbench.record.schema import STEP_PHASES, Finding, Severity
from workbench.watch.observation import Observation
from workbench.watch.samples import Sample, Unsampled
from workbench.watch.step_log import Boundary

_LARGE_DATA_SHARE = 0.1
_SHORTEST_DELAY_US = 10_000
_SHORTEST_UNEXPLAINED_DELAY_US = 100_000
"""A busy machine delays a step by less than this all the time."""
_BOUNDARIES = {
    Boundary.CALL: "a model call",
    Boundary.BACKWARD: "a backward pass",
    Boundary.OPTIMIZER: "an optimizer's step",
    Boundary.MANUAL: "recording.step()",
}
_DELAYS = {
    "compile_us": (
        "compiling",
        "A first compile is normal. For later ones, see the recompile findings. To make the next start "
        "faster, keep TORCHINDUCTOR_CACHE_DIR between runs.",
    ),
    "gc_us": (
        "in Python's garbage collector",
        "Call gc.freeze() once the model is built, so that collections skip the objects that stay. Or call "
        "gc.disable(), and gc.collect() at moments that you choose.",
    ),
    "data_us": (
        "waiting for the data loader",
        "If this happens at the start of each epoch, pass persistent_workers=True. Otherwise raise "
        "num_workers or prefetch_factor, or look for the slow items.",
    ),
}


def step_end(job: Observation) -> str:
    return _BOUNDARIES[job.boundary]


def job_findings(job: Observation, options: Options) -> Iterator[Finding]:
    yield from _window(job, options)
    yield from _data_loading(job)
    yield from _memory_growth(job)
    yield from _slow_steps(job)
    yield from _unsampled_calls(job)
    if len(job.devices) > 1 and job.rows:
        message = (
            f"The job's models use {', '.join(sorted(map(str, job.devices)))}. The real steps are timed as "
            f"{job.device} sees them, and their memory is left out."
        )
        yield Finding(
            "several-devices", "warning", message, "The workbench measures one device in each process."
        )
    elif job.why_no_memory and job.rows:
        message = f"The memory of the real steps is unknown, because {job.why_no_memory}."
        fix = "On the CPU, measuring it needs a C++ compiler. Set CXX if yours isn't called c++."
        yield Finding("no-observed-memory", "warning", message, fix if job.device.type == "cpu" else None)
    if (
        job.rows
        and job.profiled is None
        and (job.why_not_profiled or options.steps)
        and (options.trace or options.memory)
    ):
        why = (
            job.why_not_profiled or "no step of the window could be profiled from its start without a compile"
        )
        message = f"No trace or memory timeline of the real steps is stored, because {why}."
        yield Finding("no-trace", "info", message)


def _place(line: SourceLine | None) -> tuple[str | None, int | None]:
    return (line.file, line.line) if line else (None, None)


def _model_line(job: Observation) -> SourceLine | None:
    return innermost_own(job.samples[0].callers) if job.samples else None


def _window(job: Observation, options: Options) -> Iterator[Finding]:
    window = job.window
    if options.steps is None or job.step_count >= (window.stop or window.start + 1):
        return
    outcome = f"only {units.counted(len(job.rows), 'step')} of it" if job.rows else "none of it"
    message = (
        f"The job made {units.counted(job.step_count, 'step')}, so it ended before the window "
        f"{options.steps} {'was complete' if job.rows else 'began'}, and {outcome} could be recorded."
    )
    fix = f"Choose an earlier window. Steps count from 0, and in this job each ends at {step_end(job)}."
    yield Finding("window-not-reached", "warning" if job.rows else "error", message, fix)


def _data_loading(job: Observation) -> Iterator[Finding]:
    """Workers deliver their batches in bursts, so this goes by the mean and not by the median."""
    if (typical := typical_step(job.rows)) is None or (source := job.data_source) is None:
        return
    data_us, wall_us = (
        statistics.fmean(row[name] for row in typical.rows) for name in ("data_us", "wall_us")
    )
    if data_us > _LARGE_DATA_SHARE * wall_us:
        message = (
            f"Data loading takes {data_us / wall_us:.0%} of the time ({units.duration(data_us)} in a step, "
            f"and {units.duration(sum(row['data_us'] for row in job.rows))} in all)."
        )
        workers = (
            f"Raise the DataLoader's num_workers above {source.workers}"
            if source.workers
            else "The DataLoader has no workers, so every batch is waited for. Set num_workers to 2 or more"
        )
        fix = f"{workers}, or make the items of {source.dataset} cheaper to get."
        yield Finding("data-loading", "warning", message, fix, *_place(source.line), cost_us=data_us)


def growth_bytes(rows: Sequence[Row]) -> float:
    """Memory grows if its lowest level rises in every quarter of the steps. Gives the rise a step."""
    levels = [(row["end_bytes"], row["step"]) for row in rows if row["step"] and row["end_bytes"] is not None]
    parts = min(len(levels), 4)
    if parts < 3:
        return 0
    lows = [min(levels[n * len(levels) // parts : (n + 1) * len(levels) // parts]) for n in range(parts)]
    if any(later[0] - earlier[0] < SMALLEST_GROWTH_BYTES for earlier, later in itertools.pairwise(lows)):
        return 0
    rise_bytes: float = (lows[-1][0] - lows[0][0]) / (lows[-1][1] - lows[0][1])
    return rise_bytes if rise_bytes >= SMALLEST_GROWTH_BYTES else 0


def _memory_growth(job: Observation) -> Iterator[Finding]:
    if not (rise_bytes := growth_bytes(job.rows)):
        return
    first, last = job.rows[0], job.rows[-1]
    message = (
        f"Memory grows by {units.size(rise_bytes)} in each step, from {units.size(first['end_bytes'])} after "
        f"step {first['step']} to {units.size(last['end_bytes'])} after step {last['step']}."
    )
    fix = "Look for a list, a cache or a running total that keeps a tensor of every step."
    place, severity = _place(_model_line(job)), "warning"
    if (holder := job.profiled and job.profiled.holder) and (source := holder.allocated_at).file:
        allocated = places.written(source.file, source.line, parts=1)
        if (held := holder.held_at) is None:
            message, place = f"{message} This line allocates what stays alive.", (source.file, source.line)
        else:
            place = held.file, held.line
            memory = "that memory" if place == (source.file, source.line) else f"what {allocated} allocates"
            history = "a tensor with its autograd history, which holds " if holder.through_autograd else ""
            message = f"{message} This line keeps {history}{memory}."
        if holder.through_autograd:
            fix = "Call detach() on the value before you store it or add it up, or use item() for a number."
        elif held is not None:
            fix = "Keep only what you need, such as a number from item(), or limit the size of the container."
        elif job.boundary is Boundary.CALL and "cache" in source.file:
            fix, severity = "This is normal for a key-value cache, which grows with every token.", "info"
    yield Finding(
        "memory-growth",
        "info" if severity == "info" else "warning",
        message,
        fix,
        *place,
        cost_bytes=rise_bytes,
    )


def _slow_steps(job: Observation) -> Iterator[Finding]:
    """Gives one finding for each cause of steps that take more than twice the typical time."""
    typical = typical_step(job.rows)
    if typical is None or typical.caveat:
        return
    usual = {
        name: statistics.median(row[name] for row in typical.rows) for name in job.rows[0] if "_us" in name
    }
    groups: dict[str, list[tuple[float, Row]]] = defaultdict(list)
    for row in job.rows:
        delay_us = row["wall_us"] - typical.wall_us
        cause = max(_DELAYS, key=lambda name: row[name] - usual[name])
        explained_us = row[cause] - usual[cause]
        if explained_us > max(typical.wall_us, _SHORTEST_DELAY_US, 0 if row["profiled"] else delay_us / 3):
            groups[cause].append((explained_us, row))
        elif (
            row["step"]
            and not row["profiled"]
            and delay_us > max(2 * typical.wall_us, _SHORTEST_UNEXPLAINED_DELAY_US)
        ):
            cause = max((f"{phase}_us" for phase in STEP_PHASES), key=lambda name: row[name] - usual[name])
            groups[cause].append((row[cause] - usual[cause], row))
    for cause, slow in groups.items():
        yield _slow_steps_finding(
            job, cause, slow, typical.wall_us, statistics.median(r["calls"] for r in typical.rows)
        )


def _slow_steps_finding(
    job: Observation, cause: str, slow: Sequence[tuple[float, Row]], typical_us: float, typical_calls: float
) -> Finding:
    lost_us, worst = max(slow, key=lambda entry: (entry[1]["step"] > 0, entry[0]))
    phase = cause.removesuffix("_us")
    where, fix = _DELAYS.get(cause) or (
        "outside the model, the optimizer and the data loader"
        if phase == "other"
        else f"in the {phase} phase",
        "Look for work that only some steps do, such as an evaluation, a checkpoint or a larger batch. "
        f"To trace this step, pass steps='{worst['step']}:{worst['step'] + 1}'.",
    )
    message = (
        f"Step {worst['step']} took {units.duration(worst['wall_us'])}, while a typical step takes "
        f"{units.duration(typical_us)}. It spent an extra {units.duration(lost_us)} {where}."
    )
    if worst["calls"] > typical_calls and cause not in _DELAYS:
        message += f" It made {worst['calls']:,} model calls instead of {typical_calls:g}."
    if others := [str(row["step"]) for _, row in slow if row is not worst]:
        total = units.duration(sum(delay_us for delay_us, _ in slow))
        steps = f"step{'s' if others[1:] else ''} {units.listed(others, 40)}"
        message += f" The same cause delayed {steps}, and cost {total} in all."
    line = {
        "compile_us": job.compile_lines.get(worst["step"]),
        "gc_us": job.collection_line,
        "data_us": job.data_source and job.data_source.line,
    }.get(cause)
    severity: Severity = "warning" if any(row["step"] for _, row in slow) else "info"
    cost_s = sum(delay_us for delay_us, _ in slow) / 1e6
    return Finding(
        "slow-steps", severity, message, fix, *_place(line or _model_line(job)), cost_once_s=cost_s
    )


def _unsampled_calls(job: Observation) -> Iterator[Finding]:
    missed = Counter({key.why: count for key, count in job.counts.items() if isinstance(key, Unsampled)})
    total = missed.total() + sum(count for key, count in job.counts.items() if isinstance(key, Sample))
    for why, count in missed.items():
        message = (
            f"{count:,} of {units.counted(total, 'model call')} are in no graph or replay, because {why}."
        )
        fix = "The observed steps are unaffected. If the job has many kinds of call, record fewer steps."
        yield Finding("calls-not-sampled", "warning", message, fix)
