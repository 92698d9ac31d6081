"""Steps whose state is too large to restore after every run, and steps that fit in memory only compiled."""

import copy
import ctypes

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import assert_all_ok, distorting, finding, profile
from workbench.state import storage_copies, tensor_store


@pytest.fixture
def everything_is_large(monkeypatch):
    monkeypatch.setattr(storage_copies, "_LEAST_DRIFTING_BYTES", 0)
    monkeypatch.setattr(storage_copies, "_GUARDED_BYTES", 0)
    monkeypatch.setattr(tensor_store.TensorStore, "has_memory_for", lambda self, size_bytes: False)


class Training:
    """Notes a weight at the start of each eager call, in a place that isn't restored."""

    def __init__(self, after=lambda loss: None):
        self.model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
        self.optimizer, self.after = torch.optim.AdamW(self.model.parameters()), after
        self(torch.randn(4, 32))

    def __call__(self, x):
        loss = self.model(x).square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.after(loss)
        return loss

    def state(self):
        return copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()["state"]))


def first_weights_seen(step, **options):
    """Profiles the step, and gives the values that a backend saw of the first weight in the whole step."""
    seen, weight = [], step.model[0].weight

    def backend(gm, example_inputs):
        def run(*inputs):
            if any(isinstance(x, torch.Tensor) and x.data_ptr() == weight.data_ptr() for x in inputs):
                seen.append(float(weight.detach()[0, 0]))
            return gm(*inputs)

        return run

    before = step.state()
    run = profile(step, torch.randn(4, 32), backends={"eager": None, "other": backend}, **options)
    torch.testing.assert_close(step.state(), before, rtol=0, atol=0)
    assert_all_ok(run)
    assert run.totals.check.tolist() == ["reference", "elementwise"]
    return seen


def test_timed_rounds_go_on_training_but_checks_and_the_user_get_the_first_state(everything_is_large):
    assert len(set(first_weights_seen(Training(), trace=True, memory=True))) > 5


def test_training_goes_on_only_for_a_bounded_number_of_runs(everything_is_large, monkeypatch):
    monkeypatch.setattr(storage_copies, "MOST_DRIFTING_RUNS", 3)
    assert 1 < len({round(value, 6) for value in first_weights_seen(Training())}) <= 3


@pytest.mark.parametrize(
    "read", [lambda loss: loss.item(), lambda loss: loss.tolist()], ids=["item", "tolist"]
)
def test_a_step_that_reads_a_result_starts_from_the_same_weights_every_time(everything_is_large, read):
    assert len(set(first_weights_seen(Training(after=read)))) == 1


def test_a_small_model_starts_from_the_same_weights_every_time():
    assert len(set(first_weights_seen(Training()))) == 1


def test_what_no_optimizer_updates_is_restored_for_every_run(everything_is_large):
    x, seen = torch.ones(1024), set()

    def backend(gm, example_inputs):
        return lambda x: (seen.add(float(x[0])), gm(x))[1]

    assert_all_ok(profile(lambda x: x.mul_(0.5).sum(), x, backends={"eager": None, "other": backend}))
    assert seen == {1.0}


def test_more_rounds_read_nothing_more_from_disk(everything_is_large, monkeypatch):
    def bytes_read(rounds):
        for name in ("FEWEST_ROUNDS", "_ENOUGH_ROUNDS"):
            monkeypatch.setattr(f"workbench.measure.paired.{name}", rounds)
        before, step = tensor_store.traffic["disk_read"], Training(after=lambda loss: loss.item())
        run = profile(step, torch.randn(4, 32), backends=("eager", "dynamo-eager"))
        assert run.totals.rounds.tolist() == [rounds, rounds]
        return tensor_store.traffic["disk_read"] - before

    assert 0 < bytes_read(6) == bytes_read(12)


def test_a_wrong_optimizer_step_is_caught_while_the_weights_drift(everything_is_large):
    step = Training()

    def backend(gm, example_inputs):
        def run(*inputs):
            if not torch.is_grad_enabled():
                step.model[0].weight.mul_(1.01)
            return gm(*inputs)

        return run

    run = profile(step, torch.randn(4, 32), backends={"eager": None, "wrong": backend})
    assert run.totals.status.tolist() == ["ok", "mismatch"]


