"""What plain PyTorch or `torch.compile` runs, the workbench profiles."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import CHEAP, Tower, assert_all_ok, finding, line_of, profile, statuses
from tests.session import programs
from workbench.session.session import Session
from workbench.split import partition

# Dynamo traces no strided nested tensor, and AOTAutograd no training step through a while_loop.
_ONLY_EAGER = ("strided_nested_output", "while_loop")


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_an_unusual_program_is_profiled(name):
    fn, args = programs.PROGRAMS[name]()
    run = profile(fn, *args, backends=("eager",) if name in _ONLY_EAGER else CHEAP, split="module")
    assert run.totals.status.tolist() == ["ok"] * len(run.totals), run.totals.error.tolist()
    assert (run.timings.status == "ok").all(), run.timings.error.tolist()
    assert not {"replay-failed", "split-failed"} & set(run.findings.code)
    assert run.timings.empty == (name == "strided_nested_output")


@pytest.mark.parametrize("name", ["regions_between_layers", "checkpointed_batch_norm", "jagged_inside"])
def test_an_unusual_program_is_replayed_after_capture(name):
    model, args = programs.PROGRAMS[name]()
    with wb.capture(backends=CHEAP, split="module") as recording:
        model(*args).sum().backward()
    assert_all_ok(recording.run)
    assert set(recording.run.timings.phase) == {"forward", "backward"}


def test_a_checkpointed_batch_norm_keeps_its_statistics():
    model, args = programs.checkpointed_batch_norm()
    profile(model, *args)
    assert (model.inner[1].num_batches_tracked, model.inner[1].running_mean.any()) == (0, False)


def test_a_lazily_negated_input_is_replayed_with_its_sign():
    seen = []

    def backend(gm, examples):
        return lambda x: (seen.append(x.tolist()), gm(x))[1]

    profile(torch.sin, torch.tensor([2j]).conj().imag, backends={"spy": backend}, end_to_end=False)
    assert {value for (value,) in seen} == {-2}


def test_a_step_that_fails_only_when_traced_keeps_its_earlier_graphs():
    def step(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.view(7) if torch.compiler.is_compiling() and x.sum() > -99 else x.cos()

    run = profile(step, torch.randn(4), backends=("eager",))
    assert "fails with the graphs" in finding(run, "replay-failed").message
    assert finding(run, "replay-failed").file == __file__
    assert (run.meta["status"], statuses(run, "eager")) == ("complete", {"ok"})


def test_an_error_that_eager_repeats_is_the_users_own():
    batches = iter([torch.ones(2)])
    fetch = torch.compiler.disable(lambda: next(batches, None))
    with pytest.raises(AttributeError, match="sin"):
        profile(lambda: fetch().sin())


def test_a_graph_that_cannot_be_cut_is_measured_whole(monkeypatch):
    monkeypatch.setattr(partition, "split_graph", lambda *args, **options: {}["node"])
    run = profile(Tower(), torch.randn(3, 4))
    assert_all_ok(run)
    assert len(run.subgraphs) == 1
    assert finding(run, "split-failed").line == line_of(Tower.forward, "self.stem")


def test_a_part_that_the_workbench_fails_on_leaves_the_rest(monkeypatch):
    compare = Session.compare_subgraph

    def failing_on_the_first(session, replay, **options):
        assert replay.subgraph.id != "g0.s0", "an inner error"
        return compare(session, replay, **options)

    monkeypatch.setattr(Session, "compare_subgraph", failing_on_the_first)
    run = profile(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2)), torch.randn(3, 4), split="module")
    assert "g0.s0" in finding(run, "replay-failed").message
    assert finding(run, "replay-failed").line
    assert set(zip(run.timings.subgraph, run.timings.status, strict=True)) == {
        ("g0.s0", "skipped"),
        ("g0.s1", "ok"),
    }
    assert set(run.totals.status) == {"ok"}


def test_a_backend_that_fails_on_a_symbol_is_said_to_fail_on_dynamic_sizes():
    def knowing_no_symbols(gm, examples):
        """This is how ThunderFX's splitter fails."""
        return {}[next(size for size in examples if isinstance(size, torch.SymInt)).node.expr]

    run = profile(lambda x: x.sin(), torch.randn(5, 3), backends={"mine": knowing_no_symbols}, dynamic=True)
    assert "dynamic sizes (KeyError: s" in finding(run, "backend-failed").message
    assert "dynamic=False" in finding(run, "backend-failed").fix
