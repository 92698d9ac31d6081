"""Makes one run: calls a session's stages in order, and hands each result to the recorder."""

from __future__ import annotations

import contextlib
import functools
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from workbench.compat import patches
from workbench.compat.distributed import collectives
from workbench.compat.dynamo import callbacks
from workbench.compat.inductor import cuda_graph_steps
from workbench.compat.runtime import job_hooks, profiling
from workbench.distributed import lockstep
from workbench.distributed.coordinator import Coordinator
from workbench.dynamo.step import name_of
from workbench.errors import DeviceLostError, OptionError, OtherRankError, WorkbenchError, describe
from workbench.measure.device_health import require_working_gpu
from workbench.measure.settings import OUT_OF_BUDGET
from workbench.options import Options
from workbench.record import store
from workbench.record.schema import OBSERVED, Finding
from workbench.session.own_backend import OwnBackendCheck
from workbench.session.results import Compared, Contrast, Results
from workbench.session.session import Session
from workbench.split.subgraphs import Replay
from workbench.state import interrupts
from workbench.state.ambient import Ambient
from workbench.state.exclusive import one_thread_at_a_time
from workbench.state.randomness import generators_kept

if TYPE_CHECKING:
    from workbench.session.run_recorder import Progress, RunRecorder

Job = Callable[[], None]
_SAME_ON_ALL_RANKS = ("end_to_end", "mix", "trace", "memory", "snapshot", "budget_s")
_GRAPHS_ALONE = Finding(
    "graphs-alone",
    "info",
    "The replays' times and peaks are those of the graphs alone, without the collectives and buffers "
    "of DDP or FSDP.",
    "The table `observed` has each rank's real steps, and wb.profile replays a whole step.",
)
_PROFILER_ATTACHED = Finding(
    "profiler-attached",
    "info",
    "The profiler had recorded the GPU in this process before these times were measured. Its hooks stay, and "
    "slow every launch. Eager launches the most kernels, so a speed-up on small kernels may be overstated.",
    "For the most exact times, make wb.profile the first use of a profiler in a new process.",
)


