"""Profiles a training step of 300 million parameters with AdamW, whose state must be restored each round."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

import workbench as wb
from gpu_check import models, plain_torch, rows, run_tables
from gpu_check.rows import Row
from workbench import units
from workbench.state import tensor_store

_MOST_PROFILE_US = 60e6
_MOST_DISK_PER_WEIGHT_BYTE = 28
"""This is a tenth of what the step on the CPU moves if its state is restored from a file in every round."""
_OTHER_IO_BYTES = 256 * 2**20
"""Imports, traces and the run's own tables are read and written too."""
_TIME_TOLERANCE = 0.15
_PEAK_TOLERANCE = 0.05


def run(device: torch.device) -> Iterator[Row]:
    layers, width, batch = (18, 4096, 1024) if device.type == "cuda" else (8, 1024, 8)
    with device:
        model, x = models.Mlp(layers=layers, width=width), torch.randn(batch, width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def train(x: Tensor) -> Tensor:
        loss: Tensor = model(x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step, state = functools.partial(train, x), functools.partial(plain_torch.state_of, model, optimizer)
    plain_us = plain_torch.median_us(step, device, calls=9)
    peak_bytes = plain_torch.peak_bytes(step, device, [x, *state().values()])
    before = plain_torch.host_copy(state())

    start_io_bytes, start_counted_bytes, start_s = _io_bytes(), _counted_bytes(), time.perf_counter()
    profiled = wb.profile(train, (x,), backends=("eager", "dynamo-eager"))
    profile_us, counted_bytes = 1e6 * (time.perf_counter() - start_s), _counted_bytes() - start_counted_bytes
    io_bytes = _io_bytes() - start_io_bytes

    for backend in ("eager", "dynamo-eager"):
        yield run_tables.statuses(profiled, backend)
    yield rows.none_of("Weights and optimizer state that changed", plain_torch.changed(before, state()))
    subject = "Wall time of the whole profile"
    yield rows.timed(rows.at_most(subject, _MOST_PROFILE_US, profile_us, units.duration), device.type)
    subject, step_us = "Eager's step_us against a plain loop", run_tables.total(profiled, "eager", "step_us")
    yield rows.timed(rows.near(subject, plain_us, step_us, _TIME_TOLERANCE, units.duration), device.type)
    yield from _disk_rows(counted_bytes, io_bytes, sum(weight.nbytes for weight in model.parameters()))
    measured_bytes = run_tables.total(profiled, "eager", "peak_bytes")
    yield rows.near("Eager's peak against torch's", peak_bytes, measured_bytes, _PEAK_TOLERANCE, units.size)

    with torch.device("meta"):
        meta_model, meta_x = models.Mlp(layers=layers, width=width), torch.empty(batch, width)
    estimate = wb.estimate(meta_model, (meta_x,), optimizer="adamw", device=device.type)
    subject = f"The peak of estimate(device={device.type!r}) against torch's"
    yield rows.near(
        subject, peak_bytes, run_tables.total(estimate, "eager", "peak_bytes"), _PEAK_TOLERANCE, units.size
    )


def _disk_rows(counted_bytes: int, io_bytes: int, weight_bytes: int) -> Iterator[Row]:
    limit_bytes = _MOST_DISK_PER_WEIGHT_BYTE * weight_bytes
    yield rows.at_most("Disk traffic by the workbench's counter", limit_bytes, counted_bytes, units.size)
    subject = "Reads and writes by the operating system's counter"
    if _system_counts_io():
        yield rows.at_most(subject, min(counted_bytes, limit_bytes) + _OTHER_IO_BYTES, io_bytes, units.size)
    else:
        yield Row(subject, "", "This system doesn't count them in /proc/self/io.", "skipped")


def _counted_bytes() -> int:
    return tensor_store.traffic["disk_read"] + tensor_store.traffic["disk_written"]


def _io_bytes() -> int:
    """Returns what this process has read and written so far, page cache included, or 0 if it is unknown."""
    try:
        lines = Path("/proc/self/io").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith(("rchar:", "wchar:")))


def _system_counts_io() -> bool:
    """Some sandboxes have the file, but its counts never change."""
    start_bytes, size_bytes = _io_bytes(), 2**20
    with tempfile.TemporaryFile() as file:
        file.write(bytes(size_bytes))
    return _io_bytes() - start_bytes >= size_bytes
