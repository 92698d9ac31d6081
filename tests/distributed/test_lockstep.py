"""Ranks that fail, differ or don't take part. A function that takes `rank` runs on both ranks."""

import itertools
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import all_reduce

import workbench as wb
from tests.distributed.wrappers import assert_same_weights, batch, on_one_worker, train, wrapped
from tests.models import CHEAP, assert_all_ok, finding, line_of, profile
from workbench.distributed import collective_guard, lockstep

pytestmark = on_one_worker


def failing(when, is_faulty):
    """A backend that fails as it compiles, in its forward, in its backward, or once timing has begun."""

    def fail(now):
        if is_faulty and now:
            raise ArithmeticError(f"faulty in {when}")

    def backend(gm, example_inputs):
        fail(when == "compile")
        calls = itertools.count()

        def run(*inputs):
            fail(when == "forward" or (when == "timing" and next(calls) >= 8))
            outputs = gm(*inputs)
            if outputs[0].requires_grad:
                outputs[0].register_hook(lambda gradient: fail(when == "backward"))
            return outputs

        return run

    return backend


FAULTS = ("compile", "forward", "backward", "timing")


def _profile_with_faults(rank, kind):
    model, reference, x = wrapped(kind), wrapped(kind), batch(kind, rank)
    backends = {"eager": None, **{when: failing(when, rank == 1) for when in FAULTS}, "sound": "dynamo-eager"}
    run = profile(model, x, backends=backends, split="graph")
    for each in (model, reference, model, reference):
        train(each, x)
    assert_same_weights(model, reference)
    return run.id


@pytest.mark.parametrize("kind", ["ddp", "fsdp1", "fsdp2", "tensor-parallel"])
def test_a_backend_that_fails_on_one_rank_costs_only_its_own_rows(on_two_ranks, kind):
    run = wb.load(on_two_ranks(_profile_with_faults, kind)[0])
    assert run.meta["status"] == "complete"
    for table in (run.totals, run.timings[run.timings.phase == "backward"]):
        rows = table.set_index(["rank_id", "backend"])
        assert set(table[~table.backend.isin(FAULTS)].status) == {"ok"}, table.error.tolist()
        for when in FAULTS:
            assert tuple(rows.loc[(1, when), ["status", "error"]]) == (
                "failed",
                f"ArithmeticError: faulty in {when}",
            )
            assert tuple(rows.loc[(0, when), ["status", "error"]]) == (
                "skipped",
                f"it failed on rank 1: ArithmeticError: faulty in {when}",
            )


def uneven(x, rank):
    total = all_reduce(x.sin(), "sum", dist.group.WORLD) * 1
    torch._dynamo.graph_break()
    return total.cos() if rank else total.exp()


def _profile_uneven(rank):
    def step(x):
        if rank:
            time.sleep(0.03)
        return uneven(x, rank)

    return profile(step, torch.ones(4), backends=("eager",)).id


def test_the_straggler_and_differing_graphs_are_named(on_two_ranks):
    run = wb.load(on_two_ranks(_profile_uneven)[0])
    assert_all_ok(run)
    # A sleep is never shorter than asked for, and rank 0's wait for it isn't its own work.
    assert run.ranks.own_us[1] >= 30_000
    assert finding(run, "straggler").rank_id == 1
    assert run.ranks.program.tolist() == ["A", "B"]
    found = finding(run, "ranks-differ")
    assert "cos in place of exp" in found.message and found.line == line_of(uneven, "total.cos()")


def _profile_with_slow_votes(rank):
    """Profiles with a clock that advances only when the ranks vote."""
    meet, votes = lockstep.Team.meet, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lockstep.Team, "meet", lambda *arguments: votes.append(1) or meet(*arguments))
        patch.setattr(collective_guard, "settled_time_s", lambda: len(votes))
        run = profile(
            lambda x: all_reduce(x, "sum", dist.group.WORLD) * 2, torch.ones(4), backends=("eager",)
        )
    return run.ranks.communication_us.tolist()


def test_the_workbenchs_own_votes_do_not_count_as_time_in_collectives(on_two_ranks):
    assert on_two_ranks(_profile_with_slow_votes)[0] == [0, 0]


def _capture_unmatched(rank):
    compiled = torch.compile(lambda x: all_reduce(x, "sum", dist.group.WORLD) * 2, backend="eager")
    with wb.capture(backends=CHEAP, trace=False, memory=False) as recording:
        compiled(torch.ones(4)) if rank else dist.all_reduce(torch.ones(4))
        torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(4))
    return recording.run.id


def test_a_collective_that_only_one_rank_compiled_is_skipped(on_two_ranks):
    run = wb.load(on_two_ranks(_capture_unmatched)[0])
    assert_all_ok(run.rank(0))
    timings = run.rank(1).timings
    assert timings.status.tolist() == ["ok", "ok", "skipped", "skipped"]
    assert "rank 0 wouldn't join" in timings.error[2]


