"""Follow-up comparisons: what splitting costs, what checkpoints save, and what a mix of backends gains."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from workbench.analysis.best import best_backends, best_single
from workbench.backends.backend import Backend
from workbench.backends.composite import Composite
from workbench.backends.mixed import MixedBackend
from workbench.compat.dynamo.tracing import as_traced
from workbench.compat.fx.checkpoints import regions_of
from workbench.distributed import lockstep
from workbench.measure.outcome import Measurement, Outcome
from workbench.measure.settings import HEADLINE_PATIENCE
from workbench.measure.variant import Variant
from workbench.session.results import Contrast, Results
from workbench.session.session import Session
from workbench.session.tables.graphs import split_tables
from workbench.session.tables.timings import timings_table, totals_table
from workbench.split.subgraphs import Replay
from workbench.transforms.checkpoints import without_checkpoints

_WITHOUT_CHECKPOINTS = "no checkpoints"


def wanted(session: Session, results: Results) -> Iterator[tuple[str, Callable[[], Iterator[Contrast]]]]:
    """The contrasts that this run calls for, each with a name that is the same on all ranks."""
    options, partition = results.options, results.partition
    for whole in partition.unsplit:
        key, count = partition.keys[whole.subgraph], len(partition.subgraphs_of[whole.subgraph])
        if options.split == "thunder" and count > 1:
            yield f"cuts {key}", functools.partial(_cost_of_splitting, session, whole)
        may_compile_whole = options.end_to_end or count == 1
        if may_compile_whole and whole.subgraph.gradient_outputs and regions_of(whole.subgraph.fx.module):
            yield f"checkpoints {key}", functools.partial(_saving_of_checkpoints, session, results, whole)
    if options.mix and session.step is not None and partition.subgraphs:
        yield "mix", functools.partial(_gain_of_mix, session, results)


def _cost_of_splitting(session: Session, whole: Replay) -> Iterator[Contrast]:
    subgraphs = session.split().subgraphs_of[whole.subgraph]
    for label, backend in session.backends.items():
        choices = {node.name: (each, backend.compile) for each in subgraphs for node in each.fx.nodes}
        split = dataclasses.replace(backend, compile=lambda module, inputs, c=choices: Composite(module, c))  # type: ignore[misc]
        with session.replaying(whole) as workload:
            outcomes = session.compare_backends(workload, {label: backend, f"{label} by subgraph": split})
        yield from _by_phase("split", whole.subgraph.graph, label, "the whole graph", *outcomes.values())


def _gain_of_mix(session: Session, results: Results) -> Iterator[Contrast]:
    tables, timings = split_tables(results.partition), timings_table(results)
    singles = lockstep.gather(
        "the best backend", best_single(totals_table(results, timings, tables["subgraphs"]))
    )
    single = None if None in singles else singles[0]
    best = best_backends(timings, tables["subgraphs"])
    if single is None or lockstep.everyone("a mix", set(best["backend"].dropna()) <= {single}):
        why = (
            f"{single} is the fastest for every subgraph"
            if single
            else "no backend is correct on the whole step"
        )
        nothing = Measurement("skipped", why)
        yield Contrast("mix", None, "mixed", single, "step", nothing, nothing)
        return
    compiler = MixedBackend(best, tables["nodes"], session.backends, single)
    mixed = Backend(compiler, release=compiler.release)
    pair = {single: session.backends[single], "the best mix": mixed}
    outcomes = session.compare_backends(session.step_workload(), pair, HEADLINE_PATIENCE)
    yield from _by_phase("mix", None, "mixed", single, *outcomes.values())


def _by_phase(
    kind: str, graph: str | None, backend: str, against: str, base: Outcome, other: Outcome
) -> Iterator[Contrast]:
    for phase, measurement in other.phases.items():
        yield Contrast(kind, graph, backend, against, phase, measurement, base.phases[phase])


def _saving_of_checkpoints(session: Session, results: Results, whole: Replay) -> Iterator[Contrast]:
    """Measures the graph's peak with its checkpoints and without, under each backend that was correct."""
    subgraph = whole.subgraph
    measured = results.by_fingerprint.get(subgraph.fingerprint, {})
    with session.replaying(whole) as workload:
        for label, backend in session.backends.items():
            has_worked = lockstep.everyone("whether the backend works", results.has_worked(subgraph, label))
            if backend.cuda_graphs or backend.settings or not has_worked or session.settings.is_out_of_time():
                continue
            inlined = Backend(functools.partial(_compile_inlined, backend))
            other = f"{label} with {_WITHOUT_CHECKPOINTS}"
            variants = [Variant(other, workload, inlined, check=None)]
            known_bytes = measured[label].total_peak_bytes if label in measured else None
            if lockstep.anyone("the peak with checkpoints", known_bytes is None):
                variants.insert(0, Variant(label, workload, backend, check=None))
            outcomes = session.compare(variants, is_timed=False)
            kept = _peak(outcomes[label]) if label in outcomes else Measurement(peak_bytes=known_bytes)
            yield Contrast(
                "checkpoint",
                subgraph.graph,
                label,
                _WITHOUT_CHECKPOINTS,
                "step",
                kept,
                _peak(outcomes[other]),
            )


def _compile_inlined(backend: Backend, module: Any, example_inputs: Any) -> Callable[..., Any]:
    return (backend.compile or as_traced)(without_checkpoints(module), example_inputs)


def _peak(outcome: Outcome) -> Measurement:
    return outcome.first_problem() or Measurement(peak_bytes=outcome.total_peak_bytes)
