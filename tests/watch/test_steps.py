"""Where steps end, how their time is split, and which of them are recorded."""

import gc
import itertools

import pytest
import torch

import workbench as wb
from tests.watch.job import Model, Optimizer, finding, split_ms, train

X = torch.ones(2, 4)


def capture(**options):
    return wb.capture(backends=(), **options)


def test_a_step_is_split_into_its_phases(clock):
    with capture() as recording:
        clock.spend(9000)  # Imports and the like are no part of step 0.
        train(clock, [7, 8, 9, 10, 11, 12], between=lambda step: clock.spend(2))
    run = recording.run
    assert split_ms(run) == [[data, 20, 40, 5, 0, 2] for data in range(7, 13)]
    assert run.observed.step.tolist() == list(range(6))
    assert run.observed.wall_us.tolist() == [1000 * (67 + data) for data in range(7, 13)]
    assert run.observed.profiled.tolist() == [True, False, True, True, False, False]
    # Steps 1, 4 and 5 are typical.
    assert run.meta["headline"].startswith("A real step takes 78.0 ms (median of 3) and peaks at")


def test_accumulated_batches_make_one_step(clock):
    model = Model(clock)
    optimizer = Optimizer(model, clock)
    with capture(steps="0:2") as recording:
        for batch in range(9):
            model(X).sum().backward()
            if batch % 3 == 2:
                optimizer.step()
    assert split_ms(recording.run) == [[0, 60, 120, 5, 0, 0]] * 2
    assert recording.run.subgraphs[["calls", "backward_calls"]].to_numpy().tolist() == [[6, 6]]