class Pipeline:
    """Wrong options are refused here, before any work."""

    def __init__(self, options: Options, progress: Progress) -> None:
        self._options = options
        self._session = session = Session(options, self._announce)
        self._activity: str | None = None
        self._lost: DeviceLostError | None = None
        self._has_job_failed = False
        shared = {"backends": list(session.backends), **{n: getattr(options, n) for n in _SAME_ON_ALL_RANKS}}
        self._coordinator = Coordinator(options.all_ranks, shared)
        self._progress, self._start_s = progress, time.perf_counter()
        self._store = store.locate(options.store)
        store.require_writable(self._store)

    @functools.cached_property
    def recorder(self) -> RunRecorder:
        """Is made only after a watched job, because pandas and pyarrow would add 60 MiB to its memory."""
        from workbench.session.run_recorder import RunRecorder

        session = self._session
        return RunRecorder(
            self._options,
            session.backends,
            self._progress,
            session.output_capture,
            self._coordinator,
            self._store,
            self._start_s,
        )

    def _announce(self, activity: str) -> None:
        self._activity = activity
        self.recorder.announce(activity)

    def profile(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for name in ("steps", "shapes"):
            if getattr(self._options, name) is not None:
                raise OptionError(f"profile takes no {name}: it measures one call. Use capture for a job.")
        self._session.start_budget()
        self._coordinator.purpose = self._options.name or name_of(fn)
        with self._running() as start_recording:
            start_recording()
            with _outside_any_capture(), self._coordinator.as_team():
                self._coordinator.require_equal_options()
                try:
                    self._session.capture_call(fn, args, kwargs)
                finally:
                    self._store_captured()
                with self._session.output_capture.diverted():
                    self._measure()

    @contextlib.contextmanager
    def capture(self, on_window_end: Callable[[], None] | None = None) -> Iterator[None]:
        """`on_window_end` is called inside the job, once its last recorded step has ended."""
        if OBSERVED in self._session.backends:
            raise OptionError(
                f"Under capture, {OBSERVED!r} labels the real job. Give the backend another label."
            )
        if self._options.loss is not None:
            raise OptionError(
                "capture takes no loss: it records the backward pass that the code itself runs."
            )
        if self._options.mix:
            raise OptionError(
                "capture takes no mix=True: a mix is measured on your function, so use profile."
            )
        self._coordinator.purpose = self._options.name
        session = self._session
        with collectives.deferring_destroy() as keeping_the_group, self._running() as start_recording:
            try:
                try:
                    self._has_job_failed = True
                    with keeping_the_group, session.watching(on_window_end):
                        yield
                    self._has_job_failed = False
                finally:
                    start_recording()
                with _outside_any_capture(), self._coordinator.as_team(), session.output_capture.diverted():
                    session.start_budget()
                    self._store_observed()
                    self._coordinator.require_equal_options()
                    self.recorder.add_captured(session.trace_samples())
                    if self._coordinator.is_distributed and session.wants_memory:
                        self.recorder.add_findings([_GRAPHS_ALONE])
                    self._measure()
            except BaseException as error:
                if session.captured is None:
                    self._store_failed_job(error)
                raise

    @contextlib.contextmanager
    def _running(self) -> Iterator[Callable[[], None]]:
        """Gives a function that starts the recording. From then on, the workbench handles Ctrl-C."""
        with (
            self._reporting_a_lost_gpu(),
            one_thread_at_a_time(),
            interrupts.handling() as handle_interrupts,
            interrupts.ExitStack() as cleanup,
        ):
            cleanup.enter_context(patches.scope())
            cleanup.callback(self._session.close)
            with (
                self._coordinator.running(lambda error: self.recorder.note_stop(error)),
                contextlib.ExitStack() as stack,
            ):

                def start_recording() -> None:
                    handle_interrupts()
                    with interrupts.deferred():
                        stack.enter_context(self.recorder.recording())
                        stack.enter_context(self._reporting_a_lost_gpu())
                        stack.enter_context(interrupts.surfacing())

                yield start_recording

    @contextlib.contextmanager
    def _reporting_a_lost_gpu(self) -> Iterator[None]:
        """Once the CUDA context has ended, cleaning up fails too. One error then stands for all of them."""
        try:
            yield
        except Exception as error:
            if error is self._lost or self._has_job_failed:
                raise
            try:
                require_working_gpu()
            except DeviceLostError as lost:
                self._lost = self._lost or DeviceLostError(lost.cause, self._activity)
                raise self._lost from error
            raise

    def end_step(self) -> None:
        if self._session.watcher is None:
            raise WorkbenchError("recording.step() works only inside the `with` block.")
        self._session.watcher.mark_step()

    def _store_observed(self) -> None:
        assert self._session.observation is not None
        if not self.recorder.has_begun:
            self.recorder.add_observed(self._session.observation, self._session.describe_replays())

    def _store_failed_job(self, error: BaseException) -> None:
        """Nothing that goes wrong here may replace the job's own exception."""
        session = self._session
        if session.observation is None or session.observation.is_empty:
            return
        replays = isinstance(error, Exception)  # After Ctrl-C the user doesn't want to wait.
        world = collectives.world()
        alone = lockstep.as_member(lockstep.Team(world.rank, world.size, None) if world else None)
        try:
            with _outside_any_capture(), session.output_capture.diverted():
                self._store_observed()
                with alone:
                    self.recorder.add_captured(session.trace_samples(replays=replays))
        except Exception as other:
            session.output_capture.add("".join(traceback.format_exception(other)))

    def _store_captured(self) -> None:
        if self._session.captured is not None:
            self.recorder.add_captured(self._session.captured)

    def _measure(self) -> None:
        session, options = self._session, self._options
        try:
            partition = session.split()
        except Exception as error:
            if isinstance(error, WorkbenchError) or callable(options.split):
                raise
            raise WorkbenchError(f"The workbench couldn't split the graphs: {describe(error)}") from error
        results = Results(partition, list(session.backends), options, replays_graphs=session.step is None)
        self.recorder.add_findings(session.backend_remarks())
        self.recorder.add_split(results, session.settings.startup_s)
        self.recorder.show_run()
        if (
            len(partition.subgraphs) > 1
            and options.end_to_end
            and options.budget_s is None
            and lockstep.team() is None
        ):
            with self._containing("the whole step", results):
                self.recorder.add_rough_time(session.time_eagerly())
        later: list[tuple[str, Job]] = []
        jobs = self._jobs(results, later) if session.backends else []
        if jobs and not session.settings.may_profile and profiling.has_profiled_gpu():
            self.recorder.add_findings([_PROFILER_ATTACHED])
        for done, (position, team) in enumerate(lockstep.schedule("the jobs", [name for name, _ in jobs])):
            try:
                with team, lockstep.attempt("a job"):
                    if session.settings.is_out_of_time():
                        results.pending_reason = OUT_OF_BUDGET
                        break
                    self.recorder.count(done, len(jobs))
                    jobs[position][1]()
            except OtherRankError as error:
                results.pending_reason = str(error)
        if session.backends and not session.settings.may_profile:
            for position, team in lockstep.schedule("the profiler's passes", [name for name, _ in later]):
                with contextlib.suppress(OtherRankError), team, lockstep.attempt("a job"):
                    later[position][1]()

    def _jobs(self, results: Results, later: list[tuple[str, Job]]) -> list[tuple[str, Job]]:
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
                        replay, is_whole=is_whole, on_timed=self.recorder.add_verdicts
                    )
                    self.recorder.add_compared(found)
                    later.append(
                        (partition.keys[subgraph], functools.partial(profile, replay, found, is_whole))
                    )

        def compare_step() -> None:
            with self._containing("the whole step", results):
                self.recorder.add_verdicts(found := session.compare_step())
                self.recorder.add_compared(found)
                later.append(("step", functools.partial(profile, None, found, False)))

        def profile(replay: Replay | None, compared: Compared, is_whole: bool) -> None:
            with self._containing(replay.subgraph.title if replay else "the whole step", results):
                self.recorder.add_profiled(
                    session.profile_after_timing(replay, compared.outcomes, is_whole=is_whole)
                )

        def contrast(name: str, measure: Callable[[], Iterator[Contrast]]) -> None:
            with self._containing(f"the contrast {name}", results):
                for found in measure():
                    self.recorder.add_contrast(found)

        def note(check: Callable[[], list[Finding]]) -> None:
            with self._containing("your own backend", results):
                self.recorder.add_findings(check())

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
        jobs = whole + parts if is_only_part else parts + whole
        jobs += [(name, functools.partial(note, check)) for name, check in OwnBackendCheck(session).wanted()]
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
            self.recorder.add_findings([Finding("replay-failed", "error", message, fix, *where)])
            results.pending_reason = "the workbench couldn't measure it"


@contextlib.contextmanager
def _outside_any_capture() -> Iterator[None]:
    """Hides our own calls from a `capture` around us, and leaves generators and modes as they were."""
    with interrupts.ExitStack() as stack:
        for context in (
            generators_kept(),
            cuda_graph_steps.count_kept(),
            callbacks.unrouted(),
            job_hooks.suspended(),
            Ambient.current().applied(),
        ):
            stack.enter_context(context)
        yield
