"""Profiles one call with `profile`, or a block of code with `capture`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from torch import Tensor

from workbench.api.arguments import checked_arguments
from workbench.api.run import Run, open_recorded
from workbench.errors import WorkbenchError
from workbench.options import FLAGS, Options
from workbench.session.pipeline import Pipeline
from workbench.state.exclusive import one_thread_at_a_time
from workbench.state.randomness import generators_kept
from workbench.views.progress import choose_progress


def profile(
    fn: Callable[..., Any],
    args: Sequence[Any] | Tensor = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Run:
    """Measures ``fn(*args, **kwargs)`` under each backend, whole and by subgraph, and stores the run.

    `fn` is a module or any callable, compiled already or not. It is called many times; afterwards its
    parameters, buffers, inputs, `.grad` and the random number generators are as they were.

    >>> run = profile(model, (tokens,), {"labels": tokens}, backends=("eager", "inductor"))
    >>> run.totals
    """
    with one_thread_at_a_time(), generators_kept():
        pipeline = Pipeline(Options.from_keywords(options), choose_progress())
        pipeline.profile(fn, *checked_arguments(fn, args, kwargs))
        assert pipeline.recorder.recorded is not None
        return open_recorded(pipeline.recorder.recorded)


class Recording:
    """The context that `capture` gives. After its block, `run` is the stored run."""

    def __init__(self, options: Options, on_window_end: Callable[[], None] | None = None) -> None:
        with generators_kept():
            self._pipeline = Pipeline(options, choose_progress())
        self._context = self._pipeline.capture(on_window_end)
        self._entered = False

    @functools.cached_property
    def run(self) -> Run:
        if self._pipeline.recorder.recorded is None:
            raise WorkbenchError(
                "There is no run: the `with` block hasn't ended, or it failed before its first step."
            )
        return open_recorded(self._pipeline.recorder.recorded)

    def step(self) -> None:
        """Ends a step here. Once this is called, optimizers and model calls no longer end steps."""
        self._pipeline.end_step()

    def __enter__(self) -> Recording:
        if self._entered:
            raise WorkbenchError("A recording can be used once. Call capture again for another.")
        self._entered = True
        with generators_kept():
            self._context.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with generators_kept():
            self._context.__exit__(kind, error, traceback)


def capture(**options: Any) -> Recording:
    """Watches a block of code run as it would anyway, and then replays its graphs under each backend.

    `run.observed` has the time and memory of each real step. The graphs are those of the compiled callables
    and the outermost plain modules that the block called.

    >>> with capture(steps="10:13") as recording:
    ...     train()
    >>> recording.run.observed
    """
    return Recording(Options.from_keywords(options))


def _publish_options(function: Callable[..., Any]) -> None:
    """Shows the options in the signature and the help, from their one definition."""
    signature = inspect.signature(function)
    fixed = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    options = [p.replace(kind=p.KEYWORD_ONLY) for p in inspect.signature(Options).parameters.values()]
    function.__signature__ = signature.replace(parameters=[*fixed, *options])  # type: ignore[attr-defined]
    function.__doc__ = f"{function.__doc__}\n" + "".join(
        f"    {name}: {flag.help}\n" for name, flag in FLAGS.items()
    )


_publish_options(profile)
_publish_options(capture)
