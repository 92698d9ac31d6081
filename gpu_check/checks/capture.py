"""Runs one training loop plainly and under `capture`, and compares the times, peaks and losses."""

from __future__ import annotations

import gc
import statistics
from collections.abc import Iterator

import torch
from torch import Tensor

import workbench as wb
from gpu_check import models, plain_torch, rows, run_tables
from gpu_check.plain_torch import Timestamp
from gpu_check.rows import Row
from workbench import units

_STEPS = 20
_WARMUP_STEPS = 4
_TIME_TOLERANCE = 0.10
_PEAK_TOLERANCE = 0.05
# Some backward kernels on a GPU add in an order that changes from run to run.
_MOST_LOSS_DIFFERENCE = 1e-3
# The columns of `observed`, each with the numbers of the timestamps at which it starts and ends.
_INTERVALS = {"wall_us": (0, 3), "forward_us": (0, 1), "backward_us": (1, 2)}


class _Job:
    def __init__(self, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model, self.tokens = models.gpt_with_tokens(device, dropout=0.1)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.losses: list[Tensor] = []
        self.timestamps: list[tuple[Timestamp, ...]] = []

    def step(self) -> None:
        device = self.tokens.device
        start = Timestamp(device)
        loss = self.model(self.tokens)
        after_forward = Timestamp(device)
        loss.backward()
        after_backward = Timestamp(device)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())
        self.timestamps.append((start, after_forward, after_backward, Timestamp(device)))

    def train(self) -> None:
        for _ in range(_STEPS):
            self.step()

    def median_us(self, first: int, last: int) -> float:
        return statistics.median(step[first].until_us(step[last]) for step in self.timestamps[_WARMUP_STEPS:])


def run(device: torch.device) -> Iterator[Row]:
    job = _Job(device)
    job.train()
    plain_us = {column: job.median_us(*ends) for column, ends in _INTERVALS.items()}
    plain_losses = torch.stack(job.losses).cpu()
    peak_bytes = plain_torch.peak_bytes(
        job.step, device, [job.tokens, *plain_torch.state_of(job.model, job.optimizer).values()]
    )
    del job  # Its tensors would count toward the second job's peak on a GPU.
    gc.collect()

    job = _Job(device)
    with wb.capture(backends=("eager",)) as recording:
        job.train()
    observed = recording.run.observed
    typical = observed[(observed.step >= _WARMUP_STEPS) & ~observed.profiled]

    yield rows.equal("Observed steps", _STEPS, len(observed))
    yield run_tables.statuses(recording.run, "eager")
    difference = (torch.stack(job.losses).cpu() / plain_losses - 1).abs().max().item()
    subject = "Largest relative difference from the plain loop's losses"
    yield rows.at_most(subject, _MOST_LOSS_DIFFERENCE, difference, "{:.2g}".format)
    for column, expected_us in plain_us.items():
        subject, measured_us = f"Median {column} against the plain loop", typical[column].median()
        yield rows.timed(
            rows.near(subject, expected_us, measured_us, _TIME_TOLERANCE, units.duration), device.type
        )
    subject = "Median peak_bytes against torch's for the plain loop"
    yield rows.near(subject, peak_bytes, typical.peak_bytes.median(), _PEAK_TOLERANCE, units.size)
