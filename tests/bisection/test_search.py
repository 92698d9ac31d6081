"""The expected lines are read from the models' source."""

import importlib
import operator
import time

import pytest
import torch
from torch import nn
from torch.nn import functional

import workbench as wb
from tests.bisection import faulty
from tests.models import Checkpointed, Spy, Tower, distorting, finding, line_of, profile, raising
from workbench.bisection import search
from workbench.views.privacy.redacted_run import without_source


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 16), nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        value, gate = self.up(self.norm(x)).chunk(2, -1)
        scaled = value * 3
        gate = torch.tanh(gate)
        gate = self.down(gate).cos()
        return scaled + gate


TANH = line_of(Mixer.forward, "tanh")


def against(backend, fn, *args, **options):
    return profile(
        fn, *args, backends={"mine": backend}, **{"end_to_end": False, "split": "graph", **options}
    )


def located(run):
    return list(zip(run.faults.target, run.faults.line, strict=True))


@pytest.mark.parametrize(
    ("backend", "code", "phase"),
    [
        (faulty.wrong_tanh, "backend-mismatch", "forward"),
        (faulty.wrong_tanh_gradient, "backend-mismatch", "backward"),
        (faulty.refuses_tanh, "backend-failed", "forward"),
        (faulty.fails_running_tanh, "backend-failed", "forward"),
        (faulty.fails_in_tanhs_backward, "backend-failed", "backward"),
    ],
)
def test_the_finding_of_a_stored_run_has_the_line_and_the_operator(backend, code, phase):
    model = Mixer()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    run = wb.load(against(backend, model, torch.randn(4, 8)).id)
    found = finding(run, code)
    assert (found.file, found.line) == (__file__, TANH)
    assert f"`tanh` at test_search.py:{TANH}" in found.message
    assert ("backward pass" in found.message) == (phase == "backward")
    assert run.faults[["result", "phase"]].to_numpy().tolist() == [["found", phase]]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    if code == "backend-mismatch":
        error = 0.25 if phase == "forward" else 0.5
        assert run.faults.relative_error[0] == pytest.approx(error, rel=1e-4)
        assert f"relative error of {error}" in found.message


def test_a_fault_of_fused_nodes_is_reported_as_that_group_alone():
    run = against(faulty.wrong_fused_multiply_add, Mixer(), torch.randn(4, 8))
    assert located(run) == [("mul", line_of(Mixer.forward, "* 3")), ("add", line_of(Mixer.forward, "return"))]
    assert "2 nodes, and shows only if they are compiled together" in finding(run, "backend-mismatch").message


@pytest.mark.parametrize("watches", [False, True])
def test_a_fault_that_spans_two_subgraphs_is_found_in_the_unsplit_graph(watches):
    model, x = Tower(layers=1), torch.randn(3, 4)
    backend = faulty.rewriting(
        functional.linear, lambda *args: -functional.linear(*args), faulty.fed_by(operator.add)
    )
    if watches:
        with wb.capture(backends={"mine": backend}, split="module", trace=False, memory=False) as recording:
            model(x)
    run = recording.run if watches else against(backend, model, x, end_to_end=True, split="module")
    assert set(run.timings.status) == {"ok"}
    assert run.faults[["subgraph", "target", "module"]].to_numpy().tolist() == [
        ["g0", "add", "blocks.0"],
        ["g0", "linear", "head"],
    ]
    assert finding(run, "backend-mismatch").line == run.faults.line[1]


def test_the_backend_that_the_code_compiles_with_is_searched():
    run = profile(torch.compile(Mixer(), backend=faulty.wrong_tanh), torch.randn(4, 8), backends=("eager",))
    found = finding(run, "backend-mismatch")
    assert found.line == TANH and "that your code compiles with" in found.message
    assert "'your backend wrong_tanh'" in found.fix


def with_statements(x, total):
    total.add_(x.detach().sum())
    y = x.reshape(x.shape[0] * 2, -1).exp()
    with torch.autocast("cpu"):
        square = y @ y.T
        with torch.no_grad():
            scale = square.abs().max()
    y = y.clone()
    y[0] = x[0, :4]
    y.mul_(total)
    dropped = functional.dropout(y.detach(), 0.5)
    return y.view(x.shape[0], -1) / scale, dropped


def set_with_steeper_gradient(target, index, value):
    target[index] = faulty.steeper(value)


@pytest.mark.parametrize(
    ("backend", "text", "dynamic"),
    [
        (faulty.rewriting("add_", lambda total, x: total.add_(2 * x)), "add_", False),
        (faulty.rewriting("exp", torch.expm1), "exp", True),
        (faulty.rewriting("max", torch.min), "max", False),
        (faulty.rewriting(operator.setitem, set_with_steeper_gradient), "y[0]", False),
        (faulty.rewriting("mul_", lambda y, total: y.div_(total)), "mul_", True),
        (faulty.unscaled_dropout, "functional.dropout", False),
    ],
)
def test_writes_contexts_dynamic_sizes_and_dropout_lead_to_the_right_line(backend, text, dynamic):
    x, total = torch.rand(6, 8, requires_grad=True), torch.ones(())
    state = torch.get_rng_state()
    run = against(backend, with_statements, x, total, dynamic=dynamic)
    assert run.faults.line.tolist() == [line_of(with_statements, text)]
    assert total == 1 and torch.equal(state, torch.get_rng_state())


