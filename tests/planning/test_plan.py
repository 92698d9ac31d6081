import ast
import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import workbench as wb
from tests.models import Tower, allocated_peak_bytes, broken
from tests.planning.models import Net, least_limit, train


@pytest.fixture(scope="module")
def shared_case():
    torch.manual_seed(0)
    model, images = Net(), torch.randn(8, 8, 32, 32)
    return model, images, least_limit(model, (images,), {"threshold": 0.1})


@pytest.fixture
def case(shared_case):
    return copy.deepcopy(shared_case)


@pytest.mark.parametrize("share", [0, 0.5])
def test_an_applied_plan_is_within_its_limit_and_trains_as_the_original(case, share):
    model, images, least_bytes = case
    plain_bytes, expected = train(copy.deepcopy(model), images)
    limit = int(least_bytes + share * (plain_bytes - least_bytes))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = wb.plan_checkpoints(model, (images,), {"threshold": 0.1}, memory_limit=limit)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and model.stem.weight.grad is None

    applied = plan.apply(model)
    peak_bytes, results = train(applied, images)
    assert 0.7 * plan.peak_bytes < peak_bytes <= plan.peak_bytes <= limit < plain_bytes
    torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-7)
    assert model.blocks[0].norm.num_batches_tracked == 1
    assert applied.stem.weight is model.stem.weight and applied.state_dict().keys() == state.keys()
    assert "checkpoint(" in ast.unparse(ast.parse(str(plan)))
    assert plan.stages.recomputations.max() == 1 if share else plan.stages.recomputations.max() > 1

    other = torch.randn(3, 8, 16, 16)
    torch.testing.assert_close(train(applied, other)[1][:4], train(copy.deepcopy(model), other)[1][:4])


def test_the_frontier_has_baselines_and_can_be_measured():
    plan = wb.plan_checkpoints(
        Tower(layers=4, width=64), torch.randn(512, 4), loss=lambda y: y.square().mean()
    )
    assert plan.recomputed_us == 0 and "checkpoint(" not in str(plan)
    rows = plan.measure().set_index("strategy")
    assert (
        rows.peak_bytes["checkpoint everything"]
        < rows.peak_bytes["no checkpoints"]
        > rows.peak_bytes["square root"]
    )
    assert (rows.measured_peak_bytes <= rows.peak_bytes).all() and (rows.measured_time_us > 0).all()
    assert (
        rows.loc[["rotor"]].peak_bytes.is_monotonic_decreasing
        and rows.loc[["rotor"]].time_us.is_monotonic_increasing
    )
    assert {trace.name for trace in wb.figures.frontier(plan).data} >= {"rotor", "square root, measured"}


@pytest.mark.slow
def test_recomputation_shows_in_a_flop_counter_and_the_saving_in_a_profile(case):
    model, images, least_bytes = case
    applied = wb.plan_checkpoints(model, images, {"threshold": 0.1}, memory_limit=least_bytes).apply(model)
    flops = []
    for each in (model, applied):
        with FlopCounterMode(display=False) as counter:
            train(each, images)
        flops.append(counter.get_total_flops())
    assert flops[1] > 1.2 * flops[0]
    run = wb.profile(applied, images, {"threshold": 0.1}, backends=("eager",))
    assert run.totals.peak_bytes[0] <= least_bytes


def test_a_loss_may_read_one_of_several_outputs_that_depend_on_each_other(case):
    model, images, _ = case
    plan = wb.plan_checkpoints(model, images, {"threshold": 0.1}, loss=lambda output: output["loss"] * 2)
    assert plan.stages.gradient_bytes.iloc[-1] == 4


def test_an_applied_module_in_eval_mode_is_the_original():
    model, x = Tower(), torch.randn(2, 4)
    applied = wb.plan_checkpoints(model, x).apply(model).eval()
    assert isinstance(applied, Tower) and torch.equal(applied(x), model(x))
    assert not model.training and not applied.training
    model.train()
    applied(x)
    assert applied.training


def test_a_hook_that_is_added_after_the_first_call_isnt_passed_over():
    model, x = Tower(), torch.randn(2, 4)
    applied = wb.plan_checkpoints(model, x).apply(model)
    applied(x)
    with model.stem.register_forward_hook(lambda module, args, output: output * 2):
        assert torch.equal(applied(x), model(x))
    assert torch.equal(applied(x), model(x))


def test_a_losss_own_weights_and_targets_count():
    model, head, x = Tower(), nn.Linear(2, 2**16), torch.randn(4, 4)
    target = torch.randn(4, 2**16)

    def loss(y):
        return nn.functional.mse_loss(head(y), target)

    plan = wb.plan_checkpoints(model, x, loss=loss)
    assert head.weight.grad is None
    resident_bytes = sum(t.nbytes for t in (x, target, *model.parameters(), *head.parameters()))
    peak_bytes = resident_bytes + allocated_peak_bytes(lambda: loss(model(x)).backward())
    assert peak_bytes <= plan.peak_bytes < 1.1 * peak_bytes


def test_what_cant_be_planned_is_refused_with_the_cause():
    class Breaking(Tower):
        def forward(self, x):
            return broken(self.stem(x))

    with pytest.raises(wb.WorkbenchError, match=r"one graph.*models\.py:\d+"):
        wb.plan_checkpoints(Breaking(), torch.randn(2, 4))
    with pytest.raises(wb.WorkbenchError, match="memory_limit must be"):
        wb.plan_checkpoints(Tower(), torch.randn(2, 4), memory_limit="plenty")
    with pytest.raises(wb.WorkbenchError, match="other operations"):
        wb.plan_checkpoints(Tower(), torch.randn(2, 4)).apply(Tower(layers=1))(torch.randn(2, 4))
