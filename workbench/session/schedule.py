"""Runs a session's comparisons in the order that answers soonest, and has each one stored."""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from workbench.compat.runtime import profiling
from workbench.distributed import lockstep
from workbench.errors import OtherRankError, WorkbenchError, describe
from workbench.measure.device_health import require_working_gpu
from workbench.measure.settings import OUT_OF_BUDGET
from workbench.record.schema import Finding
from workbench.session.cure_trials import CureTrials
from workbench.session.fault_search import FaultSearch
from workbench.session.non_finite import first_non_finite
from workbench.session.own_backend import OwnBackendCheck
from workbench.session.results import Compared, Contrast, Results
from workbench.session.session import Session
from workbench.split.subgraphs import Replay
from workbench.state import interrupts

if TYPE_CHECKING:
    from workbench.session.run_recorder import RunRecorder

Job = Callable[[], None]
_PROFILER_ATTACHED = Finding(
    "profiler-attached",
    "info",
    "The profiler had recorded the GPU in this process before these times were measured. Its hooks stay, and "
    "slow every launch. Eager launches the most kernels, so a speed-up on small kernels may be overstated.",
    "For the most exact times, make wb.profile the first use of a profiler in a new process.",
)


class Schedule:
    """The session must have captured its graphs."""

    def __init__(self, session: Session, recorder: RunRecorder) -> None:
        self._session, self._options, self._recorder = session, session.options, recorder

    def run(self) -> None:
        session, options = self._session, self._options
        try:
            partition = session.split()
        except Exception as error:
            if isinstance(error, WorkbenchError) or callable(options.split):
                raise
            raise WorkbenchError(f"The workbench couldn't split the graphs: {describe(error)}") from error
        results = Results(partition, list(session.backends), options, replays_graphs=session.step is None)
        self._recorder.add_findings(session.backend_remarks())
        self._recorder.add_findings(first_non_finite(session))
        self._recorder.add_split(results, session.settings.startup_s)
        self._recorder.show_run()
        if (
            len(partition.subgraphs) > 1
            and options.end_to_end
            and options.budget_s is None
            and lockstep.team() is None
        ):
            with self._containing("the whole step", results):
                self._recorder.add_rough_time(session.time_eagerly())
        later: list[tuple[str, Job]] = []
        faults = FaultSearch(session, results, self._recorder.add_fault)
        jobs = self._jobs(results, faults, later) if session.backends else []
        if jobs and not session.settings.may_profile and profiling.has_profiled_gpu():
            self._recorder.add_findings([_PROFILER_ATTACHED])
        for done, (position, team) in enumerate(lockstep.schedule("the jobs", [name for name, _ in jobs])):
            try:
                with team, lockstep.attempt("a job"):
                    if session.settings.is_out_of_time():
                        results.pending_reason = OUT_OF_BUDGET
                        break
                    self._recorder.count(done, len(jobs))
                    jobs[position][1]()
            except OtherRankError as error:
                results.pending_reason = str(error)
        with self._containing("the nodes at which a backend goes wrong", results):
            faults.search_all()
        if session.backends and not session.settings.may_profile:
            for position, team in lockstep.schedule("the profiler's passes", [name for name, _ in later]):
                with contextlib.suppress(OtherRankError), team, lockstep.attempt("a job"):
                    later[position][1]()
        self._try_cures(results)

    def _try_cures(self, results: Results) -> None:
        trials = CureTrials(self._session, results)
        for diagnosis in trials.wanted():
            with self._containing("a cure", results):
                self._recorder.replace_finding(diagnosis, trials.tried(diagnosis))

    def _jobs(
        self, results: Results, faults: FaultSearch, later: list[tuple[str, Job]]
    ) -> list[tuple[str, Job]]:
        """Each with a name that is the same on all the ranks that can do it together.

        A comparison adds to `later` the job that completes it with the profiler.
        """
        from workbench.session import contrasts

        session, options, partition = self._session, self._options, results.partition

        def compare_subgraph(replay: Replay, is_whole: bool) -> None:
            subgraph = replay.subgraph
            if lockstep.anyone("a comparison", subgraph.fingerprint not in results.by_fingerprint):
                with self._containing(subgraph.title, results, subgraph.graph):
                    found = session.compare_subgraph(
                        replay, is_whole=is_whole, on_timed=self._recorder.add_verdicts
                    )
                    self._recorder.add_compared(found)
                    later.append(
                        (partition.keys[subgraph], functools.partial(profile, replay, found, is_whole))
                    )

        def compare_step() -> None:
            with self._containing("the whole step", results):
                self._recorder.add_verdicts(found := session.compare_step())
                self._recorder.add_compared(found)
                later.append(("step", functools.partial(profile, None, found, False)))

        def profile(replay: Replay | None, compared: Compared, is_whole: bool) -> None:
            with self._containing(replay.subgraph.title if replay else "the whole step", results):
                self._recorder.add_profiled(
                    session.profile_after_timing(replay, compared.outcomes, is_whole=is_whole)
                )

        def contrast(name: str, measure: Callable[[], Iterator[Contrast]]) -> None:
            with self._containing(f"the contrast {name}", results):
                for found in measure():
                    self._recorder.add_contrast(found)

        def note(check: Callable[[], list[Finding]]) -> None:
            with self._containing("your own backend", results):
                self._recorder.add_findings(check())

        stand_for_the_step = partition.unsplit if options.end_to_end and results.replays_graphs else []
        unsplit = {replay.subgraph.fingerprint for replay in stand_for_the_step}
        parts: list[tuple[str, Job]] = [
            (
                partition.keys[replay.subgraph],
                functools.partial(compare_subgraph, replay, replay.subgraph.fingerprint in unsplit),
            )
            for replay in partition.costliest_first()
        ]
        whole: list[tuple[str, Job]] = []
        if options.end_to_end and results.replays_graphs:
            for replay in partition.unsplit_costliest_first():
                job = functools.partial(compare_subgraph, replay, True)
                whole.append((f"whole {partition.keys[replay.subgraph]}", job))
        elif options.end_to_end:
            whole.append(("step", compare_step))
        # The whole step goes last, because its compile is the longest. If it is the only part too, it answers
        # just as soon.
        is_only_part = len(partition.subgraphs) == 1 and options.budget_s is None
        are_all_whole = results.replays_graphs and len(partition.subgraphs) == len(partition.unsplit)
        jobs = whole + parts if is_only_part or are_all_whole else parts + whole
        own_checks = OwnBackendCheck(session, faults).wanted()
        jobs += [(name, functools.partial(note, check)) for name, check in own_checks]
        return jobs + [
            (name, functools.partial(contrast, name, job)) for name, job in contrasts.wanted(session, results)
        ]

    @contextlib.contextmanager
    def _containing(self, part: str, results: Results, graph: str | None = None) -> Iterator[None]:
        """Turns a failure of the workbench's own into a finding. A backend's failures never get this far."""
        try:
            yield
        except WorkbenchError:
            raise
        except Exception as error:
            interrupts.check()
            require_working_gpu()
            message = f"The workbench couldn't measure {part}: {describe(error)}"
            if lockstep.team() is not None:  # The other ranks have gone on.
                raise WorkbenchError(message) from error
            assert self._session.captured is not None
            self._session.output_capture.add("".join(traceback.format_exception(error)))
            graphs = self._session.captured.capture.graphs
            where = next(((g.source.file, g.source.line) for g in graphs if g.id == graph), ())
            fix = "The traceback is in log.txt, in the run's folder."
            self._recorder.add_findings([Finding("replay-failed", "error", message, fix, *where)])
            results.pending_reason = "the workbench couldn't measure it"
