"""What is said about a real job: its compiles, its data, its slow steps and its replays."""

import gc
import itertools

import pytest
import torch
from torch import nn

import workbench as wb
from tests.watch.job import finding, source_of, train
from workbench.analysis.observed import describe_saving
from workbench.watch import samples, watcher


def capture(**options):
    return wb.capture(**{"backends": (), **options})


def codes(recording):
    return set(recording.run.findings.code)


@pytest.mark.parametrize("data_ms", [35, 1])
def test_slow_data_is_found_at_the_loop(clock, data_ms):
    with capture() as recording:
        train(clock, [data_ms] * 6)
    if data_ms == 1:
        assert not codes(recording) & {"data-loading", "slow-steps", "memory-growth"}
    else:
        row = finding(recording.run, "data-loading")
        assert "35% of the time (35.0 ms in a step, and 210 ms in all)" in row.message
        assert "num_workers" in row.fix and source_of(row).endswith("# the loop")


def test_a_stalled_loader_explains_a_slow_step(clock):
    with capture() as recording:
        train(clock, [0, 0, 0, 0, 0, 500, 0, 300, 0, 0])
    row = finding(recording.run, "slow-steps")
    assert row.message.startswith(
        "Step 5 took 565 ms, while a typical step takes 65.0 ms. It spent an extra 500 ms"
    )
    assert "data loader" in row.message and "step 7" in row.message and source_of(row).endswith("# the loop")


def test_a_collection_explains_a_slow_step(clock, monkeypatch):
    def collect(step):
        if step == 5:
            gc.callbacks.insert(0, slow := lambda phase, details: clock.spend(400 if phase == "stop" else 0))
            gc.collect()
            gc.callbacks.remove(slow)

    monkeypatch.setattr(watcher, "perf_counter_ns", clock.now_ns)
    with capture() as recording:
        train(clock, [0] * 8, between=collect)
    row = finding(recording.run, "slow-steps")
    assert "400 ms in Python's garbage collector" in row.message and source_of(row) == "gc.collect()"


def test_a_slow_step_without_a_known_cause_gets_its_phase(clock):
    with capture() as recording:
        train(clock, [0] * 8, between=lambda step: clock.spend(900 if step == 6 else 0))
    row = finding(recording.run, "slow-steps")
    assert "900 ms outside the model" in row.message and "steps='6:7'" in row.fix


def test_a_recompile_that_happened_is_observed_and_explains_its_step(clock):
    def backend(graph, example_inputs):
        clock.spend(2000)
        return graph.forward

    compiled = torch.compile(nn.Linear(4, 4), backend=backend)
    with capture() as recording:
        for size in (2, 2, 2, 2, 2, 3, 4):
            clock.spend(10)
            compiled(torch.ones(size, 4))
    run = recording.run
    assert run.recompiles[["observed", "old", "new"]].to_numpy().tolist() == [[True, "[2, 4]", "[3, 4]"]]
    assert "recompiled once" in finding(run, "recompile").message
    assert "Step 5 took 2.01 s" in finding(run, "slow-steps").message
    assert set(run.compiles.backend) == {"backend"}


def test_a_plain_module_only_would_recompile():
    model = nn.Linear(4, 4)
    with capture() as recording:
        for size in (2, 3):
            model(torch.ones(size, 4))
    run = recording.run
    assert run.recompiles.observed.tolist() == [False] and not run.observed.compile_us.any()
    row = finding(run, "recompile")
    assert "would recompile" in row.message and source_of(row) == "model(torch.ones(size, 4))"


@pytest.mark.parametrize("in_a_window", [False, True])
def test_a_warm_job_has_no_recompile(in_a_window):
    compiled, sizes = torch.compile(nn.Linear(4, 4), backend="eager"), iter(range(2, 10))
    for size in itertools.islice(sizes, 0 if in_a_window else 4):
        compiled(torch.ones(size, 4))
    with capture(steps="4:" if in_a_window else None) as recording:
        for size in sizes:
            compiled(torch.ones(size, 4))
    assert recording.run.recompiles.empty and "recompile" not in codes(recording)
    assert recording.run.graphs.calls.sum() == 4


def test_a_recompile_of_code_that_was_warm_is_seen():
    compiled = torch.compile(lambda x: x.sin(), backend="eager")
    compiled(torch.ones(2))
    with capture() as recording:
        compiled(torch.ones(2, dtype=torch.float64))
    assert recording.run.recompiles[["observed", "cause"]].to_numpy().tolist() == [[True, "dtype"]]


