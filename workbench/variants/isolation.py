"""Keeps all that a comparison of variants does to torch's global state inside it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from workbench.compat import compiler_config, patches
from workbench.compat.dynamo import tracing
from workbench.session.pipeline import outside_any_capture, without_other_ranks
from workbench.state import interrupts
from workbench.state.exclusive import one_thread_at_a_time


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Inside, Ctrl-C waits for whatever is being put back."""
    with one_thread_at_a_time(), interrupts.handling() as handle_interrupts, interrupts.ExitStack() as stack:
        for context in (
            patches.scope(),
            outside_any_capture(),
            without_other_ranks(),
            tracing.counters_kept(),
            compiler_config.changes_undone({}),
        ):
            stack.enter_context(context)
        handle_interrupts()
        yield
