"""Torch is imported late, because xdist's controller loads this file before it starts any worker."""

import pytest

from tests.economies import economize, freeze_the_heap

_SLOW_PATHS = (
    "tests/backends/test_thunder.py",
    "tests/browser/",
    "tests/commands/test_run.py",
    "tests/distributed/",
    "tests/docs/test_examples.py",
    "tests/measure/test_large_models.py",
    "tests/planning/test_compiled.py",
    "tests/repro/",
    "tests/session/test_valid_programs.py",
    "tests/unmodified/",
    "tests/views/test_without_source.py",
    "tests/watch/test_same_results.py",
)


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def quick_and_repeatable(monkeypatch, request):
    """No test depends on a measured time, so the rounds can be few."""
    import torch

    from workbench.measure import paired, time_breakdown

    monkeypatch.setattr(paired, "PATIENCE_S", 0.0)
    monkeypatch.setattr(time_breakdown, "_MOST_ROUNDS", 1)
    if request.module.__name__ != "tests.measure.test_paired":
        monkeypatch.setattr(paired, "_ENOUGH_ROUNDS", paired.FEWEST_ROUNDS)
    torch.manual_seed(0)
    torch.compiler.reset()  # What one test's job has compiled or skipped must not reach the next.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    import torch

    for item in items:
        if item.nodeid.startswith(_SLOW_PATHS):
            item.add_marker(pytest.mark.slow)
    if not torch.cuda.is_available():
        for item in items:
            if "cuda" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def pytest_collection_finish():
    economize()


def pytest_runtest_setup():
    freeze_the_heap()