@pytest.mark.parametrize("is_large", [False, True])
def test_replaying_a_jobs_compiled_optimizer_leaves_what_the_plain_job_leaves(request, is_large):
    if is_large:
        request.getfixturevalue("everything_is_large")

    def job():
        torch.manual_seed(1)
        training = Training()
        step = torch.compile(training.optimizer.step, backend="eager")
        for _ in range(3):
            training.model(torch.randn(4, 32)).sum().backward()
            step()
        return training

    expected = job().state()
    torch.compiler.reset()
    with wb.capture(backends=("eager", "aot_eager"), trace=False, memory=False) as recording:
        training = job()
    torch.testing.assert_close(training.state(), expected, rtol=0, atol=0)
    assert_all_ok(recording.run)


class OnlyFused(nn.Module):
    """Eager allocates a petabyte for the product. A compiler that fuses it computes one element."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.BatchNorm1d(64)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        return self.norm(self.linear(x)) * (x[0, 0].expand(2**48) * 2)[0]


def fusing(gm, example_inputs):
    for node in gm.graph.find_nodes(op="call_method", target="expand"):
        node.args = (node.args[0], 1)
    gm.recompile()
    return gm


@pytest.mark.parametrize("backends", [{"eager": None, "fused": fusing}, {"fused": "inductor"}], ids=len)
def test_a_model_that_fits_only_compiled_gets_times_and_a_peak_marked_as_unchecked(backends):
    model, x = OnlyFused(), torch.randn(256, 64)
    before = copy.deepcopy(model.state_dict())
    run = profile(model, x, backends=backends, trace=True, memory=True)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    for table, time in ((run.totals, "step_us"), (run.timings, "median_us")):
        assert set(table[table.backend == "eager"].status) <= {"oom"}
        fused = table[table.backend == "fused"]
        assert {*fused.status, *fused.check} == {"ok", "unchecked"}, fused.error.tolist()
        assert (fused[time] > 0).all()
    assert run.timings[run.timings.backend == "fused"].phase.tolist() == ["forward", "backward"]
    # The input, the norm's input and the output's gradient are all of one size.
    assert 3 * x.nbytes < run.totals.peak_bytes.iloc[-1] < 10 * x.nbytes
    assert "Eager runs out of memory" in finding(run, "unchecked").message


def test_a_whole_training_step_that_fits_only_compiled_leaves_the_optimizer_as_it_was():
    model, x = OnlyFused(), torch.randn(8, 64)
    optimizer, before = torch.optim.AdamW(model.parameters()), copy.deepcopy(model.state_dict())

    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    run = profile(step, x, backends={"eager": None, "fused": fusing})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert run.totals.status.tolist() == ["oom", "ok"]
    assert run.totals.check[1] == "unchecked"


def test_a_model_that_fits_under_no_backend_raises_eagers_error():
    model = OnlyFused()
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        profile(model, torch.randn(8, 64), backends={"eager": None, "same": distorting(lambda y: y)})
    assert model.calls == 0


def add_one_at(address):
    ctypes.c_float.from_address(address).value += 1


class ExtensionOptimizer(torch.optim.Optimizer):
    def step(self):
        add_one_at(self.param_groups[0]["params"][0].untyped_storage().data_ptr())


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: add_one_at(weight.data_ptr()),
        lambda weight: weight.detach().numpy().__iadd__(1),
        lambda weight: ExtensionOptimizer([weight], {}).step(),
    ],
    ids=["address", "numpy", "optimizer"],
)
def test_a_write_that_is_no_operator_is_undone_and_not_blamed_on_a_backend(everything_is_large, write):
    layer, write = nn.Linear(32, 32), torch.compiler.disable(write)
    before = layer.weight.detach().clone()

    def step(x):
        layer(x).sum().backward()
        write(layer.weight)

    assert_all_ok(profile(step, torch.randn(4, 32)))
    assert torch.equal(layer.weight, before)
