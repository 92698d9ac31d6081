"""The real peak, its owners, and the real trace. Expected sizes come from torch's own allocation events."""

import contextlib
import itertools
import json

import pytest
import torch
from torch import nn

import workbench as wb
from tests.watch.job import finding, source_of
from workbench.compat.runtime import cpu_allocator


def train(steps=5):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 2000))
    optimizer, loss = torch.optim.AdamW(model.parameters()), nn.CrossEntropyLoss()
    for _ in range(steps):
        x, y = torch.randn(1024, 64), torch.randint(2000, (1024,))
        loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def peak_by_torchs_profiler(job, folder):
    with torch.profiler.profile(profile_memory=True) as profiler:
        job()
    profiler.export_chrome_trace(str(path := folder / "trace.json"))
    events = sorted(
        (e for e in json.loads(path.read_text())["traceEvents"] if e["name"] == "[memory]"),
        key=lambda e: e["ts"],
    )
    return max(itertools.accumulate(event["args"]["Bytes"] for event in events))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with wb.capture(backends=("eager",), store=tmp_path_factory.mktemp("store")) as recording:
        train()
    return recording.run


def test_the_peak_is_that_of_torchs_own_allocation_events(run, tmp_path):
    expected = peak_by_torchs_profiler(train, tmp_path)
    assert run.observed.peak_bytes.max() == expected
    assert run.alive_at_peak("observed").size_bytes.sum() == expected


def test_the_peak_names_the_loss_and_the_optimizers_state(run):
    owners, weight_bytes = run.alive_at_peak("observed"), 4 * (65 * 256 + 257 * 2000)
    by_category = owners.groupby("category").size_bytes.sum()
    assert (by_category["parameters"], by_category["optimizer state"]) == (
        weight_bytes,
        2 * weight_bytes + 16,
    )
    loss = owners[owners.module == "CrossEntropyLoss"]
    assert loss.size_bytes.sum() // (1024 * 2000 * 4) == 3  # the log-softmax, and two gradients
    assert {source_of(row) for row in loss.itertuples()} == {"loss(model(x), y).backward()"}


def test_the_real_trace_has_phases_modules_and_lines(run):
    events = run.events[run.events.backend == "observed"]
    forward = events[events.name == "aten::addmm"]
    assert forward[["step", "phase", "module"]].to_numpy().tolist() == [
        [s, "forward", m] for s in (2, 3) for m in "02"
    ]
    assert {source_of(row) for row in forward.itertuples()} == {"loss(model(x), y).backward()"}
    backward = events[events.name == "aten::gelu_backward"]
    assert set(zip(backward.phase, backward.module, strict=True)) == {("backward", "1")}
    updates = events[events.name == "aten::addcdiv_"]
    assert (set(updates.phase), {source_of(row) for row in updates.itertuples()}) == (
        {"optimizer"},
        {"optimizer.step()"},
    )
    assert not events.name.str.startswith("workbench").any()
    assert run.steps[run.steps.backend == "observed"].step.tolist() == [2, 3]
    assert run.trace_path("observed") != run.trace_path()
    assert len(wb.diff(run, run, backends="observed").ops)


def test_a_model_from_before_the_block_counts():
    model, x = nn.Linear(500, 100, bias=False), torch.ones(10, 500)
    with wb.capture(backends=()) as recording, torch.no_grad():
        for _ in range(3):
            model(x)
    assert set(recording.run.observed.peak_bytes) == {4 * (500 * 100 + 10 * 500 + 10 * 100)}


class Tracked(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        self.spread = getattr(self, "spread", 0) + hidden.var(0)
        return hidden


@pytest.mark.parametrize("steps", [None, "3:6"])
def test_growth_through_autograd_names_the_line_that_holds_it(steps):
    model, x = Tracked(64, 64), torch.randn(1024, 64)
    with wb.capture(backends=(), steps=steps) as recording:
        for _ in range(6):
            model(x).tanh().mean().backward()
    row = finding(recording.run, "memory-growth")
    assert "grows by 256 KiB in each step" in row.message and "detach()" in row.fix
    assert source_of(row).startswith("self.spread =")


@pytest.mark.parametrize("keeps_outputs", [True, False])
def test_growth_in_a_list_names_the_line_that_appends(keeps_outputs):
    model, kept = nn.Linear(64, 64), []
    with wb.capture(backends=()) as recording, torch.no_grad():
        for _ in range(6):
            output = model(torch.ones(1024, 64))
            kept.append(output if keeps_outputs else output.mean())
    if keeps_outputs:
        assert source_of(finding(recording.run, "memory-growth")).startswith("kept.append")
    else:
        assert "memory-growth" not in set(recording.run.findings.code)


def test_without_a_compiler_memory_is_unknown_and_time_is_still_measured(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(cpu_allocator, "_library", cpu_allocator._library.__wrapped__)
    with wb.capture(backends=()) as recording:
        train(3)
    run = recording.run
    assert run.observed.peak_bytes.isna().all() and (run.observed.wall_us > 0).all()
    assert "no-such-compiler" in finding(run, "no-observed-memory").message


def test_tensors_outlive_the_counter():
    with contextlib.closing(cpu_allocator.CpuCounter()) as counter:
        inside = torch.ones(1000)
        assert counter.current_bytes() == 4000
    assert inside.resize_(5000)[:1000].sum() == 1000


@pytest.mark.parametrize("steps", [1, 2])
def test_a_short_job_gets_the_timeline_of_its_first_step(steps):
    with wb.capture(backends=()) as recording:
        train(steps)
    run = recording.run
    assert run.observed.profiled.tolist() == [True, False][:steps]
    assert run.alive_at_peak("observed").size_bytes.sum() == run.observed.peak_bytes[0]
