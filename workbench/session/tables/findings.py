"""The findings about a session's results that can't be read from its tables alone."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd

from workbench.diagnostics.cuda_graph_skips import skip_findings
from workbench.measure.outcome import Outcome, Outcomes
from workbench.measure.settings import OUT_OF_BUDGET
from workbench.record.schema import Finding
from workbench.session.results import Results
from workbench.session.tables.graphs import subgraph_row


def result_findings(results: Results, tables: Iterable[pd.DataFrame]) -> Iterator[Finding]:
    """`tables` are those with an `error` column."""
    options = results.options
    if results.replays_graphs and results.backends and options.memory and (why := results.why_no_peak()):
        message = f"{why}. So the backends' peaks for the whole step are unknown."
        yield Finding(
            "memory-by-graph",
            "info",
            message,
            "The table `observed` has the real peak. To compare the backends' peaks, use wb.profile.",
        )
    if any(table["error"].fillna("").str.endswith(OUT_OF_BUDGET).any() for table in tables):
        message = f"The budget of {options.budget_s:g} s was spent, and what remained was skipped."
        yield Finding("budget-spent", "warning", message, "Raise budget_s, or pick subgraphs with only=.")
    yield from _far_from_eager(results)
    yield from outcome_findings([*results.by_fingerprint.values(), results.step or {}])


def outcome_findings(compared: Sequence[Outcomes]) -> Iterator[Finding]:
    yield from _missing_figures([pair for each in compared for pair in each.items()])
    yield from _other_checks([pair for each in compared for pair in each.items() if "step" in pair[1].phases])
    yield from _without_cuda_graphs([pair for each in compared for pair in each.items()])
    for outcomes in compared:
        for backend, outcome in outcomes.items():
            for each in outcome.fallbacks if outcome.first_problem() is None else ():
                message = (
                    f"{backend} failed on a graph of {each.source.function}, so Dynamo runs that code "
                    f"eagerly, and the step's time includes it: {each.error}"
                )
                fix = "torch.compile does the same. To compile that code, rewrite what the error names."
                yield Finding("backend-fallback", "warning", message, fix, each.source.file, each.source.line)
            if outcome.trace_error is not None:
                message = f"{backend} failed in the traced pass, so it lacks ranges: {outcome.trace_error}"
                yield Finding("trace-failed", "warning", message, "Its measurements are unaffected.")


def _without_cuda_graphs(measured: Sequence[tuple[str, Outcome]]) -> Iterator[Finding]:
    for label in dict.fromkeys(label for label, outcome in measured if outcome.without_cuda_graphs):
        own = [outcome for name, outcome in measured if name == label and outcome.without_cuda_graphs]
        skips = [skip for outcome in own for skip in outcome.cuda_graph_skips]
        yield from skip_findings(label, skips, min(own[0].devices, key=lambda name: "cuda" not in name))


def _other_checks(steps: Sequence[tuple[str, Outcome]]) -> Iterator[Finding]:
    for label in dict.fromkeys(label for label, _ in steps):
        own = [outcome for name, outcome in steps if name == label and outcome.first_problem() is None]
        if precision := next((outcome.precision for outcome in own if outcome.precision), None):
            errors = [e for outcome in own if (e := outcome.phases["step"].relative_error) is not None]
            error = f"is {max(errors):.1e}" if errors else "is unknown, because it draws other random numbers"
            message = (
                f"{label} computes in {precision}, so it was checked at that precision. Its relative error "
                f"against the baseline {error}."
            )
            yield Finding("lower-precision", "info", message, "Judge that error by your model's own metric.")
        if any(outcome.lacks_counterparts for outcome in own):
            message = (
                f"Some weights of {label} equal none of the baseline's, so their gradients and updates "
                "weren't checked. Its outputs and its other gradients were."
            )
            yield Finding("partly-checked", "warning", message)


def _missing_figures(measured: Sequence[tuple[str, Outcome]]) -> Iterator[Finding]:
    if (
        len(devices := sorted({device for _, o in measured if len(o.devices) > 1 for device in o.devices}))
        > 1
    ):
        message = (
            f"The work is spread over {', '.join(devices)}. Its times come from the host's clock, and "
            "include waiting for all of them."
        )
        fix = "The workbench measures memory on one device in each process. Profile one device's part alone."
        yield Finding("several-devices", "warning", message, fix)
    for why in dict.fromkeys(outcome.why_no_peak for _, outcome in measured if outcome.why_no_peak):
        yield Finding("no-peak", "warning", f"Some peaks of memory are missing, because {why}.")
    if backends := " and ".join(dict.fromkeys(label for label, o in measured if o.lacks_reference)):
        message = (
            f"Eager runs out of memory, so there was nothing to compare the results of {backends} with. The "
            "times and peaks are measured, but those rows have the check 'unchecked'."
        )
        yield Finding("unchecked", "warning", message, "To check the results, profile a smaller batch too.")
    if backends := " and ".join(dict.fromkeys(label for label, o in measured if o.lacks_kernels)):
        message = (
            f"The profiler recorded no kernel for some launches of {backends}. The traces lack that work, "
            "and "
            "the times of kernels and nodes that need it are missing. Wall times are unaffected."
        )
        fix = "If all are missing, check that CUPTI loads and that no other profiler is using the GPU."
        yield Finding("missing-kernels", "warning", message, fix)


def _far_from_eager(results: Results) -> Iterator[Finding]:
    for backend in results.backends:
        remarks = [
            (subgraph, outcomes[backend].remark)
            for subgraph, outcomes in (*results.checked.items(), (None, results.step or {}))
            if backend in outcomes and outcomes[backend].remark
        ]
        for subgraph, remark in remarks[:1]:
            others = f" The same holds in {len(remarks) - 1} more." if remarks[1:] else ""
            message = (
                f"Under {backend}, on {subgraph.title if subgraph else 'the whole step'}, {remark}.{others}"
            )
            fix = (
                "The result depends on rounding, and a compiler may skip a cast to a lower precision. If "
                "your code relies on that cast, set torch._inductor.config.emulate_precision_casts = True."
            )
            row = subgraph_row(subgraph, subgraph) if subgraph else {}
            yield Finding("far-from-eager", "warning", message, fix, row.get("file"), row.get("line"))
