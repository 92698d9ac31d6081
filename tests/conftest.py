import pytest
import torch

from tests.economies import economize, freeze_the_heap
from workbench.measure import paired

economize()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


@pytest.fixture(autouse=True)
def quick_and_repeatable(monkeypatch, request):
    """No test depends on a measured time, so the rounds can be few."""
    monkeypatch.setattr(paired, "PATIENCE_S", 0.0)
    if request.module.__name__ != "tests.measure.test_paired":
        monkeypatch.setattr(paired, "_ENOUGH_ROUNDS", paired.FEWEST_ROUNDS)
    torch.manual_seed(0)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "cuda" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def pytest_runtest_logstart():
    freeze_the_heap()
