"""When Dynamo or the user's backend fails, the run and the exception both name the user's line."""

import pytest
import torch

import workbench as wb
from tests.dynamo.helpers import after_dry_run, captured
from tests.models import broken, finding, line_of, profile, raising
from workbench.dynamo.graph_capture import capture_step


def trips_dynamo(x):
    y = x.sin()
    torch._dynamo.graph_break()
    torch._dynamo.comptime.comptime(lambda context: 1 / 0)
    return y.cos()


def assert_names(found, fn, text, error=None):
    assert (found.file, found.line) == (fn.__code__.co_filename, line_of(fn, text))
    if error is not None:
        assert f"{found.file}:{found.line}" in error.__notes__[0]


def test_profile_goes_on_eagerly_and_keeps_the_graph_from_before():
    run = profile(trips_dynamo, torch.ones(2), backends=())
    assert len(run.graphs) == 1
    assert_names(finding(run, "dynamo-error"), trips_dynamo, "1 / 0")
    assert "ran eagerly" in finding(run, "dynamo-error").message


def test_capture_passes_the_exception_on_and_keeps_the_graph_from_before():
    with pytest.raises(Exception) as plain:
        torch.compile(trips_dynamo, backend="eager")(torch.ones(2))
    with pytest.raises(plain.type) as raised, wb.capture(backends=()) as recording:
        torch.compile(trips_dynamo, backend="eager")(torch.ones(2))
    assert raised.type is plain.type
    assert (recording.run.meta["status"], len(recording.run.graphs)) == ("incomplete", 1)
    assert_names(finding(recording.run, "dynamo-error"), trips_dynamo, "1 / 0", raised.value)


def test_an_error_that_the_user_suppresses_is_reported():
    with torch._dynamo.config.patch(suppress_errors=True):
        run = captured(trips_dynamo, (torch.ones(2),))
    assert_names(finding(run, "dynamo-error"), trips_dynamo, "1 / 0")


def test_a_failure_before_any_graph_is_stored():
    with pytest.raises(torch._dynamo.exc.Unsupported), wb.capture(backends=()) as recording:
        torch.compile(broken, backend="eager", fullgraph=True)(torch.ones(2))
    assert recording.run.graphs.empty
    assert_names(finding(recording.run, "dynamo-error"), broken, "graph_break")


def test_a_backends_failure_that_the_block_catches_is_reported_as_the_backends():
    with wb.capture(backends=()) as recording, pytest.raises(torch._dynamo.exc.BackendCompilerFailed):
        torch.compile(lambda x: x + 1, backend=raising(ValueError("no")))(torch.ones(2))
    found = finding(recording.run, "dynamo-error")
    assert found.message.startswith("The backend")
    assert found.file == __file__


def test_a_break_under_fullgraph_ends_the_step_and_keeps_the_earlier_graphs():
    kept, arguments = [], after_dry_run(torch.compile(broken, backend="eager", fullgraph=True), torch.ones(2))
    with pytest.raises(torch._dynamo.exc.Unsupported) as raised:
        capture_step(*arguments, keep=kept.append)
    (found,) = (each for each in kept[0].findings if each.code == "dynamo-error")
    assert_names(found, broken, "graph_break", raised.value)
    assert "fullgraph=True" in found.message
    assert [row.cost_us for row in kept[0].breaks] in ([], [None])


def test_another_ranks_breaks_make_this_one_repeat_its_step_too():
    runs = []
    x = torch.ones(2, requires_grad=True)
    x.register_hook(runs.append)
    arguments = after_dry_run(torch.sin, x)
    for elsewhere, expected in ((False, 1), (True, 4)):
        runs.clear()
        capture_step(*arguments, warm_runs=3, decide=lambda here, elsewhere=elsewhere: here or elsewhere)
        assert len(runs) == expected


def test_profile_stores_a_run_when_a_break_under_fullgraph_ends_it():
    with pytest.raises(torch._dynamo.exc.Unsupported) as raised:
        profile(torch.compile(broken, backend="eager", fullgraph=True), torch.ones(2), backends=())
    run = wb.load("broken")
    assert run.meta["status"] == "incomplete"
    assert_names(finding(run, "dynamo-error"), broken, "graph_break", raised.value)
