"""A setting is offered as a cure only if a trial has shown that it works."""

import logging
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import workbench as wb
from tests.exact_clock import Costed, use_exact_clock
from tests.models import finding, profile
from workbench.compat.dynamo import cure_settings
from workbench.views.privacy import without_source

LOGGER = logging.getLogger(__name__)


def reads_twice(x):
    x = x.sin() * x.sum().item()
    x = x.cos() * x.max().item()
    return x.tanh()


def plain_graphs(fn, *calls, **settings):
    """How many graphs torch.compile makes of these calls, without the workbench."""
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(fn, backend=lambda gm, _: graphs.append(gm) or gm, **settings)
    for arguments in calls:
        compiled(*arguments)
    return len(graphs)


def captured(fn, *calls, backends=(), **options):
    with wb.capture(backends=backends, trace=False, memory=False, shapes=1, **options) as recording:
        for arguments in calls:
            fn(*arguments)
    return recording.run


def test_a_cure_that_works_has_its_graphs_and_its_time(monkeypatch):
    use_exact_clock(monkeypatch)
    config, x = cure_settings.current(), torch.ones(3)
    run = profile(reads_twice, x, backends={"each call costs": Costed(0, 0, call_us=100)})
    assert cure_settings.current() == config

    assert plain_graphs(reads_twice, (x,)) == 3
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert plain_graphs(reads_twice, (x,)) == 1
    for fix in wb.load(run.id).findings.query("code == 'graph-break'").fix:
        assert fix.startswith(
            "Set torch._dynamo.config.capture_scalar_outputs = True (tried). With this, the break is gone, "
            "3 graphs become 1, and the step takes 0.33 of the time under each call costs."
        )
    columns = ["outcome", "graphs_before", "graphs_after", "breaks_before", "breaks_after"]
    assert run.cures[columns].to_numpy().tolist() == [["cured", 3, 1, 2, 0]] * 2


def prints(x):
    print(x := x.sin())
    return x.cos()


def logs(x):
    x = x.sin()
    LOGGER.debug("here")
    return x.cos()


def warns(x):
    x = x.sin()
    warnings.warn("here", stacklevel=1)
    return x.cos()


def selects_and_reads(x):
    return x[x > 0].sin().sum().item() * x.cos()


@pytest.mark.filterwarnings("ignore:here")
@pytest.mark.parametrize("fn", [prints, logs, warns, selects_and_reads])
def test_the_text_of_a_tried_setting_has_its_effect_when_it_is_run(fn):
    x = torch.ones(3)
    cure = profile(fn, x, backends=()).cures.iloc[0]
    assert (cure.outcome, cure.graphs_before, cure.graphs_after) == ("cured", plain_graphs(fn, (x,)), 1)
    with cure_settings.applied(cure_settings.current()):
        exec(cure.setting)
        assert plain_graphs(fn, (x,)) == 1 < cure.graphs_before


def test_a_setting_that_only_moves_the_break_is_not_offered():
    def branches(x):
        count = x.sum().item()
        return x + 1 if count > 0 else x - 1

    run = profile(branches, torch.ones(3), backends=())
    assert run.cures.outcome.tolist() == ["no-effect"]
    assert "capture_scalar_outputs" not in finding(run, "graph-break").fix


def test_a_setting_that_gets_a_skipped_function_compiled_is_a_cure_although_later_breaks_appear():
    def routes(x):
        for sign in (1, -1):
            x = x + x[x * sign > 0].sum()
        return x + 1 if x.sum() > 0 else x - 1

    cure = profile(routes, torch.ones(3), backends=()).cures.iloc[0]
    assert (cure.outcome, cure.graphs_before, cure.graphs_after, cure.breaks_after) == ("cured", 0, 2, 1)


@pytest.mark.parametrize("outcome", ["failed", "mismatch"])
def test_a_setting_that_the_backend_gets_wrong_is_not_offered(outcome):
    def cant_take_item(gm, example_inputs):
        if not any(node.target == "item" for node in gm.graph.nodes):
            return gm
        if outcome == "failed":
            raise NotImplementedError("item")
        return lambda *inputs: [-output for output in gm(*inputs)]

    run = profile(reads_twice, torch.ones(3), backends={"eager": None, "picky": cant_take_item})
    assert set(run.cures.outcome) == {outcome} and set(run.totals.status) == {"ok"}
    assert not run.findings.fix.str.contains("capture_scalar_outputs").any()


