"""What ``compat/pytest_benchmark.py`` assumes about the `benchmark` fixture."""

from __future__ import annotations

import importlib.util
import inspect

from workbench.compat.assumptions.registry import Skip, assumption, expect, expect_accepts, find


@assumption("passing results to pytest-benchmark")
def fixture_takes_measured_times() -> None:
    if importlib.util.find_spec("pytest_benchmark") is None:
        raise Skip("pytest-benchmark isn't installed")
    fixture_type = find("pytest_benchmark.fixture.BenchmarkFixture")
    expect_accepts(fixture_type._make_stats, "self", iterations=1)
    expect_accepts(find("pytest_benchmark.stats.Metadata").update, "self", 1.0)
    # Only a pytest session can make the fixture, so this reads which attributes its constructor sets.
    source = inspect.getsource(fixture_type.__init__)
    for name in ("_mode", "disabled", "name", "fullname", "params", "param", "group"):
        expect(f"self.{name} = " in source, f"the fixture has no {name}")
