"""Graph breaks: their causes, their fixes, and the time that is charged to them."""

import logging
import runpy
import time

import pytest
import torch
from torch import nn

import workbench as wb
from tests.dynamo.helpers import after_dry_run, captured, passing_on
from tests.models import broken, finding, line_of, profile
from workbench.dynamo import break_timer
from workbench.dynamo.graph_capture import capture_step

LOGGER = logging.getLogger(__name__)


def reads(x):
    return x * x.sum().item()


def keeps_the_tensor(x):
    return x * x.sum()


def prints(x):
    print(x + 1)
    return x * 2


def logs(x):
    LOGGER.debug("here")
    return x * 2


def logs_only_in_eager(x):
    if not torch.compiler.is_compiling():
        LOGGER.debug("here")
    return x * 2


def branches(x):
    return x + 1 if x.sum() > 0 else x - 1


def chooses(x):
    return torch.where(x.sum() > 0, x + 1, x - 1)


def selects(x):
    return x[x > 0].sum()


def masks(x):
    return torch.where(x > 0, x, 0).sum()


@torch.compiler.disable
def hidden(x):
    return x.cos()


def calls_hidden(x):
    return hidden(x.sin())


@torch.library.custom_op("workbench_test::cosine", mutates_args=())
def registered(x: torch.Tensor) -> torch.Tensor:
    return x.cos()


registered.register_fake(torch.empty_like)


def calls_registered(x):
    return registered(x.sin())


def asks_the_time(x):
    return x * (time.process_time() >= 0)


def is_told_the_time(x, time_s=1.0):
    return x * (time_s >= 0)


def unbroken(x):
    return x.sin().cos()


@pytest.mark.parametrize(
    ("fn", "cause", "advice", "cured", "settings"),
    [
        (reads, "item", "as a tensor", keeps_the_tensor, {}),
        (reads, "item", "capture_scalar_outputs = True", reads, {"capture_scalar_outputs": True}),
        (
            prints,
            "print",
            "reorderable_logging_functions",
            prints,
            {"reorderable_logging_functions": {print}},
        ),
        (logs, "logging", "is_compiling()", logs_only_in_eager, {}),
        (branches, "branch", "torch.where", chooses, {}),
        (selects, "data-shape", "torch.where", masks, {}),
        (
            selects,
            "data-shape",
            "output_shape_ops = True",
            selects,
            {"capture_dynamic_output_shape_ops": True},
        ),
        (broken, "explicit", "Remove the call", unbroken, {}),
        (calls_hidden, "disabled", "custom_op", calls_registered, {}),
        (asks_the_time, "untraceable", "pass in its result", is_told_the_time, {}),
    ],
)
def test_the_cure_for_a_break_removes_it(fn, cause, advice, cured, settings):
    x = torch.ones(3)
    run = captured(fn, (x,))
    assert run.breaks[["cause", "file"]].to_numpy().tolist() == [[cause, fn.__code__.co_filename]]
    assert advice in finding(run, "graph-break").fix

    with torch._dynamo.config.patch(settings):
        after = captured(cured, (x,))
    assert (len(after.breaks), len(after.graphs)) == (0, 1)
    assert torch.equal(cured(x), fn(x))


def test_a_break_inside_the_standard_library_is_at_the_users_line():
    def fetches(x):
        return x + logging.getLogger(__name__).getEffectiveLevel()

    assert set(captured(fetches, (torch.ones(2),)).breaks.line) == {line_of(fetches, "getLogger")}


def test_a_break_in_a_library_names_it_and_the_users_line_that_calls_it(tmp_path):
    path = tmp_path / "site-packages" / "noisy" / "core.py"
    path.parent.mkdir(parents=True)
    path.write_text("def shout(x):\n    print(x)\n    return x + 1\n")
    shout = runpy.run_path(path)["shout"]

    def mine(x):
        return shout(x * 2)

    run = captured(mine, (torch.ones(2),))
    assert run.breaks[["library", "line", "caller_file", "caller_line"]].to_numpy().tolist() == [
        ["noisy", 2, __file__, line_of(mine, "shout")]
    ]
    assert f"in noisy, called from test_graph_breaks.py:{line_of(mine, 'shout')}" in run.findings.message[0]


