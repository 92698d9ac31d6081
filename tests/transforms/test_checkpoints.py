import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import workbench as wb
from tests.models import CHEAP, Checkpointed, Spy, assert_all_ok, finding, profile, statuses
from workbench.compat.fx.checkpoints import regions_of
from workbench.transforms.checkpoints import without_checkpoints

MIB = 2**20


def three_operations(x):
    return x.sin().cos().sin()


def checkpointed(x):
    return checkpoint(three_operations, x, use_reentrant=False)


def test_a_region_stays_nested_and_its_recomputation_shows():
    x, spy = torch.ones(MIB // 4, requires_grad=True), Spy()
    kept = profile(checkpointed, x, backends={"eager": None, "spy": spy, "aot": "aot_eager"})
    plain = profile(three_operations, x, backends=("eager",))

    assert_all_ok(kept)
    assert [len(regions_of(graph)) for graph in spy.graphs[:2]] == [1, 1]
    assert "tag_activation_checkpoint" in kept.code("g0.s0")
    assert (plain.timings.peak_bytes[0], kept.timings.peak_bytes[0]) == pytest.approx(
        (3 * MIB, 2 * MIB), rel=0.01
    )
    assert kept.timings.peak_bytes[1] >= plain.timings.peak_bytes[1] + MIB
    assert "aten.sin.default" in kept.code("g0.s0", "aot").partition("# backward")[2]


def test_the_timed_backward_holds_the_recomputation(monkeypatch):
    """The clock here ticks once for each forward sine, so a time is a count."""
    ticks = []

    @torch.compiler.allow_in_graph
    def ticking_sin(x):
        ticks.append(1)
        return x.sin()

    def region(x):
        return ticking_sin(ticking_sin(x).cos()).cos()

    monkeypatch.setattr(
        "workbench.measure.clock.time", type("Clock", (), {"perf_counter_ns": lambda: 1000 * len(ticks)})
    )
    x = torch.ones(4, requires_grad=True)
    run = profile(lambda x: checkpoint(region, x, use_reentrant=False), x, backends=("eager",))
    assert run.timings.median_us.tolist() == [2, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_in_a_region_has_the_right_gradients_under_capture_and_in_the_replay(reentrant):
    class Model(nn.Module):
        def forward(self, x):
            return checkpoint(lambda x: nn.functional.dropout(x, 0.5) * x, x, use_reentrant=reentrant)

    x = torch.ones(256, requires_grad=True)
    with wb.capture(backends=("eager",)) as recording:
        output = Model()(x)
        output.sum().backward()
    assert_all_ok(recording.run)
    assert torch.equal(x.grad, 2 * output)


def test_each_region_is_a_subgraph():
    run = profile(Checkpointed(), torch.randn(4, 16, requires_grad=True), split="checkpoint")
    assert_all_ok(run)
    assert run.subgraphs[["label", "reason", "measured_as"]].to_numpy().tolist() == [
        ["checkpoint blocks.0", "a checkpointed region", "g0.s0"],
        ["checkpoint blocks.1", "a checkpointed region", "g0.s0"],
        ["checkpoint blocks.2", "a checkpointed region", "g0.s0"],
        ["sum", "outside the checkpointed regions", "g0.s3"],
    ]


def test_a_graph_without_regions_stays_whole_and_says_why():
    run = profile(three_operations, torch.ones(2), split="checkpoint", backends=())
    assert run.subgraphs.reason.tolist() == ["the whole graph: it has no checkpointed region"]


def test_a_selective_policy_is_kept():
    decisions = []

    def policy(context, operator, *args, **kwargs):
        decisions.append(operator)
        return CheckpointPolicy.MUST_SAVE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    with wb.capture(backends=CHEAP) as recording:
        compiled = torch.compile(
            lambda x: checkpoint(torch.exp, x, use_reentrant=False, context_fn=contexts), backend="eager"
        )
        compiled(torch.ones(3, requires_grad=True)).sum().backward()
        decisions.clear()
    assert_all_ok(recording.run)
    assert len(decisions) > 6


def test_only_the_backend_under_which_checkpointing_saves_nothing_is_pointed_out():
    def ignoring(gm):
        return without_checkpoints(gm).forward

    backends = {"eager": None, "aot": "aot_eager", "ignoring": ignoring}
    run = profile(Checkpointed(layers=6), torch.randn(1024, 16), backends=backends)

    assert statuses(run, "ignoring") == {"ok"}
    assert "under ignoring" in finding(run, "checkpoint-no-saving").message
    assert (run.contrasts.peak_bytes < 0.7 * run.contrasts.against_peak_bytes).tolist() == [True, True, False]

    unchecked = Checkpointed(layers=6)
    unchecked.enabled = False
    plain = profile(unchecked, torch.randn(1024, 16), backends=("eager",))
    assert run.contrasts.against_peak_bytes[0] == pytest.approx(plain.totals.peak_bytes[0], rel=0.02)


def test_one_region_around_everything_saves_nothing():
    run = profile(checkpointed, torch.ones(4096, requires_grad=True), backends=("eager",))
    assert "under eager" in finding(run, "checkpoint-no-saving").message
