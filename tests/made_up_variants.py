"""Benchmarks, sweeps and tuned runs whose figures are made up, so that a test knows each of them."""

import itertools

import pandas as pd

import workbench as wb
from tests.stored import USUAL_META
from tests.traces import span, step, text_of
from workbench.analysis.operators import summarize
from workbench.analysis.steps import step_table
from workbench.analysis.variants.headline import headline
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.parser import parse_trace
from workbench.record import schema
from workbench.record.statistics import Ratio, ratio_columns
from workbench.record.writer import all_or_nothing

MIB = 2**20
AS_IT_STANDS, DEFAULT, FROZEN = "as it stands", "torch.compile", "torch.compile + freezing"
RECIPE = """\
# 2.00× as fast </pre></script> "名"
import torch


def optimize(fn):
    return torch.compile(fn, options={"freezing": True, "a long setting": "that a terminal would wrap"})
"""


def row(ratio=None, *, margin=0.01, baseline_us=1000.0, **columns):
    """A variant that ran and agrees. Without a ratio it is the baseline."""
    is_baseline, ratio = ratio is None, ratio or 1
    return {
        "status": "ok",
        "step_us": baseline_us * ratio,
        "peak_bytes": 100 * MIB,
        "compile_s": 0.0,
        "check": "reference" if is_baseline else "elementwise",
        "relative_error": None if is_baseline else 2e-7,
        **ratio_columns(Ratio(ratio, ratio * (1 - margin), ratio * (1 + margin)), is_baseline=is_baseline),
        **columns,
    }


def without_time(status, error="an error", **columns):
    return {"status": status, "error": error, **columns}


def unpaired(step_us):
    """A variant at a point where the baseline ran out of memory."""
    return {"status": "ok", "step_us": step_us, "peak_bytes": 100 * MIB, "check": "unchecked"}


def benchmarked(store, rows, *, traces=None, findings=(), sweep=(), meta=None, **benchmark):
    """`rows` maps labels to rows. `traces` maps a label to each operator's time in each of its steps."""
    totals = _table("totals", rows)
    tables = {"totals": totals, "findings": schema.make_table("findings", findings)}
    if sweep:
        points = [_table("sweep", own).assign(**values) for values, own in sweep]
        tables["sweep"] = schema.conform("sweep", pd.concat(points, ignore_index=True))
    meta = {
        **USUAL_META,
        "backends": list(rows),
        "backend_names": dict.fromkeys(rows, "eager"),
        "benchmark": {"variants": dict.fromkeys(rows, ""), "sweep": [], "point": None}
        | {"items": None, "metric": None, **benchmark},
        **(meta or {}),
    }
    if sweep:
        meta["benchmark"]["sweep"] = list(sweep[0][0])
    meta["headline"] = headline(totals, tables.get("sweep", schema.make_table("sweep")), meta)
    store.mkdir(exist_ok=True)
    with all_or_nothing(store, "made up", meta) as writer:
        for name, table in (tables | _traced(writer, traces or {}, rows)).items():
            writer.write_table(name, table)
        writer.update()
    return wb.Run(store / writer.id)


def swept(store, values, rows_at, **more):
    """`values` maps each swept name to its values, and `rows_at` maps a point's keywords to its rows."""
    points = [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]
    sweep = [(point, rows_at(**point)) for point in points]
    point, rows = [each for each in sweep if next(iter(each[1].values()))["status"] == "ok"][-1]
    return benchmarked(store, rows, sweep=sweep, point=point, **more)


def tuned(store, rows=None, *, meta=None, traces=None, findings=(), **tune):
    """By default the winner doesn't have the lowest ratio, and the other candidates end in every way."""
    against = ratio_columns(Ratio(0.8, 0.78, 0.82))
    rows = rows or {
        AS_IT_STANDS: row(dropped="it is slower than the winner"),
        DEFAULT: row(0.625, compile_s=9.0, peak_bytes=90 * MIB, dropped="it is slower than the winner"),
        FROZEN: row(0.5, compile_s=10.0, peak_bytes=80 * MIB),
        "lucky": row(0.4, baseline_us=3000.0, dropped="fresh rounds didn't confirm it"),
        "wrong": without_time("mismatch", dropped="it gives wrong results", check="elementwise"),
        "hopeless": without_time("skipped", "its first call was slow", dropped="its first call was slow"),
    }
    tune = {"goal": "time", "memory_limit": None, "max_error": None, "budget_s": 60, "default": DEFAULT} | {
        "winner": FROZEN,
        "is_confirmed": True,
        "against_default": against,
        "recipe": RECIPE,
        **tune,
    }
    return benchmarked(store, rows, traces=traces, findings=findings, meta={"tune": tune, **(meta or {})})


def _table(name, rows):
    return schema.make_table(
        name, ({"backend": label, "basis": "step", **own} for label, own in rows.items())
    )


def _traced(writer, traces, rows):
    parts = {}
    for label, times_us in traces.items():
        text = text_of(list(_events(times_us))).encode()
        with writer.new_trace() as file:
            file.write(text)
        writer.list_trace(file, label)
        events, peak = parse_trace(iter([text]), Damage()).events, rows[label]["peak_bytes"]
        history = [(0, 0, MIB, MIB), (5, 1, peak - MIB, peak), (9, 1, MIB - peak, MIB)]
        columns = ("time_us", "allocation", "size_bytes", "allocated_bytes")
        own = {"source": "measured", "device": "cpu", "category": "temporaries"}
        memory = schema.make_table(
            "memory", [dict(zip(columns, each, strict=True)) | own for each in history]
        )
        made = {"events": events, "ops": summarize(events), "steps": step_table(events), "memory": memory}
        for name, table in made.items():
            parts.setdefault(name, []).append(schema.conform(name, table.assign(backend=label, rank_id=0)))
    return {name: pd.concat(own, ignore_index=True) for name, own in parts.items()}


def _events(times_us):
    now = 0
    for number, times in enumerate(zip(*times_us.values(), strict=True)):
        start = now
        for operator, time_us in zip(times_us, times, strict=True):
            yield span(operator, now + 1, time_us)
            now += time_us + 2
        yield step(number, start, (now := now + 1) - start - 0.5)


SLOW_TRACE = {"aten::mm": [400, 402, 401], "aten::gelu": [500, 503, 501]}
FAST_TRACE = {"aten::mm": [401, 400, 402], "aten::gelu": [50, 51, 50]}


def crossing(batch, length=1, labels=("plain", "fused")):
    """The second variant wins from 32 elements on, and the first runs out of memory at 256."""
    size = batch * length
    baseline_us, rate = 100.0 * size, lambda ratio: 1e4 / ratio
    if size >= 256:
        return dict(zip(labels, (without_time("oom"), unpaired(50.0 * size)), strict=True))
    ratio = 1.25 if size <= 4 else 1.0 if size < 32 else 0.8 if size < 64 else 0.5
    rows = (
        row(baseline_us=baseline_us, peak_bytes=2 * size * MIB, items_per_s=rate(1)),
        row(ratio, baseline_us=baseline_us, peak_bytes=1.5 * size * MIB, items_per_s=rate(ratio)),
    )
    return dict(zip(labels, rows, strict=True))
