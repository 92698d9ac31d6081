import collections
import copy
import itertools
import pickle
import random
import re

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Block, Tower, allocated_peak_bytes
from tests.planning.models import Net, Regions, language_model, train
from tests.processes import on_one_worker, run_python
from workbench.options import Options
from workbench.planning.chain import Chain, Stage
from workbench.planning.module_plan import modules_to_checkpoint
from workbench.planning.module_schedules import Span, best_choices, schedule_of


def pasted(source, model, variable="model"):
    exec(str(source), {variable: (model := copy.deepcopy(model))})
    return model


def outcome(model, *args, **kwargs):
    """Returns the peak of a training step, its gradients and buffers, and its output."""
    outputs = []

    def step():
        outputs.append(output := model(*args, **kwargs))
        (output.sum() if isinstance(output, torch.Tensor) else output.loss).backward()

    model.zero_grad()
    torch.manual_seed(1)
    held = {
        t.data_ptr(): t.nbytes for t in (*args, *kwargs.values(), *model.parameters()) if torch.is_tensor(t)
    }
    peak_bytes = allocated_peak_bytes(step) + sum(held.values())
    return peak_bytes, [p.grad for p in model.parameters()] + list(model.buffers()), outputs[0]


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, images = Net(), torch.randn(8, 8, 32, 32)
    plain_bytes, expected = train(copy.deepcopy(model), images)
    limits = [1, int(0.7 * plain_bytes), 2 * plain_bytes]
    plans = modules_to_checkpoint(model, (images,), {"threshold": 0.1}, limits, Options())
    return model, images, expected, dict(zip(limits, plans, strict=True))


def test_each_limit_gets_code_that_keeps_to_its_peak_and_trains_as_the_original(case):
    model, images, expected, plans = case
    assert model.blocks[0].norm.num_batches_tracked == 0 and model.stem.weight.grad is None
    for limit, plan in plans.items():
        changed = pasted(plan.code("block"), model, "block")
        peak_bytes, results = train(changed, images)
        assert 0.8 * plan.peak_bytes < peak_bytes <= plan.peak_bytes
        assert plan.fits == (plan.peak_bytes <= limit) == (limit > 1)
        torch.testing.assert_close(results, expected, rtol=1e-5, atol=1e-7)
        assert changed.state_dict().keys() == model.state_dict().keys()
        assert {pickle.loads(pickle.dumps(each)) for each in (plan, plan.code("x"))} == {plan, plan.code("x")}
    least, some, none = plans.values()
    assert len(least.names) > len(some.names) > len(none.names) == 0


def test_the_code_compiles_as_one_graph_and_updates_statistics_once(case):
    model, images, expected, plans = case
    plan, regions = list(plans.values())[1], Regions("aot_eager")
    compiled = torch.compile(pasted(plan.code("model"), model), backend=regions.backend, fullgraph=True)
    torch.testing.assert_close(train(compiled, images)[1], expected)
    assert regions == [len(plan.names)] and train(compiled, images)[0] <= plan.peak_bytes


@pytest.mark.slow
@on_one_worker
def test_the_source_states_its_peak_and_runs_without_the_workbench():
    build = (
        "nn.Sequential(*(nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(6)))"
    )
    source = wb.plan_checkpoints(eval(build), torch.randn(1024, 32), memory_limit="4MiB").source
    stated_bytes = float(re.search(r"peak of an eager step is ([\d.]+) MiB", source)[1]) * 2**20
    script = f"""
import itertools, sys, torch
from torch import nn
model, x = {build}, torch.randn(1024, 32)
{source}
with torch.profiler.profile(profile_memory=True) as profiler:
    model(x).sum().backward()
events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
added = max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
print(added + sum(t.nbytes for t in (x, *model.parameters())), "workbench" in sys.modules)
"""
    peak_bytes, is_imported = run_python(script).stdout.split()
    assert 0.8 * stated_bytes < int(peak_bytes) <= stated_bytes <= 4 * 2**20 and is_imported == "False"


