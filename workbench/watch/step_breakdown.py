"""Divides the time of a job's profiled steps into the parts of the table `breakdown`."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.analysis import observed
from workbench.analysis.speedup import attribution
from workbench.analysis.speedup.attribution import Attribution, Label, Times
from workbench.analysis.speedup.explanation import NOTABLE_OVERHEAD
from workbench.watch.step_profiler import ProfiledSteps

_OUTSIDE_THE_MODEL = {"data": "loading data", "optimizer": "the optimizer", "other": "other code"}


def real_step_times(
    steps: ProfiledSteps, trace: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]
) -> Times | None:
    """Gives the mean of the profiled steps, whose `trace` it takes with the `rows` of the table `observed`.

    It gives None if those steps compiled or were much slower than the others, since following their lines
    slows Python most. So it does for a job under another backend than Inductor, whose graphs have no ranges.
    """
    typical, profiled = observed.typical_step(rows), [row for row in rows if row["step"] in steps.ends_ns]
    if typical is None or typical.caveat or not profiled or any(row["compile_us"] for row in profiled):
        return None
    spans = attribution.spans_of(trace["traceEvents"])
    is_compiled = any(span.name.startswith(attribution.COMPILED_FRAME) for span in spans)
    if is_compiled and not any(span.name.startswith(attribution.INDUCTOR_CALL) for span in spans):
        return None
    spans = sorted((s for s in spans if not s.name.startswith("ProfilerStep#")), key=lambda s: s.start_us)
    starts_us, base_ns = [span.start_us for span in spans], trace.get("baseTimeNanoseconds", 0)
    end_ns = max(steps.ends_ns.values())
    times: Times = defaultdict(float)
    phases = [entry for entry in steps.phases if entry[0] < end_ns]
    for (start_ns, phase), (stop_ns, _) in zip(phases, [*phases[1:], (end_ns, "")], strict=True):
        start_us, stop_us = (start_ns - base_ns) / 1000, (stop_ns - base_ns) / 1000
        if phase == "workbench" or stop_us <= start_us:
            continue
        inside = spans[bisect.bisect_left(starts_us, start_us) : bisect.bisect_left(starts_us, stop_us)]
        is_eager_model = not is_compiled and phase not in _OUTSIDE_THE_MODEL
        for label, time_us in (
            Attribution().times(inside, start_us, stop_us, is_in_graph=is_eager_model).items()
        ):
            if phase in _OUTSIDE_THE_MODEL and label in (
                attribution.OUTSIDE_OPERATORS,
                attribution.OUTSIDE_PYTHON,
            ):
                label = Label(attribution.OUTSIDE, _OUTSIDE_THE_MODEL[phase])
            times[label] += time_us / len(steps.ends_ns)
    return times if sum(times.values()) < NOTABLE_OVERHEAD * typical.wall_us else None
