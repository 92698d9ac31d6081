"""Divides the time of a job's profiled steps into the parts of the table `breakdown`."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from workbench.analysis import observed
from workbench.analysis.speedup import attribution
from workbench.analysis.speedup.attribution import Attribution, Label, Span, Times
from workbench.analysis.speedup.explanation import NOTABLE_OVERHEAD
from workbench.watch.step_profiler import ProfiledSteps

_THE_MODEL = ("forward", "backward")
_OUTSIDE_THE_MODEL = {"data": "loading data", "optimizer": "the optimizer", "other": "other code"}


def real_step_times(
    steps: ProfiledSteps, trace: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]
) -> Times | None:
    """Takes the phases of the typical step in `rows`, and divides each as `trace` shows it for `steps`.

    It gives None if those steps compiled, or if following their lines slowed the model much. So it does for a
    job under another backend than Inductor, whose graphs have no ranges.
    """
    typical, profiled = observed.typical_step(rows), [row for row in rows if row["step"] in steps.ends_ns]
    if typical is None or typical.caveat or not profiled or any(row["compile_us"] for row in profiled):
        return None
    spans = attribution.spans_of(trace["traceEvents"])
    is_compiled = any(span.name.startswith(attribution.COMPILED_FRAME) for span in spans)
    if is_compiled and not any(span.name.startswith(attribution.INDUCTOR_CALL) for span in spans):
        return None
    traced = _by_phase(steps, spans, trace.get("baseTimeNanoseconds", 0), is_compiled=is_compiled)
    traced_us = sum(sum(traced[phase].values()) for phase in _THE_MODEL) / len(steps.ends_ns)
    if traced_us >= NOTABLE_OVERHEAD * sum(typical.phases_us[phase] for phase in _THE_MODEL):
        return None
    times: Times = defaultdict(float)
    for phase, phase_us in typical.phases_us.items():
        own = traced[phase] or {attribution.OUTSIDE_PYTHON: 1}
        for label, time_us in own.items():
            if phase in _OUTSIDE_THE_MODEL and label.part == attribution.OUTSIDE:
                label = Label(attribution.OUTSIDE, _OUTSIDE_THE_MODEL[phase])
            times[label] += phase_us * time_us / sum(own.values())
    return times


def _by_phase(
    steps: ProfiledSteps, spans: Sequence[Span], base_ns: int, *, is_compiled: bool
) -> defaultdict[str, Times]:
    spans = sorted((s for s in spans if not s.name.startswith("ProfilerStep#")), key=lambda s: s.start_us)
    starts_us, end_ns = [span.start_us for span in spans], max(steps.ends_ns.values())
    phases = [entry for entry in steps.phases if entry[0] < end_ns]
    found: defaultdict[str, Times] = defaultdict(lambda: defaultdict(float))
    for (start_ns, phase), (stop_ns, _) in zip(phases, [*phases[1:], (end_ns, "")], strict=True):
        start_us, stop_us = (start_ns - base_ns) / 1000, (stop_ns - base_ns) / 1000
        inside = spans[bisect.bisect_left(starts_us, start_us) : bisect.bisect_left(starts_us, stop_us)]
        is_eager_model = not is_compiled and phase in _THE_MODEL
        for label, time_us in (
            Attribution().times(inside, start_us, stop_us, is_in_graph=is_eager_model).items()
        ):
            found[phase][label] += time_us
    return found
