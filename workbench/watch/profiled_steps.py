"""Turns the profiler's record of a few real steps into a Chrome trace and a memory history."""

from __future__ import annotations

import bisect
import math
from typing import Any

from workbench.compat.runtime.allocations import OWN
from workbench.importers.chrome_trace.event import Mark
from workbench.importers.chrome_trace.parser import read_json
from workbench.measure.allocation_history import Origins, history_of
from workbench.record.memory_history import BEFORE, INPUTS, OPTIMIZER, OTHER, Block, History, Origin
from workbench.watch.step_profiler import ProfiledSteps

_LEFT_OUT = ("Trace", "overhead")
_ON_THE_HOST = ("cpu_op", "user_annotation")


def _phase_at(steps: ProfiledSteps, time_ns: float) -> str:
    position = bisect.bisect(steps.phases, time_ns, key=lambda entry: entry[0])
    return steps.phases[position - 1][1] if position else "other"


def memory_history(steps: ProfiledSteps) -> History | None:
    if not steps.has_allocations or steps.start_bytes is None:
        return None
    residents = {
        each.address: Block(each.size_bytes, origin=Origin(each.module), category=each.category)
        for each in steps.residents
    }
    seen = set(residents)
    for (
        event
    ) in steps.log.allocations:  # An older block, such as the last step's loss, shows when it is freed.
        if event.size_bytes < 0 and event.address not in seen:
            residents[event.address] = Block(-event.size_bytes, category=OTHER)
        seen.add(event.address)
    history = history_of(steps.log, steps.start_ns, max(steps.ends_ns.values()), steps.places, residents)
    for block in history.blocks:
        if (
            block.born != BEFORE
            and _phase_at(steps, steps.start_ns + 1000 * history.times_us[block.born]) == "data"
        ):
            block.category = INPUTS
    known_bytes = sum(block.size_bytes for block in history.blocks if block.born == BEFORE)
    if steps.start_bytes > known_bytes:
        history.blocks.insert(0, Block(steps.start_bytes - known_bytes, category=OTHER))
    history.categorize()
    # Optimizer state that a first step allocates gets the module of its parameter.
    modules = {each.address: each.module for each in steps.end_residents if each.category == OPTIMIZER}
    new_blocks = [block for block in history.blocks if block.born != BEFORE]
    born = (
        event for event in steps.log.allocations if event.size_bytes > 0 and event.time_ns >= steps.start_ns
    )
    for block, event in zip(new_blocks, born, strict=False):
        if block.died == math.inf and event.address in modules:
            block.category, block.origin = OPTIMIZER, block.origin._replace(module=modules[event.address])
    return history


def chrome_trace(steps: ProfiledSteps) -> dict[str, Any] | None:
    """Each operator gets its phase, module and line, and each step a marker."""
    if steps.trace_file is None:
        return None
    trace, origins = read_json(steps.trace_file), Origins(steps.log, steps.places)
    base_ns, end_ns = trace.get("baseTimeNanoseconds", 0), max(steps.ends_ns.values())
    events, lane = [], None
    for event in trace["traceEvents"]:
        if event.get("cat") in _LEFT_OUT or event.get("name", "").startswith(OWN) or event["ph"] == "i":
            continue
        if event["ph"] == "X" and event.get("cat") in _ON_THE_HOST:
            time_ns = base_ns + round(1000 * event["ts"])
            if time_ns > end_ns or (phase := _phase_at(steps, time_ns)) == "workbench":
                continue
            module, file, line, _ = origins.at(time_ns)
            event.setdefault("args", {})["workbench"] = Mark(phase=phase, module=module, file=file, line=line)
            lane = lane or {key: event[key] for key in ("pid", "tid")}
        events.append(event)
    if lane is None:
        return None
    starts_ns = [steps.start_ns, *steps.ends_ns.values()]
    for (step, stop_ns), start_ns in zip(steps.ends_ns.items(), starts_ns, strict=False):
        times = {"ts": (start_ns - base_ns) / 1000, "dur": (stop_ns - start_ns - 1) / 1000}
        events.append({"ph": "X", "cat": "user_annotation", "name": f"ProfilerStep#{step}", **lane, **times})
    # The file's name is that of a temporary folder.
    return {**{key: value for key, value in trace.items() if key != "traceName"}, "traceEvents": events}
