"""Passes messages between ranks through the job's key-value store.

The user's process groups can't carry them, because a group may be stuck in the collective being checked.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from typing import Any

from workbench.distributed.heartbeat import Heartbeat

_QUICK_TRIES = 30
_LONGEST_SLEEP_S = 0.02


def wait_until(holds: Callable[[], bool], limit_s: float = float("inf")) -> None:
    """Polls quickly at first and then backs off, so that ranks which arrive together also leave together."""
    start_s, tries = time.monotonic(), 0
    while not holds():
        waited_s, tries = time.monotonic() - start_s, tries + 1
        if waited_s > limit_s:
            return
        if tries > _QUICK_TRIES:
            time.sleep(min(waited_s / 10, _LONGEST_SLEEP_S))


class Channel:
    def __init__(self, store: Any, rank: int, heartbeat: Heartbeat) -> None:
        self.store, self.rank, self.heartbeat = store, rank, heartbeat
        self.ranks: Sequence[int] = [rank]
        self._count = 0
        # No rank is ever two messages ahead of another, so two slots for each rank are enough.
        for slot in (0, 1):
            store.set(f"slot/{slot}/{rank}", "[0, null]")

    def exchange(self, message: Any) -> list[Any]:
        """Sends `message`, and returns all ranks' messages, ordered as `ranks`. Raises if one is lost."""
        self._count += 1
        keys = [f"slot/{self._count % 2}/{rank}" for rank in self.ranks]
        posted: list[Any] = []

        def all_posted() -> bool:
            posted[:] = map(json.loads, self.store.multi_get(keys))
            if all(count == self._count for count, _ in posted):
                return True
            self.heartbeat.check()
            return False

        self.heartbeat.check()
        try:
            self.store.set(f"slot/{self._count % 2}/{self.rank}", json.dumps([self._count, message]))
            wait_until(all_posted)
        except RuntimeError:
            self.heartbeat.wait_for_diagnosis()
            self.heartbeat.check()
            raise
        return [message for _, message in posted]