def test_blocks_compiled_inside_a_plain_model_reach_the_limit():
    class Named(nn.Module):
        def forward(self, x):
            return x * len(self.name)

    model, graphs = nn.Sequential(*(Named() for _ in range(10))), []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    for number, block in enumerate(model):
        block.name = "a" * number
        block.compile(backend=backend)
    with capture() as recording:
        model(torch.ones(2))
    rows = recording.run.recompiles
    assert len(graphs) == 8 and rows.observed.all() and rows.limit_hit.tolist() == [False] * 7 + [True]
    assert (
        "reached Dynamo's recompile limit after 8 compiles"
        in finding(recording.run, "recompile-limit").message
    )


def test_a_break_in_a_plain_module_is_marked_as_hypothetical():
    class Breaks(nn.Module):
        def forward(self, x):
            torch._dynamo.graph_break()
            return x.sin()

    for model, is_plain in ((Breaks(), True), (torch.compile(Breaks(), backend="eager"), False)):
        with capture() as recording:
            for _ in range(3):
                model(torch.ones(2))
        message = finding(recording.run, "graph-break").message
        assert "reached 3 times" in message and ("would happen" in message) == is_plain


def test_a_module_that_fails_in_replay_leaves_the_steps_and_the_other_graphs():
    class Reads(nn.Module):
        def forward(self, x):
            return x * next(numbers)

    numbers, reads, layer = iter(range(3)), Reads(), nn.Linear(2, 2)
    with capture(backends=("eager",)) as recording:
        for _ in range(3):
            layer(reads(torch.ones(2)))
    run = recording.run
    assert (
        "3 calls" in finding(run, "replay-failed").message
        and "StopIteration" in finding(run, "replay-failed").message
    )
    assert (len(run.observed), run.graphs.calls.tolist(), run.meta["status"]) == (3, [3], "complete")


def test_calls_beyond_the_bound_on_samples_are_counted(monkeypatch):
    monkeypatch.setattr(samples, "MOST_BYTES", 4 * (100 + 200))
    model = nn.ReLU()
    with capture() as recording:
        for size in (100, 200, 300, 100, 300):
            model(torch.ones(size))
    assert finding(recording.run, "calls-not-sampled").message.startswith("2 of 5 model calls")


def test_shapes_keeps_the_costliest_and_says_what_they_stand_for():
    model = nn.Linear(4, 4)
    with capture(backends=("eager",), shapes=2, dynamic=True, trace=False, memory=False) as recording:
        for size in (2, 3, 50, 10, 10, 10, 10, 5):
            model(torch.ones(size, 4))
    run = recording.run
    assert sorted(run.subgraphs.calls) == [1, 4] and run.subgraphs.shapes.str.contains("50|10").all()
    assert "2 of 5 shapes" in (message := finding(run, "shapes-left-out").message) and "5 of 8" in message


@pytest.mark.parametrize(
    ("own", "replayed_ms", "expected"),
    [
        ("eager", 120, "inductor would save about 20.0 ms (20%) of the real step."),
        ("eager", 900, "inductor would save about 30.0 ms (30%) of the real step."),
        ("inductor", 120, "No backend would clearly shorten"),
        ("thunder", 120, "runs under thunder, so add that backend"),
        (None, 120, "unknown"),
    ],
)
def test_the_saving_is_relative_to_the_jobs_backend_and_bounded_by_the_real_step(own, replayed_ms, expected):
    times = {
        "data_us": 4e4,
        "forward_us": 2e4,
        "backward_us": 4e4,
        "optimizer_us": 0,
        "compile_us": 0,
        "other_us": 0,
    }
    steps = [{"step": step, "wall_us": 1e5, "profiled": False, **times} for step in (1, 2, 3)]
    totals = [
        {"backend": name, "status": "ok", "basis": "graphs", "step_us": ratio * replayed_ms * 1000}
        | dict.fromkeys(("ratio", "ratio_low", "ratio_high"), ratio)
        for name, ratio in (("eager", 1), ("inductor", 0.5))
    ]
    assert expected in describe_saving(
        steps, {"backend": own}, totals, {"eager": "eager", "inductor": "inductor"}
    )


def test_a_call_without_a_tensor_operation_leaves_the_graphs_of_the_calls_before_it():
    compiled = torch.compile(lambda x: x.softmax(-1) if len(x) else x, backend="eager")
    with wb.capture(backends=(), trace=False, memory=False) as recording:
        for rows in (3, 3, 0):
            compiled(torch.ones(rows, 3))
    assert recording.run.graphs.calls.tolist() == [2]
