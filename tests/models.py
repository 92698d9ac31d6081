"""Small models and backends that many tests use."""

import importlib.util
import inspect
import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb

CHEAP = ("eager", "aot_eager")


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.linear = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return x + self.norm(self.linear(x)).relu()


class Tower(nn.Module):
    def __init__(self, layers=3, width=8):
        super().__init__()
        self.stem = nn.Linear(4, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Spy:
    """A backend that runs the graph as it is, and keeps `look(*inputs)` of every call."""

    def __init__(self, look=lambda *inputs: None):
        self.look = look
        self.graphs = []
        self.examples = []
        self.seen = []

    def __call__(self, gm, example_inputs):
        self.graphs.append(gm)
        self.examples.append(example_inputs)

        def run(*inputs):
            self.seen.append(self.look(*inputs))
            return gm(*inputs)

        return run


def distorting(change):
    """A wrong backend: it applies `change` to each floating-point output."""

    def backend(gm, example_inputs):
        return lambda *inputs: [change(o) if o.is_floating_point() else o for o in gm(*inputs)]

    return backend


def raising(error):
    def backend(gm, example_inputs):
        raise error

    return backend


def profile(fn, *args, kwargs=None, backends=CHEAP, trace=False, memory=False, **options):
    return wb.profile(fn, args, kwargs, backends=backends, trace=trace, memory=memory, **options)


def statuses(run, backend):
    """The statuses of a backend, over the subgraphs and the whole step."""
    return {
        status for table in (run.timings, run.totals) for status in table[table.backend == backend].status
    }


def assert_all_ok(run):
    for table in (run.timings, run.totals):
        assert len(table) > 0
        assert (table.status == "ok").all(), table[["backend", "status", "error"]].to_string()


def finding(run, code):
    (row,) = run.findings[run.findings.code == code].itertuples()
    return row


def line_of(fn, text):
    """The number of the line in `fn` that holds `text`."""

    lines, first = inspect.getsourcelines(fn)
    return first + next(index for index, line in enumerate(lines) if text in line)


def broken(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()


class Checkpointed(nn.Module):
    """Blocks that are each a checkpointed region, unless `enabled` is off."""

    def __init__(self, inner=torch.sin, layers=3, width=16):
        super().__init__()
        self.inner, self.enabled = inner, True
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def region(self, block, x):
        return self.inner(block(x)).cos().tanh()

    def forward(self, x):
        for block in self.blocks:
            x = (
                checkpoint(self.region, block, x, use_reentrant=False)
                if self.enabled
                else self.region(block, x)
            )
        return x.sum()


needs_thunder = pytest.mark.skipif(
    not importlib.util.find_spec("thunder"), reason="lightning-thunder is missing"
)


def allocated_peak_bytes(step):
    """The most that `step` adds, by the profiler's own events."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
