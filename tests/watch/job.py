"""The parts of a job that take known times on a `Clock`."""

import torch
from torch import nn


class Clock:
    def __init__(self):
        self.time_ms = 0

    def now_ns(self):
        return self.time_ms * 1_000_000

    @torch.compiler.disable
    def spend(self, time_ms):
        self.time_ms += time_ms


class Model(nn.Linear):
    """Forward takes 20 ms, and backward 40."""

    def __init__(self, clock):
        super().__init__(4, 4)
        self.spend = clock.spend
        self.bias.register_hook(lambda gradient: clock.spend(40))

    def forward(self, x):
        self.spend(20)
        return super().forward(x)


class Optimizer(torch.optim.Optimizer):
    """A step takes 5 ms."""

    def __init__(self, model, clock):
        super().__init__(model.parameters(), {})
        self.clock = clock

    def step(self, closure=None):
        if closure is not None:
            closure()
        self.clock.spend(5)


class Items(torch.utils.data.Dataset):
    def __init__(self, clock, times_ms):
        self.clock, self.times_ms = clock, times_ms

    def __len__(self):
        return len(self.times_ms)

    def __getitem__(self, index):
        self.clock.spend(self.times_ms[index])
        return torch.ones(4)


def train(clock, data_ms, between=lambda step: None):
    model = Model(clock)
    optimizer = Optimizer(model, clock)
    for step, x in enumerate(torch.utils.data.DataLoader(Items(clock, data_ms))):  # the loop
        between(step)
        model(x).sum().backward()
        optimizer.step()


def split_ms(run):
    """For each step: data, forward, backward, optimizer, compile and other."""
    phases = ["data_us", "forward_us", "backward_us", "optimizer_us", "compile_us", "other_us"]
    return (run.observed[phases] / 1000).to_numpy().tolist()


def finding(run, code):
    (row,) = run.findings[run.findings.code == code].itertuples()
    return row


def source_of(row):
    with open(row.file) as file:  # noqa: PTH123
        return file.readlines()[row.line - 1].strip()
