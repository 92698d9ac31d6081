"""Lets only one thread use the workbench's patches of torch at a time."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from workbench.errors import WorkbenchError

_lock = threading.Lock()
_users: list[threading.Thread] = []
os.register_at_fork(after_in_child=_users.clear)


@contextlib.contextmanager
def one_thread_at_a_time() -> Iterator[None]:
    """A second thread is refused. If it waited, a job that waits for that thread would never end."""
    thread = threading.current_thread()
    with _lock:
        if _users and _users[0] is not thread:
            raise WorkbenchError(
                f"The thread {_users[0].name!r} is profiling already. Torch's compiler and profiler are "
                "shared by all threads, so wait until it has finished, or use another process."
            )
        _users.append(thread)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The list is empty in a forked child.
            _users.remove(thread)