def test_a_break_under_one_decorator_twice_is_counted_once():
    assert captured(passing_on(passing_on(broken)), (torch.ones(2),)).breaks.hits.tolist() == [1]


def test_a_break_that_leaves_no_graph_names_the_skipped_function():
    def looping(x):
        for _ in range(3):
            x = x + x.sum().item()
        return x

    run = profile(looping, torch.ones(2), backends=())
    assert run.breaks[["line", "cause", "skipped"]].to_numpy().tolist() == [
        [line_of(looping, "item"), "item", "looping"]
    ]
    assert "inside a loop, so looping runs eagerly" in finding(run, "graph-break").message
    assert "graph breaks" in finding(run, "no-graphs").message


def test_the_breaks_of_a_compiled_training_step_are_expected_and_go_when_only_the_model_is_compiled():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())

    def step(x, model=model):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    run = captured(step, (torch.ones(2),))
    assert set(run.breaks.cause) == {"optimizer", "backward"}
    assert set(run.findings[run.findings.code == "graph-break"].severity) == {"info"}
    with wb.capture(backends=()) as recording:
        step(torch.ones(2), torch.compile(model, backend="eager"))
    assert recording.run.breaks.empty


class Clock:
    """A clock that advances only in `spend`, which is also a graph break."""

    def __init__(self):
        self.now_us = 0

    @torch.compiler.disable
    def spend(self, time_us):
        self.now_us += time_us


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(break_timer, "perf_counter_ns", lambda: clock.now_us * 1000)
    return clock


def costs(run):
    return dict(zip(run.breaks.code, run.breaks.cost_us, strict=True))


def test_each_break_is_charged_its_own_time_and_none_of_compiling_graphs_or_the_caller(clock):
    def slow_backend(gm, example_inputs):
        clock.now_us += 10**6
        return lambda *inputs: (clock.spend(10**4), gm(*inputs))[1]

    def helper(x):
        clock.spend(3)
        return x.tanh()

    def fn(x):
        y = x.sin()
        clock.spend(100)
        y = helper(helper(y.cos())).exp()
        clock.spend(20)
        return y

    compiled = torch.compile(fn, backend=slow_backend)
    with wb.capture(backends=()) as recording:
        for _ in range(2):
            compiled(torch.ones(2))
            clock.spend(5000)
    assert costs(recording.run) == {"clock.spend(100)": 200, "clock.spend(3)": 12, "clock.spend(20)": 40}
    assert "200 µs" in recording.run.findings.message[0]


def test_a_skipped_function_is_charged_from_its_start_to_its_end(clock):
    def inner(x):
        for _ in range(2):
            clock.spend(7)
        return x.sin()

    def outer(x):
        for _ in range(3):
            clock.spend(100)
            x = inner(x)
        return x

    run = captured(outer, (torch.ones(2),), (torch.ones(2),))
    assert costs(run) == {"clock.spend(100)": 600, "clock.spend(7)": 84}


def test_a_backward_pass_is_not_charged_to_the_break_that_starts_it(clock):
    def step(x):
        x.sin().sum().backward()
        return x.cos()

    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda _: clock.spend(1000))
    assert costs(captured(step, (x,)))["x.sin().sum().backward()"] == 0
    assert clock.now_us == 1000


def test_a_step_is_charged_the_median_of_its_warm_runs_and_counts_once(clock):
    times_us = iter([1000, 2000, 9, 50, 4])

    @torch.compiler.disable
    def pause():
        clock.spend(next(times_us))

    def fn(x):
        y = x.sin()
        pause()
        return y.cos()

    capture = capture_step(*after_dry_run(fn, torch.ones(2, requires_grad=True)), warm_runs=3)
    assert [(row.hits, row.cost_us) for row in capture.breaks] == [(1, 9)]
    assert [(use.calls, use.gradients.passes) for graph in capture.graphs for use in graph.uses] == [
        (1, 1)
    ] * 2


def test_a_step_that_cannot_run_again_keeps_its_breaks_without_a_cost():
    take = torch.compiler.disable(iter(range(2)).__next__)
    run = profile(lambda x: x.sin() + take(), torch.ones(2), backends=())
    assert len(run.breaks) == 1
    assert run.breaks.cost_us.isna().all()
    assert "outside graphs" not in finding(run, "graph-break").message
