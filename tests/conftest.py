import gc

import pytest
import torch

from workbench.measure import paired

torch.set_num_threads(1)  # the suite runs in two processes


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


def pytest_collection_finish():
    gc.freeze()  # Each full collection would walk all of torch and transformers again.
