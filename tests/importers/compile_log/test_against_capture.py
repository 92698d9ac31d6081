"""One script, once with ``TORCH_TRACE`` and once under `capture`."""

import os
import subprocess
import sys

import pytest

import workbench as wb

JOB = """\
import contextlib
import torch

def helper(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x * x.max().item()

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.scale = 1

    def forward(self, x):
        x = helper(self.linear(x))
        if x.sum() > -1e9:
            x = x + self.scale
        return x[x > 0]

def looped(x):
    for n in range(2):
        x = x + 1
        print(n)
    return x

def by_mode(x, mode):
    return x + len(mode)

def by_number(x, count, rate):
    return x * count * rate

def by_tensor(x, more):
    return x.cos() + sum(more)

def refusing(graph, inputs):
    raise ValueError("no thanks")

def compiled(fn, **settings):
    return torch.compile(fn, **{"backend": "eager", **settings})

torch.manual_seed(0)
net = compiled(Net())
for rows in (2, 3):
    net(torch.ones(rows, 4))
compiled(looped)(torch.ones(2))
for length in range(10):
    compiled(by_mode)(torch.ones(2), "m" * length)
for count, rate in ((2, 0.5), (3, 0.5), (3, 0.25)):
    compiled(by_number)(torch.ones(2), count, rate)
for x, more in ((torch.ones(2), [1]), (torch.ones(2).double(), [1]), (torch.ones(2), [1, 1])):
    compiled(by_tensor)(x, more)
with torch.no_grad():
    compiled(by_tensor)(torch.ones(2), [1])
for layer in (torch.nn.Linear(2, 3), torch.nn.Linear(2, 5), torch.nn.ReLU()):
    compiled(layer)(torch.ones(2))
with contextlib.suppress(Exception):
    compiled(lambda x: x + 1, backend=refusing)(torch.ones(1))
"""
IMPORT = (
    "import sys, workbench; workbench.import_compile_log('logs', 'log'); sys.exit('torch' in sys.modules)"
)


@pytest.mark.slow
def test_a_log_gives_the_breaks_and_recompiles_that_capture_gives(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    for arguments, more in (
        (["job.py"], {"TORCH_TRACE": "logs"}),
        (["-c", IMPORT], {}),
        (["-m", "workbench", "run", "job.py", "--name", "live", "--backends", "", "--no-try-cures"], {}),
    ):
        subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=os.environ | more, check=True, capture_output=True
        )
    log, live = wb.load("log"), wb.load("live")

    def assert_same(table, columns, rows="index == index"):
        logged, captured = (getattr(run, table).query(rows)[columns.split()] for run in (log, live))
        assert sorted(map(str, logged.values.tolist())) == sorted(map(str, captured.values.tolist()))

    assert_same("breaks", "line cause reason detail code skipped enclosure subject")
    assert_same("recompiles", "function cause guard summary argument limit_hit")
    assert_same("recompiles", "function old new", "~limit_hit")
    assert_same("recompiles", "function line", "function != 'by_tensor'")  # The log lacks its callers.
    assert set(log.breaks["cause"]) == {"explicit", "item", "branch", "data-shape", "print"}
    assert set(log.recompiles["cause"]) >= {"shape", "python-value", "dtype", "length", "grad-mode"}
    assert log.breaks["skipped"].dropna().tolist() == ["looped"]
    assert log.recompiles.query("limit_hit")["function"].tolist() == ["by_mode"]
    assert_same("findings", "code line", "code in ('dynamo-error', 'recompile-limit', 'graph-break')")
