import copy
import inspect
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.models import Tower, allocated_peak_bytes, assert_all_ok, broken
from tests.planning.models import Net, Regions, language_model, least_limit, train


@pytest.fixture(scope="module")
def shared_case():
    torch.manual_seed(0)
    model, images = Net(blocks=4), torch.randn(8, 8, 32, 32)
    limit = int(0.65 * train(copy.deepcopy(model), images)[0])
    return model, images, wb.plan_checkpoints(model, images, {"threshold": 0.1}, memory_limit=limit)


@pytest.fixture
def case(shared_case):
    model, images, plan = shared_case
    return copy.deepcopy(model), images, plan


def tower_plan(model, x, share=0.75):
    plain_bytes = allocated_peak_bytes(lambda: copy.deepcopy(model)(x).sum().backward())
    return wb.plan_checkpoints(model, x, memory_limit=share * plain_bytes)


def gradients(fn, model, *args):
    return torch.autograd.grad(fn(*args).square().mean(), list(model.parameters()))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_planned_model_compiles_as_one_graph_within_its_limit_and_trains_as_the_original(case, backend):
    model, images, plan = case
    reference, regions = copy.deepcopy(model), Regions(backend)
    compiled = torch.compile(plan.apply(model), backend=regions.backend, fullgraph=True)
    for _ in range(2):
        peak_bytes, results = train(compiled, images)
        torch.testing.assert_close(results, train(reference, images)[1])
    assert peak_bytes <= plan.memory_limit
    assert regions == [str(plan).count("= checkpoint(")] != [0]

    other = torch.randn(3, 8, 32, 32)
    torch.testing.assert_close(train(compiled, other)[1], train(reference, other)[1])
    assert regions == 2 * regions[:1]


def test_the_original_compiles_without_checkpoints_and_so_do_eval_and_no_grad():
    model, x, regions = Tower(layers=4, width=64), torch.randn(512, 4), Regions()
    applied = tower_plan(model, x).apply(model)
    applied.compile(backend=regions.backend, fullgraph=True)
    torch.testing.assert_close(gradients(applied, model, x), gradients(model, model, x))
    with torch.no_grad():
        assert torch.equal(applied(x), model(x))
    torch.compile(model, backend=regions.backend, fullgraph=True)(x)
    model.eval()
    assert torch.equal(applied(x), model(x)) and not applied.training
    assert regions[0] > 0 and regions[1:] == [0, 0, 0]
    assert inspect.signature(applied.forward) == inspect.signature(model.forward)


def test_a_compiled_function_may_call_planned_models_twice_under_autocast_and_in_its_own_checkpoint():
    model, x, regions = Tower(layers=4, width=64), torch.randn(512, 4), Regions()
    saving, plain = tower_plan(model, x).apply(model), wb.plan_checkpoints(model, x).apply(model)

    def step(net, x):
        first = model.blocks[1](model.stem(x)).mean()
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            second = net(x.sin())
        return first + second + net(x) * checkpoint(net, x.cos(), use_reentrant=False)

    compiled = torch.compile(step, backend=regions.backend, fullgraph=True)
    for net in (saving, plain):
        torch.testing.assert_close(gradients(compiled, model, net, x), gradients(step, model, model, x))
    assert regions[0] >= 3 and regions[1:] == [1]


def test_a_checkpoint_may_span_the_start_of_an_autocast_region():
    logger = logging.getLogger("model")

    class Mixed(Tower):
        def forward(self, x):
            logger.info("forward")
            x = self.blocks[0](self.stem(x))
            with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                for block in self.blocks[1:]:
                    x = block(x)
            return self.head(x.float())

    model, x, regions = Mixed(layers=5, width=64), torch.randn(512, 4), Regions("aot_eager")
    compiled = torch.compile(tower_plan(model, x).apply(model), backend=regions.backend, fullgraph=True)
    torch.testing.assert_close(gradients(compiled, model, x), gradients(model, model, x))
    assert len(regions) == 1 and regions[0] > 0


def test_nested_checkpoints_compile_without_nesting_and_with_a_warning(case):
    model, images, _ = case
    limit, regions = least_limit(model, images, {"threshold": 0.1}), Regions("aot_eager")
    plan = wb.plan_checkpoints(model, images, {"threshold": 0.1}, memory_limit=limit)
    assert plan.stages.recomputations.max() > 1
    plain_bytes, expected = train(copy.deepcopy(model), images)
    compiled = torch.compile(plan.apply(model), backend=regions.backend, fullgraph=True)
    with pytest.warns(UserWarning, match="recomputes each operator at most once"):
        torch.testing.assert_close(train(compiled, images)[1], expected)
    assert len(regions) == 1 and train(compiled, images)[0] < 0.65 * plain_bytes


def test_what_cant_be_compiled_under_the_plan_is_an_error():
    class Breaking(Tower):
        def forward(self, x):
            return broken(super().forward(x))

    x = torch.randn(2, 4)
    plan = wb.plan_checkpoints(Tower(), x)
    with pytest.raises(Exception, match="other operations than the call that was planned"):
        torch.compile(plan.apply(Tower(layers=1)), backend="eager")(x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        torch.compile(plan.apply(Breaking()), backend="eager")(x)


def test_many_planned_models_dont_share_a_recompile_limit():
    x, regions = torch.randn(2, 4), Regions()
    plan = wb.plan_checkpoints(model := nn.Sequential(nn.Linear(4, 4), nn.Tanh()), x)
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(3):
            torch.compile(plan.apply(model), backend=regions.backend, fullgraph=True)(x)
    assert len(regions) == 3


def test_a_profile_of_a_planned_model_has_its_graph_and_its_saving(case):
    model, images, plan = case
    options = {"backends": ("eager", "dynamo-eager"), "split": "graph", "trace": False}
    run = wb.profile(plan.apply(model), images, {"threshold": 0.1}, **options)
    assert_all_ok(run)
    assert len(run.graphs) == 1 and "stem" in set(run.nodes.module)
    assert set(run.nodes.file) == set(run.graphs.file) == {inspect.getfile(Net)}
    assert (run.totals.peak_bytes <= plan.memory_limit).all()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_inductor_keeps_a_plans_checkpoints_in_a_language_model(family):
    model, inputs = language_model(family)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0  # Inductor draws other random numbers than eager.

    def outcome(fn):
        for _ in range(2):
            model.zero_grad()
            peak_bytes = allocated_peak_bytes(lambda: fn(**inputs).loss.backward())
        return peak_bytes, [p.grad for p in model.parameters()]

    eager_bytes, expected = outcome(model)
    plan = wb.plan_checkpoints(model, (), inputs, memory_limit=0.6 * eager_bytes)
    regions = Regions("inductor")
    peak_bytes, results = outcome(torch.compile(plan.apply(model), backend=regions.backend, fullgraph=True))
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-5)
    assert len(regions) == 1 and peak_bytes < 0.8 * outcome(torch.compile(model, fullgraph=True))[0]
