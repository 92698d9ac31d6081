"""Says whether the host has memory to spare, within the limit of a container or a Slurm job."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def has_room_for(size_bytes: int, free_share: float) -> bool:
    """Whether `free_share` of the memory stays free if every rank on this host takes `size_bytes` more."""
    machine = psutil.virtual_memory()
    needed_bytes = size_bytes * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return all(
        free_bytes - needed_bytes >= free_share * total_bytes
        for total_bytes, free_bytes in ((machine.total, machine.available), *_group_limits())
    )


def _group_limits() -> Iterator[tuple[int, int]]:
    """The limit and the free bytes of each control group around this process. Cached files count as free."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in ("", "memory"):  # Version 2 names no controller.
            continue
        name, used = ("memory.limit_in_bytes", "total_rss") if controller else ("memory.max", "anon")
        for part in (own := Path(group.lstrip("/")), *own.parents):
            file = _GROUPS / controller / part / name
            if file.exists() and (limit := file.read_text().strip()).isdigit():
                usage = dict(map(str.split, file.with_name("memory.stat").read_text().splitlines()))
                yield int(limit), int(limit) - int(usage.get(used, 0))
