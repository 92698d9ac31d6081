"""Adds measured results to pytest-benchmark, which normally times one function for each test itself."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any


def add_result(benchmark: Any, names: Mapping[str, str], group: str, times_s: Sequence[float]) -> None:
    benchmark._mode = "workbench_benchmark"  # Otherwise it warns that the fixture wasn't used.
    if benchmark.disabled:
        return
    result = copy.copy(benchmark)
    suffix = "-".join(names.values())
    result.name, result.fullname = f"{benchmark.name}[{suffix}]", f"{benchmark.fullname}[{suffix}]"
    result.params, result.param = {**(benchmark.params or {}), **names}, suffix
    result.group = f"{benchmark.group or benchmark.name}: {group}"
    statistics = result._make_stats(iterations=1)
    for time_s in times_s:
        statistics.update(time_s)
