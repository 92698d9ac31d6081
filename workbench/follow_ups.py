"""Questions that the main comparison raises: what the cuts cost, what checkpoints save, what a mix gains."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from workbench.analysis.best import best_backends, best_single
from workbench.backends.backend import Backend
from workbench.backends.composite import Composite
from workbench.backends.mixed import MixedBackend
from workbench.compat.checkpoints import regions_of
from workbench.compat.tracing import as_traced
from workbench.dynamo.step import Step
from workbench.measure.comparison import Bench, Measurement, Outcome, compare
from workbench.measure.failures import classify
from workbench.measure.memory import measure_peaks
from workbench.measure.replay import SubgraphWorkload
from workbench.measure.whole_step import StepWorkload
from workbench.measure.workload import Runner
from workbench.ranks import lockstep
from workbench.split.subgraphs import Replay
from workbench.state.vault import Vault
from workbench.tabulate import Contrast, Ledger
from workbench.transforms.checkpoints import without_checkpoints

Job = Callable[[], None]


def jobs(
    ledger: Ledger, bench: Bench, step: Step | None, tables: Mapping[str, pd.DataFrame]
) -> Iterator[tuple[str, Job]]:
    """The follow-ups that this run calls for, by name. Each adds its rows to `ledger.contrasts`."""
    options = ledger.options
    for whole in ledger.partition.unsplit:
        key = ledger.partition.keys[whole.subgraph]
        pieces = ledger.partition.pieces_of[whole.subgraph]
        if options.split == "thunder" and len(pieces) > 1:
            yield f"cuts {key}", functools.partial(_cost_of_cuts, whole, ledger, bench)
        may_compile_whole = options.end_to_end or len(pieces) == 1
        if may_compile_whole and whole.subgraph.gradient_outputs and regions_of(whole.subgraph.piece.module):
            yield f"checkpoints {key}", functools.partial(_saving_of_checkpoints, whole, ledger, bench)
    if options.mix and step is not None and ledger.partition.subgraphs:
        yield "mix", functools.partial(_gain_of_mix, step, ledger, bench, tables)


def _cost_of_cuts(whole: Replay, ledger: Ledger, bench: Bench) -> None:
    pieces = ledger.partition.pieces_of[whole.subgraph]
    for label, backend in bench.backends.items():
        choices = {node.name: (piece, backend.compile) for piece in pieces for node in piece.piece.nodes}
        in_turn = dataclasses.replace(backend, compile=lambda module, inputs, c=choices: Composite(module, c))  # type: ignore[misc]
        pair = {label: backend, f"{label} in pieces": in_turn}
        with contextlib.closing(Vault()) as vault:
            outcomes = compare(SubgraphWorkload(whole, vault, {}), dataclasses.replace(bench, backends=pair))
        ledger.contrasts += _contrasts(
            "split", whole.subgraph.graph, label, "the whole graph", *outcomes.values()
        )


def _gain_of_mix(step: Step, ledger: Ledger, bench: Bench, tables: Mapping[str, pd.DataFrame]) -> None:
    singles = lockstep.gather("the best backend", best_single(tables["totals"]))
    single = None if None in singles else singles[0]
    best = best_backends(tables["timings"], tables["subgraphs"])
    if single is None or lockstep.everyone("a mix", set(best["backend"].dropna()) <= {single}):
        why = (
            f"{single} is the fastest for every subgraph"
            if single
            else "no backend is correct on the whole step"
        )
        nothing = Measurement("skipped", why)
        ledger.contrasts.append(Contrast("mix", None, "mixed", single, "step", nothing, nothing))
        return
    mixed = Backend(MixedBackend(best, tables["nodes"], bench.backends, single))
    pair = {single: bench.backends[single], "the best mix": mixed}
    outcomes = compare(StepWorkload(step), dataclasses.replace(bench, backends=pair, patience=10))
    ledger.contrasts += _contrasts("mix", None, "mixed", single, *outcomes.values())


def _contrasts(
    kind: str, graph: str | None, backend: str, against: str, base: Outcome, other: Outcome
) -> list[Contrast]:
    return [
        Contrast(kind, graph, backend, against, phase, m, base.phases[phase])
        for phase, m in other.phases.items()
    ]


def _saving_of_checkpoints(whole: Replay, ledger: Ledger, bench: Bench) -> None:
    """Weighs the graph with its checkpoints and without, under each backend that has worked on it."""
    subgraph = whole.subgraph
    measured = ledger.by_fingerprint.get(subgraph.fingerprint, {})
    with contextlib.closing(Vault()) as vault:
        workload = SubgraphWorkload(whole, vault, {})
        for label, backend in bench.backends.items():
            has_worked = lockstep.everyone("the backend's standing", ledger.has_worked(subgraph.graph, label))
            if backend.cuda_graphs or not has_worked or bench.is_out_of_time():
                continue
            bench.announce(f"weighing the checkpoints of {subgraph.graph} under {label}")
            known = measured[label].total_peak_bytes if label in measured else None
            is_unknown = lockstep.anyone("the peak with checkpoints", known is None)
            kept = _weigh(workload, backend) if is_unknown else Measurement(peak_bytes=known)
            dropped = _weigh(workload, Backend(functools.partial(_compile_inlined, backend)))
            ledger.contrasts.append(
                Contrast("checkpoint", subgraph.graph, label, "no checkpoints", "step", kept, dropped)
            )


def _compile_inlined(backend: Backend, module: Any, example_inputs: Any) -> Callable[..., Any]:
    return (backend.compile or as_traced)(without_checkpoints(module), example_inputs)


def _weigh(workload: SubgraphWorkload, backend: Backend) -> Measurement:
    try:
        with lockstep.attempt("the weighing"):
            workload.survey()
            run = Runner(workload, workload.compile(backend))
            run()
            peaks = measure_peaks(run, workload.footprint.device())
    except Exception as error:
        return Measurement(*classify(error))
    return Measurement(peak_bytes=workload.footprint.resident_bytes() + peaks.overall if peaks else None)
