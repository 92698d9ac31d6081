"""Runs whose traced times are made up, so that tests of a diff time nothing."""

import itertools
from pathlib import Path

import workbench as wb
from tests.traces import imported, span, step, text_of
from workbench.analysis.operators import summarize
from workbench.analysis.steps import step_table
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.parser import parse_trace
from workbench.record import schema
from workbench.record.writer import all_or_nothing


def trace_of_steps(folder, times_us, name="trace.json"):
    """`times_us` maps an operator to its time in each step. None leaves it out of that step."""
    events, now = [], 0
    for number, times in enumerate(zip(*times_us.values(), strict=True)):
        start = now
        for operator, time_us in zip(times_us, times, strict=True):
            if time_us is not None:
                events.append(span(operator, now + 1, time_us))
                now += time_us + 2
        events.append(step(number, start, (now := now + 1) - start - 0.5))
    return imported(folder, events, name)


def profiled(store, backends, *, blocks=1, timed=None):
    """Stores a run of equal `blocks`. `backends` maps a label to the work of a block.

    That maps ``"nodes operator"`` to the time of each execution. The first ones are those of the blocks, and
    the rest are repeats. `timed` has the median and the spread of the timed rounds.
    """
    old = wb.load("two ranks", Path(__file__).parent / "record" / "format_2").rank(0)
    names = dict.fromkeys(n for work in backends.values() for key in work for n in key.split()[0].split(","))
    ids = [f"g0.s{block}" for block in range(blocks)]
    median_us, spread_us = timed or (None, None)
    rows = {
        "subgraphs": [
            {"graph": "g0", "subgraph": each, "label": each, "measured_as": ids[0], "calls": 1}
            for each in ids
        ],
        "nodes": [
            {"graph": "g0", "subgraph": each, "node": f"{name}_{block}", "target": name}
            | {"module": f"blocks.{block}.{name}", "file": "/secret/model.py", "line": line}
            for block, each in enumerate(ids)
            for line, name in enumerate(names, 10)
        ],
        "timings": [
            {"graph": "g0", "subgraph": each, "backend": label, "phase": "forward", "status": "ok"}
            | {"median_us": median_us, "spread_us": spread_us, "rounds": 15}
            for each, label in itertools.product(ids, backends)
        ],
    }
    tables = {name: [schema.make_table(name, own)] for name, own in rows.items()}
    for label, work in backends.items():
        executions = range(len(next(iter(work.values()))))
        for name, chosen in (("events", executions[:blocks]), ("repeats", executions[blocks:])):
            if chosen:
                text = text_of(list(_events(work, chosen, blocks))).encode()
                events = parse_trace(iter([text]), Damage()).events
                made = {name: events}
                if name == "events":
                    made |= {"ops": summarize(events), "steps": step_table(events)}
                for key, table in made.items():
                    tables.setdefault(key, []).append(table.assign(backend=label, rank_id=0))
    meta = {key: value for key, value in old.meta.items() if key not in ("rank_id", "world_size")}
    with all_or_nothing(store, "made up", {**meta, "backends": list(backends)}) as writer:
        for name, parts in tables.items():
            with writer.table_in_parts(name) as add:
                for part in parts:
                    add(part)
        writer.finish(status="complete")
    return wb.load(writer.id, store)


def _events(work, executions, blocks):
    now = 0
    for number, own in itertools.groupby(executions, lambda execution: execution // blocks):
        start = now
        for execution, (key, times_us) in itertools.product(own, work.items()):
            (nodes, operator), block = key.split(" ", 1), execution % blocks
            mark = {"subgraph": f"g0.s{block}", "phase": "forward", "is_kernel": operator.startswith("cpp_")}
            mark["nodes"] = ",".join(f"{node}_{block}" for node in nodes.split(","))
            yield span(operator, now + 1, times_us[execution], workbench=mark)
            now += times_us[execution] + 2
        yield step(number, start, (now := now + 1) - start - 0.5)