def test_a_setting_that_the_job_had_applied_is_not_offered():
    compiled = torch.compile(lambda x: x * len(x.tolist()), backend="eager")
    run = captured(torch._dynamo.config.patch(capture_scalar_outputs=True)(compiled), (torch.ones(3),))
    assert run.breaks.cause.tolist() == ["item"]
    assert run.cures.empty and "capture_scalar_outputs" not in finding(run, "graph-break").fix


@pytest.mark.parametrize(("options", "words"), [({"try_cures": False}, ")"), ({"budget_s": 0}, ", because")])
def test_a_setting_that_was_not_tried_says_so(options, words):
    run = profile(reads_twice, torch.ones(3), backends=(), **options)
    assert set(run.cures.outcome) == {"untried"}
    assert run.findings.query("code == 'graph-break'").fix.str.contains(f"(untried{words}", regex=False).all()


def double(x):
    return x * 2


def test_both_cures_of_the_limit_are_tried_on_code_that_the_job_compiled_as_static():
    calls = [(torch.ones(size),) for size in (2, 3, 4, 5)]
    with torch._dynamo.config.patch(recompile_limit=2):
        compiled = torch.compile(double, backend="eager", dynamic=False)
        run = captured(compiled, *calls, backends=("eager", "aot_eager"))
        assert plain_graphs(double, *calls, dynamic=True) == 1
    cures = run.cures.query("code == 'recompile-limit'")
    assert cures[["setting", "outcome", "graphs_after"]].to_numpy().tolist() == [
        ["dynamic=True", "cured", 1],
        ["torch._dynamo.config.recompile_limit = 4", "cured", 4],
    ]
    assert cures.ratio.notna().all()
    assert "the most frequent call of double takes" in finding(run, "recompile-limit").fix


def test_dynamic_is_not_offered_if_the_recompiles_stay():
    class Unrolls(nn.Module):
        def forward(self, x):
            return torch.stack([row * 2 for row in x.unbind()])

    calls = [(torch.ones(size, 7),) for size in (2, 3, 4)]
    run = captured(Unrolls(), *calls)
    assert plain_graphs(Unrolls(), *calls, dynamic=True) == len(run.graphs) == 3
    assert set(run.cures.outcome) == {"no-effect"}
    assert not run.findings.fix.str.contains("dynamic=True").any()


def test_a_counter_is_cured_by_settings_and_keeps_the_jobs_value():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.steps = nn.Parameter(torch.ones(2)), 2

        def forward(self, x):
            self.steps += 1
            return x * self.weight * self.steps

    model = Counting()
    run = captured(lambda x: model(x).sum().backward(), *[(torch.ones(2),)] * 3, backends=("aot_eager",))
    assert "allow_unspec_int_on_nn_module = True (tried). With this, 2 recompiles become 0" in (
        finding(run, "recompile").fix
    )
    assert (model.steps, model.weight.grad.tolist()) == (5, [3 + 4 + 5] * 2)


def test_a_trial_sees_the_configuration_as_it_was_at_each_call():
    class Configured(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.options = nn.Parameter(torch.ones(())), SimpleNamespace(kind=None)

        def forward(self, x):
            if self.options.kind is None:
                self.options.kind = "regression"
            return x * self.weight

    model, calls = Configured(), [(torch.ones(size),) for size in (3, 5)]
    run = captured(model, *calls)
    assert plain_graphs(Configured(), *calls, dynamic=True) == 2
    assert len(run.recompiles) == 1 and "cured" not in set(run.cures.outcome)
    assert model.options.kind == "regression"


def test_a_report_without_source_has_no_edit():
    run = profile(prints, torch.ones(3), backends=())
    assert "print(x := x.sin())" in finding(run, "graph-break").fix
    fix = finding(without_source(run), "graph-break").fix
    assert "(tried)" in fix and "x.sin" not in fix
