import contextlib
from types import SimpleNamespace

import psutil
import pytest
import torch

from workbench.state import host_memory, tensor_store
from workbench.state.tensor_store import TensorStore

GIB = 2**30


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A host with 90 of 100 GiB free. Gives a function that writes the files of its control groups."""
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * GIB, available=90 * GIB)
    )
    monkeypatch.setattr(host_memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def test_the_ranks_of_a_host_share_its_free_memory(host, monkeypatch):
    assert [host_memory.has_room_for(size * GIB, 0.5) for size in (40, 41)] == [True, False]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert [host_memory.has_room_for(size * GIB, 0.5) for size in (5, 6)] == [True, False]


@pytest.mark.parametrize(
    "files",
    [
        {
            "cgroup": "0::/job/task\n",
            "job/task/memory.max": "max\n",
            "job/memory.max": f"{16 * GIB}\n",
            "job/memory.stat": f"anon {2 * GIB}\nfile {13 * GIB}\n",
        },
        {
            "cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
            "memory/memory.limit_in_bytes": f"{16 * GIB}\n",
            "memory/memory.stat": f"total_cache {13 * GIB}\ntotal_rss {2 * GIB}\n",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_the_limit_of_a_container_counts(host, files):
    host(files)
    assert [host_memory.has_room_for(size * GIB, 0.5) for size in (6, 7)] == [True, False]


@pytest.mark.parametrize(
    ("read", "has_room", "is_in_memory"),
    [("often", True, True), ("often", False, False), ("sometimes", True, False)],
)
def test_a_large_copy_is_in_memory_if_it_is_read_often_and_fits(monkeypatch, read, has_room, is_in_memory):
    monkeypatch.setattr(host_memory, "has_room_for", lambda size_bytes, share: has_room)
    data, before = torch.arange(100, dtype=torch.uint8), tensor_store.traffic["disk_written"]
    with contextlib.closing(TensorStore(memory_limit_bytes=10)) as store:
        copy = store.keep(data, read)
        copy.write_to(data.zero_())
    assert data.tolist() == list(range(100))
    assert tensor_store.traffic["disk_written"] - before == (0 if is_in_memory else 100)
