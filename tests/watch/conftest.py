import functools

import pytest

from tests.watch.job import Clock
from workbench.watch import watcher


@pytest.fixture
def clock(monkeypatch):
    """Time passes for the watcher only when the job says so."""
    clock = Clock()
    monkeypatch.setattr(watcher, "PhaseClock", functools.partial(watcher.PhaseClock, clock.now_ns))
    return clock