def _profile_random(rank):
    def other_draws(gm, example_inputs):
        return lambda *inputs: (torch.rand(rank), gm(*inputs))[1]

    def step(x):
        noise = torch.rand_like(x)
        return noise, all_reduce(x, "sum", dist.group.WORLD) * 1

    return profile(step, torch.ones(512), backends={"eager": None, "other": other_draws}).id


def test_all_ranks_join_a_closer_check_that_only_one_needs(on_two_ranks):
    run = wb.load(on_two_ranks(_profile_random)[0])
    assert_all_ok(run)
    assert run.totals[run.totals.backend == "other"].check.tolist() == ["elementwise", "statistical"]


def _profile_pairwise(rank):
    def step(x):
        y = x.sin()
        dist.recv(y, 0) if rank else dist.send(y, 1)
        return y.cos()

    return profile(step, torch.ones(4)).id


def test_ranks_that_send_to_each_other_are_measured(on_two_ranks):
    run = wb.load(on_two_ranks(_profile_pairwise)[0])
    assert_all_ok(run)
    assert run.ranks.own_us.isna().all()


def _profile_on_separate_disks(rank):
    store = f"{os.environ['WORKBENCH_STORE']}/{rank}"
    gather = lockstep.gather

    def delayed_gather(purpose, *arguments):
        """Delays rank 0, so that it deletes its transfer's keys only after rank 1 has posted its own."""
        answers = gather(purpose, *arguments)
        time.sleep(0.5 * (rank == 0 and purpose == "the end of a transfer"))
        return answers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lockstep, "gather", delayed_gather)
        return profile(lambda x: x.sin(), torch.ones(4), backends=("eager",), store=store).meta["status"]


def test_ranks_that_share_no_disk_each_end_up_with_the_whole_run(on_two_ranks, store):
    assert on_two_ranks(_profile_on_separate_disks) == ["complete"] * 2
    for rank in "01":
        assert wb.load("lambda", store / rank).totals.rank_id.tolist() == [0, 1]


def _capture_on_one_rank(rank, all_ranks):
    model, x = wrapped("ddp"), batch("ddp", rank)
    if rank == 0:
        return train(model, x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_RANK_TIMEOUT_S", "1" if all_ranks else "1000")
        with wb.capture(backends=("eager",), trace=False, split="graph", all_ranks=all_ranks) as recording:
            train(model, x)
    return recording.run.id


@pytest.mark.parametrize("all_ranks", [True, False])
def test_one_rank_may_capture_while_the_other_only_trains(on_two_ranks, all_ranks):
    run = wb.load(on_two_ranks(_capture_on_one_rank, all_ranks)[1])
    assert_all_ok(run)
    assert ("ranks-absent" in set(run.findings.code)) == all_ranks
    # They find each other again afterwards.
    assert on_two_ranks(_profile_on_separate_disks) == ["complete"] * 2


def _profile_with_other_backends(rank):
    with pytest.raises(wb.WorkbenchError) as caught:
        profile(lambda x: x.sin(), torch.ones(4), backends=CHEAP[: 1 + rank])
    return str(caught.value)


def test_ranks_with_different_backends_are_refused(on_two_ranks):
    for message in on_two_ranks(_profile_with_other_backends):
        assert "All ranks need the same backends, not ['eager'] and ['eager', 'aot_eager']" in message


def _profile_ddp_alone(rank):
    model, reference, x = wrapped("ddp"), wrapped("ddp"), batch("ddp", rank)
    for step in range(4):
        if rank == 0 and step == 2:
            with pytest.raises(wb.WorkbenchError, match="can't be profiled without rank 1"):
                profile(model, x, all_ranks=False)
        train(model, x), train(reference, x)
    assert_same_weights(model, reference)


def test_ddp_on_one_rank_alone_is_refused_and_training_goes_on(on_two_ranks):
    on_two_ranks(_profile_ddp_alone)


def _profile_unrelated(rank):
    if rank:
        return wb.profile(torch.sin, torch.ones(2), backends=()).name
    return wb.profile(torch.cos, torch.ones(2), backends=()).name


def test_unrelated_calls_at_the_same_time_make_separate_runs(on_two_ranks):
    assert on_two_ranks(_profile_unrelated) == ["cos", "sin"]
    assert [wb.load(name).meta["ranks"] for name in ("cos", "sin")] == [[0], [1]]


def _fail_in_own_code(rank, how):
    def step(x):
        return x.sin() * (1 // (1 - rank))

    with pytest.raises(ZeroDivisionError if rank else wb.WorkbenchError):
        if how == "profile":
            profile(step, torch.ones(2))
        with wb.capture(backends=("eager",), name="step"):
            torch.compile(torch.cos, backend="eager")(torch.ones(2))
            step(torch.ones(2))


@pytest.mark.parametrize(("how", "graphs"), [("profile", 0), ("capture", 1)])
def test_a_rank_whose_own_code_raises_is_named_by_an_incomplete_run(on_two_ranks, how, graphs):
    on_two_ranks(_fail_in_own_code, how)
    run = wb.load("step")
    assert "without rank 1: it ended on ZeroDivisionError" in finding(run, "incomplete").message
    assert len(run.rank(0).graphs) == graphs