def test_a_step_that_the_scaler_skips_still_counts(clock):
    model, scaler = Model(clock), torch.amp.GradScaler("cpu")
    optimizer = Optimizer(model, clock)
    with capture() as recording:
        for factor in (1, torch.inf, 1, 1):
            scaler.scale(factor * model(X).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [row[3] for row in split_ms(recording.run)] == [5, 0, 5, 5]


@pytest.mark.parametrize("steps", [None, "0:1", "1:2", "2:4"])
def test_two_optimizers_share_a_step(clock, steps):
    models = [Model(clock), Model(clock)]
    optimizers = [Optimizer(model, clock) for model in models]
    with capture(steps=steps) as recording:
        for _ in range(5):
            for model, optimizer in zip(models, optimizers, strict=True):
                model(X).sum().backward()
                optimizer.step()
    count = {None: 5, "2:4": 2}.get(steps, 1)
    assert split_ms(recording.run) == [[0, 40, 80, 10, 0, 0]] * count


def test_a_closures_work_is_not_the_optimizers(clock):
    model = Model(clock)
    optimizer = Optimizer(model, clock)

    def closure():
        clock.spend(3)
        model(X).sum().backward()

    with capture() as recording:
        for _ in range(3):
            optimizer.step(closure)
    assert split_ms(recording.run) == [[0, 20, 40, 5, 0, 3]] * 3


@pytest.mark.parametrize("has_backward", [False, True])
def test_without_an_optimizer_a_step_is_a_model_call_with_its_backward(clock, has_backward):
    model, loss = Model(clock), torch.nn.MSELoss()
    with capture() as recording:
        for _ in range(3):
            value = loss(model(X), X)
            if has_backward:
                value.backward()
    assert split_ms(recording.run) == [[0, 20, 40 if has_backward else 0, 0, 0, 0]] * 3


def test_steps_that_are_marked_by_hand_win(clock):
    with capture() as recording:
        for _ in range(2):
            clock.spend(1)
            train(clock, [0, 0, 0])
            recording.step()
    assert split_ms(recording.run) == [[0, 60, 120, 15, 0, 1]] * 2
    with pytest.raises(wb.WorkbenchError, match="only inside"):
        recording.step()


def test_compiling_is_a_phase_of_its_own(clock):
    def backend(graph, example_inputs):
        clock.spend(3000)
        return graph.forward

    compiled = torch.compile(lambda x: x.sin(), backend=backend, dynamic=False)
    with capture() as recording:
        for size in (2, 2, 2, 3, 3):
            compiled(torch.ones(size))
    assert [row[4] for row in split_ms(recording.run)] == [3000, 0, 0, 3000, 0]


@pytest.mark.parametrize(
    ("steps", "numbers"), [("3:5", [3, 4]), (":2", [0, 1]), ("5:", [5, 6]), (" 6 : 7", [6])]
)
def test_only_the_window_is_recorded_and_the_block_goes_on(clock, steps, numbers):
    with capture(steps=steps) as recording:
        train(clock, range(7))
    run = recording.run
    assert run.observed.step.tolist() == [row[0] for row in split_ms(run)] == numbers
    assert set(run.graphs.calls) == {len(numbers)}
    assert run.meta["job"]["steps"] == 7


@pytest.mark.parametrize(("steps", "recorded", "severity"), [("10:13", 0, "error"), ("3:6", 1, "warning")])
def test_a_window_that_is_not_reached_says_how_many_steps_there_were(clock, steps, recorded, severity):
    with capture(steps=steps) as recording:
        train(clock, range(4))
    row = finding(recording.run, "window-not-reached")
    assert ("made 4 steps" in row.message, row.severity, len(recording.run.observed)) == (
        True,
        severity,
        recorded,
    )
    assert "no-graphs" not in set(recording.run.findings.code)


@pytest.mark.parametrize("steps", ["10", "10-13", "-3:", "1:2:3", "a:b", "", "5:5", "5:2", 10, (1, 2)])
def test_malformed_steps_are_refused_before_the_job_starts(steps):
    with pytest.raises(wb.WorkbenchError, match=r"FIRST:END|holds 0 steps"):
        capture(steps=steps)


@pytest.mark.parametrize("option", [{"steps": "1:2"}, {"shapes": 2}])
def test_profile_refuses_the_options_of_a_job(option):
    with pytest.raises(wb.WorkbenchError, match="Use capture"):
        wb.profile(torch.sin, X, **option)


@pytest.mark.parametrize("error", [ValueError("the job's own"), KeyboardInterrupt(), SystemExit(3)])
def test_a_job_that_raises_keeps_its_steps_and_its_exception(clock, error):
    def fail(step):
        if step == 3:
            raise error

    with pytest.raises(type(error)) as raised, capture() as recording:
        train(clock, range(9), between=fail)
    assert raised.value is error and not vars(error) and error.__context__ is None
    run = recording.run
    assert (run.observed.step.tolist(), run.meta["status"]) == ([0, 1, 2], "incomplete")
    assert "observed" in set(run.memory.backend) & set(run.events.backend)


def test_nothing_but_the_rows_grows_with_the_number_of_calls():
    model, counts = torch.nn.Linear(4, 4), []
    with capture():
        for call in range(601):
            model(X).sum().backward()
            if call % 300 == 0:
                gc.collect()
                counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 30


def test_a_capture_inside_another_gets_its_own_steps(clock):
    with capture() as outer:
        train(clock, [1, 1])
        with capture() as inner:
            train(clock, [2, 2, 2])
        wb.profile(torch.nn.ReLU(), X, backends=("eager",))
    assert [[row[0] for row in split_ms(each.run)] for each in (outer, inner)] == [[1, 1], [2, 2, 2]]


def test_a_gpus_events_are_read_only_once_they_have_passed():
    """This shows the logic around the events. It says nothing about CUDA itself."""
    from workbench.watch.phase_clock import PhaseClock

    times_ms, device = itertools.count(0, 10), {"now_ms": -1, "waits": 0}

    class Event:
        def __init__(self):
            self.time_ms = next(times_ms)

        def query(self):
            return self.time_ms <= device["now_ms"]

        def synchronize(self):
            device["waits"] += not self.query()
            device["now_ms"] = max(device["now_ms"], self.time_ms)

        def elapsed_time(self, end):
            assert end.query()
            return end.time_ms - self.time_ms

    clock = PhaseClock(lambda: 0)
    clock.follow_device(Event)
    clock.switch("forward")
    clock.switch("backward")
    reading = clock.read()
    assert (reading, device["waits"]) == ({}, 0)
    clock.finish()
    assert (reading["other"], reading["forward"], reading["backward"], device["waits"]) == (1e4, 1e4, 1e4, 1)


@pytest.mark.cuda
def test_a_job_on_a_gpu_is_never_synchronised_and_keeps_its_own_peak():
    model = torch.nn.Linear(1024, 1024, device="cuda")
    optimizer, x = torch.optim.SGD(model.parameters()), torch.ones(4096, 1024, device="cuda")
    with capture(trace=False, memory=False) as recording:
        for step in range(6):
            if step == 2:
                torch.cuda.reset_peak_memory_stats()
                torch.cuda.set_sync_debug_mode("error")
            model(x).square().sum().backward()
            optimizer.step()
        torch.cuda.set_sync_debug_mode("default")
        peak_bytes = torch.cuda.max_memory_allocated()
    steps = recording.run.observed[2:]
    assert (steps.backward_us > 0).all()
    # The job's own figure also includes the copy of one sample.
    assert 0 <= peak_bytes - steps.peak_bytes.max() <= 16 * 2**20


@pytest.mark.parametrize("has_scaler", [False, True])
def test_far_from_the_window_steps_are_counted_without_hearing_of_modules(clock, has_scaler):
    model, scaler, is_patched = Model(clock), torch.amp.GradScaler("cpu", enabled=has_scaler), []
    optimizer, plain = Optimizer(model, clock), vars(torch.nn.Module)["_call_impl"]
    with capture(steps="8:10") as recording:
        for step in range(13):
            is_patched.append(vars(torch.nn.Module)["_call_impl"] is not plain)
            clock.spend(step)
            scaler.scale((torch.inf if step == 4 else 1) * model(X).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert split_ms(recording.run) == [[0, 20, 40, 5, 0, 8], [0, 20, 40, 5, 0, 9]]
    assert [step for step in range(13) if is_patched[step]] == [0, 1, 6, 7, 8, 9]
    assert recording.run.meta["job"]["steps"] == 13
