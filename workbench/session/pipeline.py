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
from workbench.compat.runtime import job_hooks
from workbench.distributed import lockstep
from workbench.distributed.coordinator import Coordinator
from workbench.dynamo.step import name_of
from workbench.errors import DeviceLostError, OptionError, WorkbenchError
from workbench.measure.device_health import require_working_gpu
from workbench.options import Options
from workbench.record import store
from workbench.record.schema import OBSERVED, Finding
from workbench.session.session import Session
from workbench.state import interrupts
from workbench.state.ambient import Ambient
from workbench.state.exclusive import one_thread_at_a_time
from workbench.state.randomness import generators_kept

if TYPE_CHECKING:
    from workbench.session.run_recorder import Progress, RunRecorder

_SAME_ON_ALL_RANKS = ("end_to_end", "mix", "trace", "memory", "snapshot", "budget_s")
_GRAPHS_ALONE = Finding(
    "graphs-alone",
    "info",
    "The replays' times and peaks are those of the graphs alone, without the collectives and buffers "
    "of DDP or FSDP.",
    "The table `observed` has each rank's real steps, and wb.profile replays a whole step.",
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

    def _compare(self) -> None:
        from workbench.session.schedule import Schedule  # It loads pandas, which a job shouldn't wait for.

        Schedule(self._session, self.recorder).run()

    def profile(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        for name in ("steps", "shapes"):
            if getattr(self._options, name) is not None:
                raise OptionError(f"profile takes no {name}: it measures one call. Use capture for a job.")
        self._session.start_budget()
        self._coordinator.purpose = self._options.name or name_of(fn)
        with self._running() as start_recording:
            start_recording()
            with outside_any_capture(), self._coordinator.as_team():
                self._coordinator.require_equal_options()
                try:
                    self._session.capture_call(fn, args, kwargs)
                finally:
                    self._store_captured()
                with self._session.output_capture.diverted():
                    self._compare()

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
                with outside_any_capture(), self._coordinator.as_team(), session.output_capture.diverted():
                    session.start_budget()
                    self._store_observed()
                    self._coordinator.require_equal_options()
                    self.recorder.add_captured(session.trace_samples())
                    if self._coordinator.is_distributed and session.wants_memory:
                        self.recorder.add_findings([_GRAPHS_ALONE])
                    self._compare()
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
        try:
            with outside_any_capture(), session.output_capture.diverted():
                self._store_observed()
                with without_other_ranks():
                    self.recorder.add_captured(session.trace_samples(replays=replays))
        except Exception as other:
            session.output_capture.add("".join(traceback.format_exception(other)))

    def _store_captured(self) -> None:
        if self._session.captured is not None:
            self.recorder.add_captured(self._session.captured)


def without_other_ranks() -> contextlib.AbstractContextManager[object]:
    world = collectives.world()
    return lockstep.as_member(lockstep.Team(world.rank, world.size, None) if world else None)


@contextlib.contextmanager
def outside_any_capture() -> Iterator[None]:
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
