"""What capture sees, and that it leaves Dynamo as it was."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import workbench as wb
from tests.models import CHEAP, Block, Spy, Tower, assert_all_ok, broken, finding, line_of, profile, statuses


def described(run):
    breaks = run.breaks.drop(columns=["cost_us", "share"])
    return [table.to_csv() for table in (run.graphs, run.subgraphs, breaks, run.nodes)]


def test_graphs_and_breaks_carry_the_users_lines():
    run = profile(broken, torch.randn(4))

    assert run.graphs[["function", "line", "calls", "nodes"]].to_numpy().tolist() == [
        ["broken", line_of(broken, "sin"), 1, 1],
        ["broken", line_of(broken, "cos"), 1, 1],
    ]
    (row,) = run.breaks.itertuples()
    assert (row.file, row.line, row.hits) == (broken.__code__.co_filename, line_of(broken, "graph_break"), 1)
    assert "graph_break" in row.reason
    assert row.code == "torch._dynamo.graph_break()"
    assert finding(run, "graph-break").line == row.line


def test_a_break_in_a_helper_is_one_row_that_counts_each_time_it_is_reached():
    def thrice(x):
        return broken(broken(broken(x + 1)))

    run = profile(thrice, torch.randn(4), backends=())
    assert run.breaks[["line", "hits"]].to_numpy().tolist() == [[line_of(broken, "graph_break"), 3]]
    assert sorted(run.graphs.calls) == [1, 3, 3]


def test_nodes_have_their_module_path_and_line():
    nodes = profile(Tower(layers=2), torch.randn(3, 4), backends=()).nodes
    assert list(dict.fromkeys(nodes.module)) == [
        "stem", "blocks.0.linear", "blocks.0.norm", "blocks.0",
        "blocks.1.linear", "blocks.1.norm", "blocks.1", "head",
    ]  # fmt: skip
    assert set(nodes[nodes.target == "relu"].line) == {line_of(Block.forward, "relu")}


def test_keyword_arguments_and_nested_outputs():
    def nested(x, *, scale, shift):
        return {"a": [x * scale, (x + shift, None)], "note": "text"}

    x = torch.randn(4, requires_grad=True)
    run = profile(nested, x, kwargs={"scale": 2, "shift": torch.ones(4)})
    assert_all_ok(run)
    assert "random gradients" in run.meta["step"]


@pytest.mark.parametrize("kind", ["function", "module", "module in place", "layer"])
def test_code_that_is_compiled_and_warm_is_captured_and_stays_warm(kind):
    counter, x = CompileCounter(), torch.randn(3, 4)
    if kind == "module in place":
        compiled = Tower()
        compiled.compile(backend=counter)
    else:
        plain = {"function": lambda x: x.sin() * 2, "module": Tower(), "layer": nn.Linear(4, 4)}[kind]
        compiled = torch.compile(plain, backend=counter)
    compiled(x)

    run = profile(compiled, x)
    compiled(x)

    assert_all_ok(run)
    assert len(run.graphs) == 1
    assert counter.frame_count == 1


def test_the_eager_baseline_of_compiled_code_runs_without_dynamo():
    spy = Spy()
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend=spy)
    run = profile(compiled, torch.zeros(2))
    assert not spy.seen
    assert run.totals.max_error.tolist() == [0, 1]


@pytest.mark.slow
def test_the_twentieth_capture_equals_the_first():
    class Broken(Tower):
        def forward(self, x):
            return broken(super().forward(x))

    model, x = Broken(layers=1), torch.randn(3, 4)
    first = profile(model, x, backends=())
    profile(model, torch.randn(5, 4), backends=())
    assert len(first.graphs) == 3
    for _ in range(19):
        assert described(profile(model, x, backends=())) == described(first)


@pytest.mark.slow
def test_twenty_captures_of_warm_code_are_equal_and_use_up_none_of_its_limit():
    def scaled(x, option):
        return x * len(option)

    counter, x = CompileCounter(), torch.randn(3)
    compiled = torch.compile(scaled, backend=counter)
    compiled(x, "warm")
    runs = []
    for _ in range(20):
        with wb.capture(backends=()) as recording:
            compiled(x, "a")
            compiled(x, "bb")
        runs.append(described(recording.run))
    assert len(recording.run.graphs) == 2
    assert all(run == runs[1] for run in runs[1:])  # Only the first has real compiles.

    assert counter.frame_count == 3
    for length in range(10):
        compiled(x, "x" * length)
    assert counter.frame_count == torch._dynamo.config.recompile_limit


def test_profiling_leaves_no_cache_entry_and_teaches_dynamo_no_shapes():
    def fn(x):
        return broken(x) + 1

    for size in (3, 5):
        profile(fn, torch.randn(size))
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(fn)

    spy = Spy()
    torch.compile(fn, backend=spy)(torch.randn(7))
    assert not any(isinstance(value, torch.SymInt) for examples in spy.examples for value in examples)


def test_a_limit_that_is_hit_while_capturing_is_reported_and_stays_the_jobs():
    def scaled(x, option):
        return x * len(option)

    counter = CompileCounter()
    compiled = torch.compile(scaled, backend=counter)
    with wb.capture(backends=()) as recording:
        for length in range(12):
            compiled(torch.ones(2), "x" * length)
    assert len(recording.run.graphs) == 8
    assert "4 of its calls ran eagerly" in finding(recording.run, "recompile-limit").message

    compiled(torch.ones(2), "new")
    assert counter.frame_count == 8


def test_a_function_with_fullgraph_runs_in_the_eager_baseline():
    assert_all_ok(profile(torch.compile(lambda x: x + 1, fullgraph=True), torch.ones(2), backends=("eager",)))


def test_fullgraph_still_raises_under_capture():
    with pytest.raises(torch._dynamo.exc.Unsupported), wb.capture(backends=()):
        torch.compile(broken, backend="eager", fullgraph=True)(torch.ones(2))


def test_compiled_code_runs_under_its_own_backend_while_captured():
    doubling = torch.compile(lambda x: x + 1, backend=lambda gm, _: lambda x: [gm(x)[0] * 2])
    with wb.capture(backends=()):
        result = doubling(torch.zeros(1))
    assert result.item() == 2


def train(model, optimizer, x):
    for _ in range(2):
        optimizer.zero_grad()
        nn.MSELoss()(model(x), torch.ones(6, 2)).backward()
        optimizer.step()


def test_capture_leaves_what_one_ordinary_execution_leaves():
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2))
    reference, x = copy.deepcopy(model), torch.randn(6, 4)

    torch.manual_seed(1)
    train(reference, torch.optim.Adam(reference.parameters()), x)
    expected_state = torch.get_rng_state()

    torch.manual_seed(1)
    with wb.capture(backends=CHEAP) as recording:
        train(model, torch.optim.Adam(model.parameters()), x)

    assert_all_ok(recording.run)
    assert torch.equal(torch.get_rng_state(), expected_state)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in reference.parameters()])
    assert recording.run.subgraphs[["calls", "backward_calls"]].to_numpy().tolist() == [[2, 2], [2, 2]]


def test_captured_inputs_are_those_of_the_call_even_if_they_are_overwritten_later():
    model, x = nn.Linear(2, 2, bias=False), torch.ones(1, 2)
    nn.init.constant_(model.weight, 3)
    spy = Spy(lambda *inputs: sorted(tensor.flatten()[0].item() for tensor in inputs))
    with wb.capture(backends={"spy": spy}):
        model(x)
        x.zero_()
        nn.init.zeros_(model.weight)
    assert all(seen == [1, 3] for seen in spy.seen)
    assert spy.seen


def test_large_weights_are_not_copied_and_a_later_change_is_reported():
    model = nn.Linear(4096, 2200, bias=False)
    spy = Spy(lambda *inputs: {tensor.data_ptr() for tensor in inputs})
    with wb.capture(backends={"spy": spy}) as recording:
        model(torch.ones(1, 4096))
        nn.init.zeros_(model.weight)
    assert model.weight.data_ptr() in spy.seen[0]
    assert finding(recording.run, "inputs-changed").severity == "info"


def test_capture_sees_compiled_callables_and_outermost_modules_once_each():
    tower, inner = Tower(), Block()
    compiled = torch.compile(lambda x: inner(x).tanh(), backend="eager")
    with wb.capture(backends=CHEAP, split="graph", trace=False) as recording:
        tower(torch.randn(3, 4))
        compiled(torch.randn(3, 8))
        compiled(torch.randn(3, 8))
    run = recording.run

    assert run.graphs[["function", "calls"]].to_numpy().tolist() == [["forward", 1], ["<lambda>", 2]]
    assert set(run.timings.phase) == {"forward"}
    assert set(run.totals.basis) == {"graphs"}
    eager = run.timings[run.timings.backend == "eager"].median_us
    assert run.totals.step_us[0] == pytest.approx(eager.iloc[0] + 2 * eager.iloc[1])
    assert nn.Module._compiled_call_impl is None


def test_a_module_that_overrides_call_does_not_recompile_under_capture():
    class Layer(Block):
        def __call__(self, x):
            return super().__call__(x)

    layer = Layer()
    compiled = torch.compile(lambda x: layer(x) + 1, backend="eager")
    with wb.capture(backends=()) as recording:
        for _ in range(3):
            compiled(torch.ones(2, 8))
    assert list(recording.run.graphs.calls) == [3]


def test_more_of_torchs_own_layers_than_the_recompile_limit_are_all_captured():
    layers = [nn.ReLU(), nn.GELU(), nn.SiLU(), nn.Tanh(), nn.Sigmoid(), nn.ELU(), nn.Softplus(), nn.Mish()]
    with wb.capture(backends=()) as recording:
        for layer in [*layers, nn.SELU(), nn.Hardtanh()]:
            layer(torch.ones(3))
    assert len(recording.run.graphs) == 10


@pytest.mark.parametrize(("backward", "phases"), [(False, {"forward"}), (True, {"forward", "backward"})])
def test_backward_can_be_forced_either_way_in_capture(backward, phases):
    with wb.capture(backends=("eager",), backward=backward, trace=False) as recording:
        output = Block()(torch.randn(2, 8))
        if not backward:
            output.sum().backward()
    assert set(recording.run.timings.phase) == phases


def test_a_profile_inside_a_capture_is_a_run_of_its_own():
    model, x = Block(), torch.randn(2, 8)
    with wb.capture(backends=("eager",)) as recording:
        inner = profile(model, x)
        model(x)
    assert_all_ok(inner)
    assert list(recording.run.graphs.calls) == [1]


def test_a_higher_order_operator_runs_in_the_eager_baseline():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    assert_all_ok(profile(branching, torch.ones(3)))


@pytest.mark.parametrize("entry", ["profile", "capture"])
def test_the_users_exception_comes_through_with_its_traceback(entry):
    model, x = Tower(), torch.randn(3, 5)
    with pytest.raises(RuntimeError, match="cannot be multiplied") as raised:
        if entry == "profile":
            profile(model, x)
        else:
            with wb.capture(backends=CHEAP):
                model(x)
    assert type(raised.value) is RuntimeError
    assert line_of(Tower.forward, "self.stem") - 1 in [frame.lineno for frame in raised.traceback]
    assert wb.runs().empty


def test_a_block_that_fails_keeps_the_graphs_from_before():
    with pytest.raises(KeyError), wb.capture() as recording:
        Block()(torch.randn(2, 8))
        raise KeyError("mine")
    assert (recording.run.meta["status"], len(recording.run.graphs)) == ("incomplete", 1)
    assert "KeyError" in finding(recording.run, "incomplete").message


def test_code_that_dynamo_fails_on_runs_eagerly_and_is_reported():
    @torch.library.custom_op("workbench_test::no_fake_kernel", mutates_args=())
    def opaque(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    class Opaque(nn.Module):
        def forward(self, x):
            return opaque(x * 2)

    with wb.capture(backends=CHEAP) as recording:
        result = Opaque()(torch.ones(1))
    assert result.item() == 3
    rows = recording.run.findings
    assert line_of(Opaque.forward, "opaque(") in list(
        rows[rows.code.isin(["dynamo-error", "graph-break"])].line
    )


def test_no_graph_in_a_function_without_tensor_work():
    run = profile(lambda n: n + 1, 3)
    assert "no tensor operation" in finding(run, "no-graphs").message
    assert (statuses(run, "eager"), statuses(run, "aot_eager")) == ({"ok"}, {"skipped"})


def test_no_graph_while_dynamo_is_switched_off():
    with torch.compiler.set_stance("force_eager"):
        run = profile(Block(), torch.randn(2, 8))
    assert "force_eager" in finding(run, "no-graphs").message


def test_no_graph_in_a_block_that_calls_nothing_compiled():
    with wb.capture() as recording:
        torch.ones(3).sin()
    assert "no compiled function and no module" in finding(recording.run, "no-graphs").message
    assert recording.run.totals.step_us.isna().all()


SHARED = nn.Sequential(nn.Linear(4, 4))


class CallsShared(nn.Module):
    def forward(self, x):
        return SHARED(x).sin()


def test_a_module_in_a_global_variable_goes_under_its_caller():
    model = nn.Sequential(CallsShared(), CallsShared())
    nodes = profile(model, torch.randn(3, 4), backends=()).nodes
    assert nodes.module.tolist() == ["0.SHARED.0", "0", "1.SHARED.0", "1"]
    assert profile(lambda x: SHARED(x), torch.randn(3, 4), backends=()).nodes.module.tolist() == ["SHARED.0"]