def test_any_name_and_any_keyword_work_and_a_layer_may_be_called_twice():
    class Keywords(Block):
        def forward(self, *, x, debug):
            return super().forward(x) * debug

    class Odd(Tower):
        def __init__(self):
            super().__init__(width=64)
            names = "it's", 'a "b"\nimport os', "c\\d"
            self.blocks = nn.ModuleDict({name: Keywords(64) for name in names})

        def forward(self, x):
            x = self.stem(x).tanh()
            for block in 2 * list(self.blocks.values()):
                x = block(x=x, debug=2)
            return self.head(x)

    model, x = Odd(), torch.randn(512, 4)
    (plan,) = modules_to_checkpoint(model, (x,), {}, [1], Options())
    assert set(plan.names) == {f"blocks.{name}" for name in model.blocks}
    peak_bytes, results, _ = outcome(pasted(plan.code("model"), model), x)
    plain_bytes, expected, _ = outcome(model, x)
    torch.testing.assert_close(results, expected)
    assert peak_bytes <= plan.peak_bytes < plain_bytes


def test_a_module_with_side_effects_is_left_alone_and_the_source_says_what_can_be_reached():
    class Collecting(Block):
        def forward(self, x, means):
            means.append(x.mean())
            return super().forward(x).tanh().exp()

    class Collector(Tower):
        def forward(self, x):
            x, means = self.stem(x).tanh(), []
            for block in self.blocks:
                x = block(x, means)
            return self.head(x) + sum(means)

    model, x = Collector(), torch.randn(4096, 4)
    model.blocks = nn.ModuleList(Collecting() for _ in range(6))
    plain_bytes, expected, _ = outcome(model, x)
    source = wb.plan_checkpoints(model, x, memory_limit=0.7 * plain_bytes).source
    comment = " ".join(line[2:] for line in source.splitlines() if line.startswith("# "))
    assert "can't meet the limit" in comment and "changes an argument of the type 'list'" in comment
    peak_bytes, results, _ = outcome(pasted(source, model), x)
    torch.testing.assert_close(results, expected)
    assert peak_bytes <= int(re.search(r"(\d+) bytes", comment)[1]) < 1.2 * peak_bytes


def test_tensors_that_local_variables_hold_count_in_the_peak():
    class Untidy(Block):
        def forward(self, x):
            first = x + 1
            second = first + 1
            third = second + 1
            fourth = third + 1
            fifth = fourth + 1
            sixth = fifth + 1
            return super().forward(sixth + 1)

    layers = collections.OrderedDict(stem=nn.Tanh(), **{f"b{n}": Untidy(64) for n in range(4)})
    model, x = nn.Sequential(layers), torch.randn(1024, 64, requires_grad=True)
    (plan,) = modules_to_checkpoint(model, (x,), {}, [1], Options())
    assert plan.names and outcome(pasted(plan.code("model"), model), x)[0] <= plan.peak_bytes


@pytest.mark.parametrize("seed", range(5))
def test_the_choices_are_as_good_as_any_set_of_modules(seed):
    draw = random.Random(seed).randint
    sizes = [(draw(1, 50), draw(50, 300)) for _ in range(9)]
    chain = Chain([Stage(draw(1, 99), 1, out, kept, kept, 2 * out, kept + out) for out, kept in sizes])
    bounds = [(0, 3), (0, 0), (1, 2), (4, 7), (4, 5), (4, 4), (6, 6)]
    spans = [Span(str(number), *each) for number, each in enumerate(bounds)]

    def costs(choices):
        return [chain.cost(schedule_of(names, spans, 0, chain.end)) for names in choices]

    found = costs(best_choices(chain, spans))
    for cost in costs(names for n in range(8) for names in itertools.combinations("0123456", n)):
        assert any(own.peak_bytes <= cost.peak_bytes and own.time_us <= cost.time_us for own in found)


@pytest.mark.slow
@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_language_model_keeps_its_gradients_and_its_cache(family, use_cache):
    model, inputs = language_model(family)
    inputs["use_cache"] = use_cache
    plain_bytes, expected, plain_output = outcome(copy.deepcopy(model), **inputs)
    (plan,) = modules_to_checkpoint(model, (), inputs, [int(0.6 * plain_bytes)], Options())
    assert plan.fits
    regions = Regions("aot_eager")
    changed = pasted(plan.code("model"), model)
    for each in (changed, torch.compile(changed, backend=regions.backend, fullgraph=True)):
        outcome(each, **inputs)
        peak_bytes, results, output = outcome(each, **inputs)
        assert peak_bytes <= plan.peak_bytes
        torch.testing.assert_close(results, expected)
        if use_cache:
            caches = (list(each.values())[-1] for each in (output, plain_output))
            torch.testing.assert_close(*([(each.keys, each.values) for each in c.layers] for c in caches))
    assert regions == [len(plan.names)]
