"""The share of the default wait that goes to checking results, on the GPT-2 of `time_to_answer`.

    python -m benchmarks.checking_cost

Inductor's cache starts empty. Checking is all that wouldn't run without a check: eager's reference, the
precise one, the comparisons, the runs of equal blocks, and the copies that reveal a backend's writes.
"""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections import Counter
from typing import Any

_spent_s: Counter[str] = Counter()
_running: list[str] = []


def count_time_of(owner: Any, name: str) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def timed(*args: Any, **kwargs: Any) -> Any:
        start_s = time.perf_counter()
        _running.append(name)
        try:
            return function(*args, **kwargs)
        finally:
            _running.pop()
            _spent_s[function.__qualname__] += 0 if _running else time.perf_counter() - start_s

    setattr(owner, name, timed)


def main() -> None:
    from benchmarks import time_to_answer
    from workbench.measure import comparison
    from workbench.measure.correctness.checker import Checker
    from workbench.session import session
    from workbench.state.mutations import MutationTracker

    for owner, name in (
        (Checker, "__init__"),
        (Checker, "check"),
        (MutationTracker, "guard_all"),
        (MutationTracker, "undo_stray_writes"),
        (comparison, "summarize"),
        (session, "check_equals"),
    ):
        count_time_of(owner, name)
    wait_s = time_to_answer.workbench(*time_to_answer.build(12), {})["wait_s"]
    print(", ".join(f"{name} {time_s:.1f} s" for name, time_s in _spent_s.most_common()))
    print(f"Checking takes {_spent_s.total():.1f} s of {wait_s:.1f} s: {_spent_s.total() / wait_s:.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TMPDIR=folder)
        tempfile.tempdir = None
        main()
