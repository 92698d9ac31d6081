"""Collects torch's own reasons for running a graph, or a part of one, without CUDA graphs."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from workbench.compat import patches
from workbench.compat.inductor import compilers
from workbench.compat.runtime import job_hooks
from workbench.diagnostics.cuda_graph_skips import Skip, parse_skip

_LOGGER = "torch._inductor.cudagraph_utils.__cudagraphs"


@contextlib.contextmanager
def listening(skips: list[Skip]) -> Iterator[None]:
    """Adds to `skips` meanwhile. This imports Inductor."""
    with _whole_graphs(skips.append), _partitions(skips.append):
        yield


@contextlib.contextmanager
def listening_to_a_job(skips: list[Skip]) -> Iterator[None]:
    """Works like `listening`, but imports Inductor only once the job compiles for CUDA graphs."""

    def add(skip: Skip) -> None:
        if not job_hooks.is_suspended():
            skips.append(skip)

    def before_compiling(output: Any, *args: Any, **kwargs: Any) -> None:
        if not is_patched and compilers.uses_cuda_graphs(output.compiler_fn):
            is_patched.append(True)
            stack.enter_context(_partitions(add))

    is_patched: list[bool] = []
    with (
        contextlib.ExitStack() as stack,
        _whole_graphs(add),
        patches.observed(patches.CALL_BACKEND, before_compiling),
    ):
        yield


@contextlib.contextmanager
def _whole_graphs(add: Callable[[Skip], None]) -> Iterator[None]:
    """A filter sees each record and changes nothing. A handler would silence Python's default one."""

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and "cudagraph" in (text := record.getMessage()):
            add(parse_skip(text))
        return True

    logger = logging.getLogger(_LOGGER)
    logger.addFilter(note)
    try:
        yield
    finally:
        logger.removeFilter(note)


def _partitions(add: Callable[[Skip], None]) -> contextlib.AbstractContextManager[None]:
    """Inductor cuts a graph around what it can't record, and logs that only at the debug level."""
    from torch._inductor import config

    def wrap(should_partition: Callable[..., Any]) -> Callable[..., Any]:
        def noting(scheduler: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            reason = should_partition(scheduler, scheduled, *args, **kwargs)
            if isinstance(reason, str) and config.triton.cudagraphs and scheduled.node is not None:
                stacks = (origin.meta.get("stack_trace") for origin in scheduled.node.origins)
                add(parse_skip(reason, next(filter(None, stacks), ""), is_partial=True))
            return reason

        return noting

    return patches.wrapped(patches.SHOULD_PARTITION, wrap)
