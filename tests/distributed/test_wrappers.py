"""DDP, FSDP and DTensors on two real gloo ranks. A function that takes `rank` runs on both."""

import pytest
import torch
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import workbench as wb
from tests.distributed.wrappers import (
    assert_same_weights,
    batch,
    local,
    mesh,
    on_one_worker,
    train,
    wrapped,
)
from tests.models import CHEAP, Tower, assert_all_ok, finding, line_of, needs_thunder, profile

pytestmark = on_one_worker


def one_run(ids):
    assert ids[0] == ids[1]
    assert wb.runs()["id"].tolist().count(ids[0]) == 1
    run = wb.load(ids[0])
    assert run.meta["status"] == "complete"
    assert (run.meta["ranks"], run.meta["world_size"]) == ([0, 1], 2)
    return run


def _profile_between_steps(rank, kind, width, options):
    model, reference, x = wrapped(kind, width=width), wrapped(kind, width=width), batch(kind, rank)
    train(model, x)
    run = profile(model, x, **options)
    train(model, x)
    for _ in range(2):
        train(reference, x)
    assert_same_weights(model, reference)
    return run.id


def test_ddp_buckets_are_splits_and_the_ranks_make_one_run(on_two_ranks):
    options = {"split": "graph", "trace": True, "memory": True}
    run = one_run(on_two_ranks(_profile_between_steps, "ddp", 512, options))
    assert_all_ok(run)
    assert run.graphs.rank_id.tolist() == [0, 1]
    # Each block's weight is a little over the bucket's 1 MiB.
    reasons = run.rank(1).subgraphs.reason
    assert [reason.partition(" (")[0] for reason in reasons] == [f"DDP bucket {n} of 3" for n in (1, 2, 3)]
    assert run.rank(0).timings.rounds.tolist() == run.rank(1).timings.rounds.tolist()
    weight_bytes = sum(p.nbytes for p in Tower(2, 512).parameters())
    # Weights, gradients and buckets.
    assert run.ranks.peak_bytes.between(3 * weight_bytes, 3.1 * weight_bytes).all()
    assert (run.ranks.communication_us > 0).all()
    assert set(run.events.rank_id) == set(run.memory.rank_id) == {0, 1}
    assert run.trace_path("eager", 1) != run.trace_path("eager", 0)
    assert (run.diff(0, 1).a, run.diff(0, 1).paired, run.diff().paired) == ("rank 0", False, True)
    assert len(run.best_backends()) == len(run.subgraphs)


def _profile_before_training(rank):
    model, reference, x = wrapped("ddp-static"), wrapped("ddp-static"), batch("ddp", rank)
    profile(model, x, backends=())
    for each in (model, reference, model, reference):
        train(each, x)
    assert_same_weights(model, reference)
    return model.module.stem.weight.tolist()


def test_ddp_with_a_static_graph_still_averages_gradients_afterwards(on_two_ranks):
    first, second = on_two_ranks(_profile_before_training)
    assert first == second


def test_fsdp1_with_original_parameters_is_replayed(on_two_ranks):
    run = one_run(on_two_ranks(_profile_between_steps, "fsdp1", 8, {}))
    assert_all_ok(run)
    assert run.rank(1).subgraphs[["shapes", "calls"]].values.tolist() == [["float32[3, 8]", 2]]
    assert "fsdp-use-orig-params" not in set(run.findings.code)


def test_fsdp1_without_original_parameters_is_named_with_the_cure(on_two_ranks):
    run = one_run(on_two_ranks(_profile_between_steps, "fsdp1-flat", 8, {}))
    found = finding(run.rank(1), "fsdp-use-orig-params")
    assert found.message.startswith("Tower is wrapped") and "use_orig_params=True" in found.fix
    assert found.line == line_of(Tower.forward, "def forward")
    assert "FSDP" in finding(run.rank(0), "no-graphs").message
    assert run.totals.status.tolist() == ["ok", "skipped"] * 2


def test_fsdp2_keeps_the_gradients_that_it_had(on_two_ranks):
    one_run(on_two_ranks(_profile_between_steps, "fsdp2", 8, {"backends": ()}))


@needs_thunder
def test_fsdp2_with_checkpoints_under_inductor_and_thunderfx(on_two_ranks):
    options = {"backends": ("eager", "inductor", "thunderfx"), "memory": True}
    run = one_run(on_two_ranks(_profile_between_steps, "fsdp2-checkpointed", 64, options))
    assert_all_ok(run)
    assert "checkpoint" in run.code("g0.s0")
    shard_bytes = sum(p.nbytes for p in Tower(2, 64).parameters()) / 2
    for rank in (0, 1):
        assert (run.rank(rank).totals.peak_bytes > 2 * shard_bytes).all()
        at_peak = run.rank(rank).alive_at_peak().groupby("category").size_bytes.sum()
        assert (at_peak["parameters"], at_peak["inputs"]) == (shard_bytes, batch("fsdp2", rank).nbytes)
    assert run.totals.predicted_peak_bytes.isna().all()


def _capture_training(rank, kind):
    model, reference, x = wrapped(kind), wrapped(kind), batch(kind, rank)
    # With no room for copies, weights are borrowed, and those that FSDP frees must not be.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "workbench.state.tensor_store.TensorStore.has_memory_for", lambda self, size_bytes: False
        )
        with wb.capture(backends=CHEAP, trace=False, memory=False) as recording:
            train(model, x)
    train(reference, x)
    assert_same_weights(model, reference)
    return recording.run.id


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_capture_replays_weights_that_fsdp_has_freed(on_two_ranks, kind):
    run = one_run(on_two_ranks(_capture_training, kind))
    assert "replay-failed" not in set(run.findings.code), (run.rank().path / "log.txt").read_text()
    assert_all_ok(run)


