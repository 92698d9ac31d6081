"""The stages in order: capture, split, compile and measure, store."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workbench import follow_ups, tabulate
from workbench.backends import registry
from workbench.backends.head_start import HeadStart
from workbench.chatter import Chatter
from workbench.company import Company
from workbench.compat import callbacks, collectives, module_calls, provenance
from workbench.dynamo.captured import Capture
from workbench.dynamo.fsdp_check import FsdpCheck
from workbench.dynamo.sources import Watcher, capture_step
from workbench.dynamo.step import Step, name_of
from workbench.errors import OptionError, OtherRankError, UnavailableError
from workbench.journal import Journal, Progress
from workbench.measure.comparison import OUT_OF_BUDGET, Bench, compare
from workbench.measure.optimizers import OptimizerWatch
from workbench.measure.replay import SubgraphWorkload, SymbolicCache
from workbench.measure.whole_step import StepWorkload
from workbench.memory_ledger import MemoryLedger, Optimizers
from workbench.options import Options
from workbench.ranks import lockstep
from workbench.record.schema import Finding
from workbench.split.partition import partition
from workbench.split.subgraphs import Replay
from workbench.state.ambient import Ambient
from workbench.state.randomness import RandomState
from workbench.state.vault import Vault

# The verdict on the whole is the one that people act on, so a close call there gets more rounds.
_HEADLINE_PATIENCE = 10
_WARM_RUNS = 3
_GRAPHS_ALONE = Finding(
    "graphs-alone",
    "info",
    "Times and peaks are those of the graphs alone, without the collectives and buffers of DDP or FSDP.",
    "wb.profile measures each rank's whole step.",
)


class Pipeline:
    """Makes one run. Wrong options are refused here, before any work."""

    def __init__(self, options: Options, progress: Progress) -> None:
        self._options = options
        self._backends = registry.resolve(options.backends, post_graph=options.post_graph)
        if self._backends:
            provenance.load_inductor()  # now, so that it is in no backend's compile time
        self._head_start = HeadStart(self._backends)
        self._chatter = Chatter()
        self._vault = Vault()
        self._symbolic: SymbolicCache = {}
        self._wants_memory = options.memory and bool(self._backends)
        self._memory = MemoryLedger(self._backends)
        self._fsdp = FsdpCheck()
        terms = {
            name: getattr(options, name)
            for name in ("end_to_end", "mix", "trace", "memory", "snapshot", "budget_s")
        }
        self._company = Company(options.all_ranks, {"backends": list(self._backends), **terms})
        self.journal = Journal(options, self._backends, progress, self._chatter, self._memory, self._company)

    def profile(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        deadline_s = self._deadline_s()
        self._company.purpose = self._options.name or name_of(fn)
        with (
            contextlib.closing(self._vault),
            self.journal.keeping(),
            _outside_any_capture(),
            self._company.together(),
        ):
            self._company.require_equal_terms()
            step = Step(fn, args, kwargs, self._options, self._vault)

            def begin(capture: Capture) -> None:
                device = step.state.footprint.device()
                self.journal.begin(self._explained(capture), step.name, step.description, device)

            try:
                # The user's code is seen and heard once. After that it repeats, among the libraries' chatter.
                with self._fsdp.watching():
                    step.survey()
                with self._chatter.diverted():
                    self.journal.announce("capturing graphs")
                    if self._options.budget_s is None:  # A budget may never reach the backend.
                        self._head_start.begin(step.state.footprint.device())
                    capture = capture_step(
                        step,
                        self._vault,
                        self._chatter,
                        warm_runs=_WARM_RUNS if self._backends else 1,
                        decide=functools.partial(lockstep.anyone, "the times of breaks"),
                        keep=begin,
                        settle=self._head_start.wait,
                    )
                    begin(capture)
                    if self._wants_memory:
                        self._memory.add_optimizers(step.state.optimizers())
                    self._measure(capture, step, deadline_s)
            finally:
                step.close()

    @contextlib.contextmanager
    def capture(self) -> Iterator[None]:
        if self._options.loss is not None:
            raise OptionError(
                "capture takes no loss: it records the backward pass that the code itself runs."
            )
        if self._options.mix:
            raise OptionError(
                "capture takes no mix=True: a mix is measured on your function, so use profile."
            )
        watcher = Watcher(self._vault, self._chatter, self._options.dynamic)
        optimizers = OptimizerWatch()
        self._company.purpose = self._options.name

        def begin(capture: Capture) -> None:
            description = watcher.describe_step(self._options.backward)
            self.journal.begin(self._explained(capture), watcher.name, description, watcher.device)

        with (
            collectives.outliving_the_block() as keeping_the_group,
            contextlib.closing(self._vault),
            self.journal.keeping(),
        ):
            try:
                with (
                    keeping_the_group,
                    self._fsdp.watching(),
                    watcher.watching(),
                    optimizers.watching(measures=self._wants_memory),
                ):
                    yield
            except BaseException:
                partial = watcher.result()
                if partial.graphs or any(finding.code == "dynamo-error" for finding in partial.findings):
                    begin(partial)
                raise
            capture = watcher.result()
            with _outside_any_capture(), self._company.together(), self._chatter.diverted():
                deadline_s = self._deadline_s()
                begin(capture)
                self._company.require_equal_terms()
                state = optimizers.state(watcher.modules.values(), watcher.device)
                self._memory.optimizers = Optimizers(
                    state, optimizers.steps(), optimizers.inputs(watcher.device)
                )
                self._memory.add_optimizers(optimizers.optimizers())
                self._measure(capture, None, deadline_s)

    def _explained(self, capture: Capture) -> Capture:
        return dataclasses.replace(capture, findings=self._fsdp.explaining(capture.findings))

    def _measure(self, capture: Capture, step: Step | None, deadline_s: float) -> None:
        options, journal = self._options, self.journal
        journal.announce("splitting graphs")
        pieces = partition(capture, options, self._vault, backward=options.backward if step is None else None)
        ledger = tabulate.Ledger(pieces, list(self._backends), options, replays_graphs=step is None)
        journal.note(self._remarks(capture, step))
        journal.record_split(ledger)
        bench = Bench(
            self._backends,
            options.rtol,
            options.atol,
            deadline_s,
            snapshots=options.snapshot,
            announce=journal.announce,
            log=self._chatter.add,
            head_start_s=self._head_start.seconds,
        )

        parts = [
            (pieces.keys[replay.subgraph], functools.partial(self._compare_replay, replay, bench, ledger))
            for replay in pieces.costliest_first()
        ]
        whole: list[tuple[str, follow_ups.Job]] = []
        if options.end_to_end and step is not None:
            headline = dataclasses.replace(bench, patience=_HEADLINE_PATIENCE)
            whole.append(("step", functools.partial(self._compare_step, step, headline, ledger)))
        for replay in pieces.unsplit if options.end_to_end and step is None else ():
            headline = dataclasses.replace(bench, patience=max(_HEADLINE_PATIENCE / len(pieces.unsplit), 1))
            job = functools.partial(self._compare_replay, replay, headline, ledger, is_whole=True)
            whole.append((f"whole {pieces.keys[replay.subgraph]}", job))
        # The whole goes first, so that the kernels of its parts are in no cache when its compile is timed.
        # Under a budget it goes last, because it alone could use the budget up.
        jobs = whole + parts if options.budget_s is None else parts + whole
        jobs += follow_ups.jobs(ledger, bench, step, journal.tables)
        self._work_through(jobs if self._backends else [], bench, ledger)

    def _work_through(
        self, jobs: list[tuple[str, follow_ups.Job]], bench: Bench, ledger: tabulate.Ledger
    ) -> None:
        for done, (position, company) in enumerate(lockstep.schedule("the jobs", [name for name, _ in jobs])):
            try:
                with company, lockstep.attempt("a job"):
                    if bench.is_out_of_time():
                        ledger.pending_reason = OUT_OF_BUDGET
                        self.journal.record_measurements(ledger, bench.startup_s)
                        break
                    self.journal.count(done, len(jobs))
                    jobs[position][1]()
            except OtherRankError as error:
                ledger.pending_reason = str(error)
            self.journal.record_measurements(ledger, bench.startup_s)

    def _remarks(self, capture: Capture, step: Step | None) -> Iterator[Finding]:
        if self._company.is_distributed and self._wants_memory and step is None:
            yield _GRAPHS_ALONE
        for remarks in dict.fromkeys(
            backend.remarks for backend in self._backends.values() if backend.remarks
        ):
            with contextlib.suppress(UnavailableError):  # its rows will say so
                yield from (finding for graph in capture.graphs for finding in remarks(graph.module))

    def _compare_replay(
        self, replay: Replay, bench: Bench, ledger: tabulate.Ledger, *, is_whole: bool = False
    ) -> None:
        key, pieces = replay.subgraph.fingerprint, ledger.partition
        if lockstep.anyone("a comparison", key not in ledger.by_fingerprint):
            to_trace = pieces.equals(key) if self._options.trace else ()
            with contextlib.closing(Vault()) as vault:
                workload = SubgraphWorkload(
                    pieces.replays.get(key, replay),
                    vault,
                    self._symbolic,
                    to_trace,
                    with_history=is_whole and self._wants_memory,
                )
                ledger.by_fingerprint[key] = outcomes = compare(workload, bench)
                if workload.with_history:
                    self._memory.add_whole(workload, outcomes)
                if self._wants_memory and lockstep.anyone(
                    "costs", key in pieces.replays and _any_ran(outcomes)
                ):
                    self._memory.add_piece(workload)

    def _compare_step(self, step: Step, bench: Bench, ledger: tabulate.Ledger) -> None:
        if not lockstep.anyone("the whole step", ledger.partition.subgraphs):
            uncompiled = {
                label: backend for label, backend in bench.backends.items() if backend.compile is None
            }
            bench = dataclasses.replace(bench, backends=uncompiled)
        if bench.backends:
            ledger.step = compare(workload := StepWorkload(step, with_history=self._wants_memory), bench)
            if self._wants_memory:
                self._memory.add_whole(workload, ledger.step)

    def _deadline_s(self) -> float:
        return math.inf if self._options.budget_s is None else time.perf_counter() + self._options.budget_s


def _any_ran(outcomes: tabulate.Outcomes) -> bool:
    return any(m.median_us is not None for outcome in outcomes.values() for m in outcome.phases.values())


@contextlib.contextmanager
def _outside_any_capture() -> Iterator[None]:
    """Hides our own calls from a `capture` around us, and leaves generators and modes as they were."""
    random_state = RandomState()
    try:
        with callbacks.unrouted(), module_calls.undiverted(), Ambient.current().applied():
            yield
    finally:
        random_state.restore()
