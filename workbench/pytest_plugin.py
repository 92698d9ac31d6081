"""The `workbench_benchmark` fixture. Pytest loads this file for every suite, so torch is imported lazily."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest


@pytest.fixture
def workbench_benchmark(request: pytest.FixtureRequest, tmp_path: Path) -> Callable[..., Any]:
    """Like `wb.profile`, and also reports each graph, subgraph, backend and phase to pytest-benchmark."""
    if not request.config.pluginmanager.hasplugin("benchmark"):
        pytest.skip("workbench_benchmark needs pytest-benchmark: pip install pytest-benchmark")
    benchmark = request.getfixturevalue("benchmark")

    def profile(*arguments: Any, **options: Any) -> Any:
        from workbench.api.profiling import profile
        from workbench.api.run import live_state_of
        from workbench.compat.pytest_benchmark import add_result
        from workbench.record.schema import records

        whole = profile(*arguments, **{"store": tmp_path / "workbench-runs", "end_to_end": False, **options})
        run = whole.rank()
        labels = dict(zip(run.subgraphs["subgraph"], run.subgraphs["label"], strict=True))
        rounds_us = getattr(live_state_of(run), "rounds_us", {})
        for row in records(run.timings):
            names = {key: row[key] for key in ("graph", "subgraph", "backend", "phase")}
            times_us = rounds_us.get((row["subgraph"], row["backend"], row["phase"]))
            if times_us and row["status"] == "ok":
                group = f"{run.name} {row['subgraph']} ({labels[row['subgraph']]}) {row['phase']}"
                add_result(benchmark, names, group, [time_us / 1e6 for time_us in times_us])
        if wrong := run.findings[run.findings["severity"] == "error"]["message"].tolist():
            pytest.fail("\n".join(wrong), pytrace=False)
        return whole

    return profile
