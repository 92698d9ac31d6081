"""Joins a session's memory timelines, and adds peaks to `totals` and costs to `nodes`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import pandas as pd

from workbench.measure.optimizers import OptimizerMemory
from workbench.record import schema
from workbench.record.memory_history import BEFORE, TEMPORARIES, History, concatenate
from workbench.session.memory_profile import Timelines
from workbench.session.results import Results

Histories = dict[tuple[str, str], History]
"""By backend and source."""


def joined_histories(timelines: Sequence[Timelines], optimizers: OptimizerMemory) -> Histories:
    """The history of the step, for each backend and source that all of the timelines have."""
    of_optimizers = [part for part in timelines if part.compile_id in optimizers.compile_ids]
    of_model = [part for part in timelines if part.compile_id not in optimizers.compile_ids]
    keys = timelines[0].histories if timelines else ()
    return {
        key: _joined(
            [part.histories[key] for part in of_model],
            [*(_added_by(part.histories[key]) for part in of_optimizers), *optimizers.steps],
            optimizers,
        )
        for key in keys
        if all(key in part.histories for part in timelines)
    }


def _joined(parts: Sequence[History], steps: Sequence[History], optimizers: OptimizerMemory) -> History:
    if len(parts) == 1:
        history = concatenate([*parts, *steps], frees=False)
    else:
        last = concatenate([History(optimizers.inputs, times_us=[0.0]), *steps], frees=False)
        history = concatenate([*parts, last] if steps else parts, frees=True)
    history.blocks[:0] = [dataclasses.replace(block, born=BEFORE) for block in optimizers.state]
    return history


def _added_by(graph: History) -> History:
    """An optimizer's graph reads a weight, its gradient and its state, which the timeline has already."""
    blocks = [
        dataclasses.replace(block, category=TEMPORARIES) for block in graph.blocks if block.born != BEFORE
    ]
    return concatenate([dataclasses.replace(graph, blocks=blocks)], frees=True)


def with_peaks(totals: pd.DataFrame, histories: Histories, optimizers: OptimizerMemory) -> pd.DataFrame:
    rows = schema.records(totals)
    for row in rows:
        measured, predicted = (
            histories.get((row["backend"], source)) for source in ("measured", "predicted")
        )
        if row["peak_bytes"] is None:
            continue
        if measured is not None and optimizers.steps:
            row["peak_bytes"] = measured.peak_bytes()
        if predicted is not None and row["peak_bytes"]:
            row["predicted_peak_bytes"] = predicted.peak_bytes()
            row["prediction_error"] = row["predicted_peak_bytes"] / row["peak_bytes"] - 1
    return schema.make_table("totals", rows)


def eager_flops(results: Results, breaks: pd.DataFrame) -> dict[str, Any]:
    """The part of `meta` with the whole step's FLOPs, if some of the step may be in no graph."""
    counted = [part.flops for part in results.timelines if part.flops is not None]
    may_differ = len(breaks) or results.options.loss is not None or not results.partition.subgraphs
    return {"eager_flops": counted[0]} if counted and may_differ else {}


def with_costs(
    nodes: pd.DataFrame, results: Results, backend: str | None, events: pd.DataFrame | None
) -> pd.DataFrame:
    """`events` are those of `backend`, which runs each node eagerly."""
    costs: list[dict[str, Any]] = []
    for subgraph in results.partition.subgraphs:
        counted = results.node_costs.get(subgraph.fingerprint)
        costs += counted.rows if counted else [{}] * len(subgraph.fx.nodes)
    table = nodes.assign(**pd.DataFrame(costs, index=nodes.index))
    if backend is not None and events is not None:
        excerpts = (
            pair for each in results.by_fingerprint.values() for pair in each[backend].excerpts.items()
        )
        incomplete = {
            (subgraph.id, phase) for (subgraph, phase), excerpt in excerpts if not excerpt.is_complete
        }
        is_gpu = events["device"] != "cpu"
        work = events[is_gpu if is_gpu.any() else events["kind"].isin(["op", "kernel"])]
        for phase, column in (("forward", "fwd_us"), ("backward", "bwd_us")):
            by_node = work[work["phase"] == phase].groupby(["subgraph", "nodes"], observed=True)
            times_us = by_node["self_us"].sum().to_dict()
            traced = set(events.loc[events["phase"] == phase, "subgraph"].dropna())
            traced = {subgraph for subgraph in traced if (subgraph, phase) not in incomplete}
            keys = zip(table["subgraph"], table["node"], strict=True)
            table[column] = [times_us.get(key, 0.0) if key[0] in traced else None for key in keys]
    return schema.conform("nodes", table)