def _wrong_on_rank_one(rank):
    def skewed(gm, example_inputs):
        return lambda *inputs: [output * (1 + rank) for output in gm(*inputs)]

    backends = {"eager": None, "aot_eager": "aot_eager", "skewed": skewed}
    return _profile_between_steps(rank, "tensor-parallel", 8, {"backends": backends})


def test_subgraphs_with_collectives_are_checked_and_show_their_shards(on_two_ranks):
    run = one_run(on_two_ranks(_wrong_on_rank_one))
    assert set(run.timings[run.timings.backend != "skewed"].status) == {"ok"}
    forward = run.timings[(run.timings.backend == "skewed") & (run.timings.phase == "forward")]
    assert forward.groupby("rank_id").status.unique().map(list).tolist() == [["ok"], ["mismatch"]]
    assert "skewed" not in run.meta["headline"]
    assert "float32[8, 4] Shard(dim=0) (local [4, 4])" in run.subgraphs.shapes[0]
    assert "float32[4, 8] Shard(dim=1) (local [4, 4])" in run.subgraphs.shapes[0]


def _profile_partial_product(rank):
    left, right = (distribute_tensor(torch.ones(4, 4), mesh(), [Shard(1 - n)]) for n in (0, 1))

    def step(left, right, pending):
        return left @ right, pending.wait() * 2

    pending = all_reduce(torch.ones(2), "sum", mesh())
    return profile(step, left.requires_grad_(), right, pending).id


def test_a_graph_may_give_a_partial_sum_and_wait_for_an_input(on_two_ranks):
    run = one_run(on_two_ranks(_profile_partial_product))
    assert_all_ok(run)
    assert "backward" in set(run.timings.phase)


def doubled(x):
    return x * 2


def _capture_sizes(rank, dynamic):
    compiled = torch.compile(doubled, backend="eager", dynamic=dynamic)
    with wb.capture(backends=CHEAP, trace=False, memory=False) as recording:
        for rows in (1024, 2048):
            compiled(distribute_tensor(torch.ones(rows, 4), mesh(), [Shard(0)]))
    return recording.run.id


def test_a_dtensors_guard_has_global_and_local_sizes_and_dynamic_cures_it(on_two_ranks):
    run = one_run(on_two_ranks(_capture_sizes, False))
    assert run.recompiles.rank_id.tolist() == [0, 1]
    message = finding(run.rank(1), "recompile").message
    assert all(text in message for text in ("[1024, 4] Shard(dim=0)", "[512, 4]", "[2048, 4]")), message
    assert run.rank(1).subgraphs.shapes[1] == "float32[2048, 4] Shard(dim=0) (local [1024, 4])"
    cured = one_run(on_two_ranks(_capture_sizes, True))
    assert cured.recompiles.empty
    assert_all_ok(cured)


def _capture_flattened(rank, detaches):
    compiled = torch.compile(doubled, backend="eager", dynamic=True)
    error = None
    try:
        with wb.capture(backends=CHEAP, trace=False, memory=False) as recording:
            torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
            for shape in ((8, 4), (4, 6, 2)):
                flat = torch.nn.Parameter(distribute_tensor(torch.ones(shape), mesh(), [Shard(0)])).view(-1)
                compiled(flat.detach() if detaches else flat)
    except Exception as caught:
        error = str(caught)
    return recording.run.id, error


def test_dynamos_failure_on_a_flattened_dtensor_keeps_what_came_before(on_two_ranks):
    (run_id, error), (other_id, _) = on_two_ranks(_capture_flattened, False)
    run = wb.load(run_id)
    assert run_id == other_id and "basic symbols" in error
    assert run.meta["status"] == "incomplete"
    assert run.graphs.rank_id.tolist() == [0, 1]
    found = finding(run.rank(0), "dynamo-error")
    assert found.file == __file__ and "detach" in found.fix
    cured = one_run([run_id for run_id, _ in on_two_ranks(_capture_flattened, True)])
    assert len(cured.rank(0).graphs) == 2 and cured.recompiles.empty


def _capture_low_bit_optimizer(rank):
    from torchao.optim import AdamW8bit

    def optimizer():
        torch.manual_seed(0)
        weights = []
        for placement in (Shard(0), Replicate()):
            weight, gradient = (distribute_tensor(torch.randn(128, 64), mesh(), [placement]) for _ in "wg")
            weights.append(torch.nn.Parameter(weight))
            weights[-1].grad = gradient
        return weights, AdamW8bit(weights)

    (weights, captured), (reference_weights, plain) = optimizer(), optimizer()
    compile_for_real = torch.compile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda fn, **kw: compile_for_real(fn, backend="aot_eager", **kw))
        with wb.capture(backends=CHEAP, trace=False) as recording:
            captured.step()
        plain.step()
    assert all(torch.equal(local(a), local(b)) for a, b in zip(weights, reference_weights, strict=True))
    return recording.run.id


def test_a_low_bit_optimizer_on_dtensors(on_two_ranks):
    run = one_run(on_two_ranks(_capture_low_bit_optimizer))
    assert_all_ok(run)
    assert run.rank(1).graphs.function.tolist() == ["single_param_adam"] * 2
    local_elements = 64 * 64 + 128 * 64
    assert run.optimizers.adamw_state_bytes.between(8 * local_elements, 8 * local_elements + 16).all()
    assert run.optimizers.state_bytes.between(2 * local_elements, 2.5 * local_elements).all()