def test_nodes_that_cant_be_taken_apart_arent_said_to_need_each_other():
    def step(x):
        return torch.vmap(lambda row: torch.tanh(row.sin()))(x.exp())

    run = against(faulty.wrong_tanh, step, torch.randn(4, 8))
    assert set(run.faults.result) == {"not-separable"} and {"sin", "tanh"} <= set(run.faults.target)
    assert "couldn't be checked apart" in finding(run, "backend-mismatch").message


def test_a_fault_in_a_library_also_has_the_line_that_called_it(tmp_path, monkeypatch):
    (library := tmp_path / "site-packages" / "squashing.py").parent.mkdir()
    library.write_text("import torch\ndef squash(x):\n    return torch.tanh(x)\n")
    monkeypatch.syspath_prepend(library.parent)
    squash = importlib.import_module("squashing").squash

    def step(x):
        return squash(x.sin())

    found = finding(against(faulty.wrong_tanh, step, torch.randn(4)), "backend-mismatch")
    assert f"at squashing.py:3 (called from test_search.py:{line_of(step, 'squash')})" in found.message


def test_the_search_goes_on_inside_a_checkpointed_region():
    run = against(
        faulty.rewriting("cos", torch.sin), Checkpointed(layers=1), torch.randn(4, 16), backward=False
    )
    assert located(run) == [("cos", line_of(Checkpointed.region, "cos"))]


@pytest.mark.parametrize("backend", [distorting(torch.neg), raising(RuntimeError("no licence"))])
def test_no_node_is_blamed_for_a_backend_that_is_wrong_on_every_graph(backend):
    run = against(backend, Mixer(), torch.randn(4, 8))
    assert run.faults.result.tolist() == ["any-graph"] and run.faults.node.isna().all()
    assert "No node is at fault" in run.findings.message[0]


def test_another_failure_on_a_part_of_the_graph_doesnt_mislead_the_search():
    def backend(gm, example_inputs):
        faulty.refuses_tanh(gm, example_inputs)
        raise NotImplementedError("small graphs are unsupported")

    assert located(against(backend, Mixer(), torch.randn(4, 8))) == [("tanh", TANH)]


def test_a_fault_that_doesnt_come_again_blames_no_node():
    backends = iter([faulty.wrong_tanh])
    run = against(lambda gm, inputs: next(backends, Spy())(gm, inputs), Mixer(), torch.randn(4, 8))
    assert run.faults.result.tolist() == ["not-repeated"] and run.faults.node.isna().all()


def test_a_fault_of_tracing_is_put_down_to_dynamo():
    def step(x):
        return x.sin() * (2 if torch.compiler.is_compiling() else 1)

    run = against("aot_eager", step, torch.randn(4), end_to_end=True)
    assert run.faults[["result", "stage"]].to_numpy().tolist() == [["outside-graphs", "dynamo"]]
    assert "It starts in Dynamo" in finding(run, "backend-mismatch").message


def test_a_search_that_runs_out_of_time_says_how_far_it_got(monkeypatch):
    spy, start_s = Spy(), time.perf_counter()

    class Clock:
        """Each compile takes 100 s."""

        perf_counter = staticmethod(lambda: start_s + 100 * len(spy.graphs))

    def backend(gm, example_inputs):
        spy(gm, example_inputs)
        return faulty.wrong_tanh(gm, example_inputs)

    def long(x):
        x = torch.tanh(x)
        return x.sin().cos().exp().sqrt().log().neg().sinh()

    monkeypatch.setattr(search, "time", Clock)
    run = against(backend, long, torch.randn(4), search_s=199)
    assert run.faults.target.tolist() == ["tanh", "sin", "cos", "exp"]
    found = finding(run, "backend-mismatch")
    assert (
        "after 1 compile. It had narrowed this down to 4 nodes" in found.message and "search_s" in found.fix
    )


def test_nothing_more_is_compiled_without_a_mismatch_or_with_search_s_of_zero():
    right, wrong = Spy(), Spy()
    backends = {
        "right": right,
        "wrong": lambda gm, inputs: wrong(gm, inputs) and faulty.wrong_tanh(gm, inputs),
    }
    run = profile(Mixer(), torch.randn(4, 8), backends=backends, end_to_end=False, search_s=0)
    assert len(wrong.graphs) == 1 and run.faults.empty
    run = profile(Mixer(), torch.randn(4, 8), backends=backends, end_to_end=False)
    assert len(right.graphs) == 2 and set(run.faults.backend) == {"wrong"}


def test_a_report_without_source_has_no_file_of_a_fault():
    run = against(faulty.wrong_tanh, Mixer(), torch.randn(4, 8))
    hidden = without_source(run)
    assert "test_search" not in hidden.faults.to_csv() + hidden.findings.to_csv()
    assert hidden.faults.target.tolist() == ["tanh"]
