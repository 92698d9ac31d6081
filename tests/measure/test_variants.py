"""Variants that differ in more than their backend: in their callable, their context or their check."""

import contextlib

import pytest
import torch
from torch import nn

from tests.models import Spy
from workbench.backends.backend import EAGER, Backend
from workbench.dynamo.step import Step
from workbench.measure.comparison import compare
from workbench.measure.compile_cache import CompileCache
from workbench.measure.settings import Settings
from workbench.measure.variant import CheckRule, Variant
from workbench.measure.whole_step import StepWorkload
from workbench.options import Options
from workbench.session.session import Session
from workbench.state.tensor_store import TensorStore


@pytest.fixture
def step_of():
    with contextlib.closing(CompileCache()) as cache:
        yield lambda fn, *args: StepWorkload(Step(fn, args, {}, Options(), TensorStore()), cache)


def measured(*variants, **settings):
    return {
        label: outcome.phases["step"] for label, outcome in compare(variants, Settings(**settings)).items()
    }


def test_other_callables_are_checked_against_the_first_by_their_own_rules(step_of):
    x = torch.linspace(1, 2, 8)
    near = step_of(lambda x: 2.002 * x, x)
    found = measured(
        Variant("product", step_of(lambda x: 2 * x, x), EAGER),
        Variant("sum", step_of(lambda x: x + x, x), EAGER),
        Variant("strict", near, EAGER),
        Variant("loose", near, EAGER, check=CheckRule(rtol=0.01)),
        Variant("unchecked", step_of(torch.neg, x), EAGER, check=None),
    )
    assert {label: (m.status, m.check, m.ratio is not None) for label, m in found.items()} == {
        "product": ("ok", "reference", True),
        "sum": ("ok", "elementwise", True),
        "strict": ("mismatch", "elementwise", False),
        "loose": ("ok", "elementwise", True),
        "unchecked": ("ok", None, True),
    }
    assert found["loose"].max_error == pytest.approx(0.004, rel=0.01)


def test_a_callable_that_fails_costs_only_the_variants_that_need_it(step_of):
    good, bad = step_of(torch.sin, torch.ones(2)), step_of(lambda x: x @ torch.ones(3), torch.ones(2))
    found = measured(Variant("good", good, EAGER), Variant("bad", bad, EAGER))
    assert [m.status for m in found.values()] == ["ok", "failed"]

    found = measured(
        Variant("bad", bad, EAGER), Variant("checked", good, EAGER), Variant("free", good, EAGER, check=None)
    )
    assert [m.status for m in found.values()] == ["failed", "failed", "ok"]
    assert found["free"].median_us > 0 and found["free"].ratio is None


def test_an_untimed_comparison_gives_peaks_alone(step_of):
    x = torch.ones(1000)
    (found,) = measured(Variant("only", step_of(torch.sin, x), EAGER), is_timed=False).values()
    assert (found.peak_bytes, found.median_us) == (x.nbytes, None)


@pytest.mark.parametrize("scope", ["step", "subgraph"])
def test_a_context_holds_for_its_own_variant_and_its_autocast_stays_out_of_backward(scope):
    @contextlib.contextmanager
    def context():
        with torch.autocast("cpu"), torch._inductor.config.patch(epilogue_fusion=False):
            yield

    def state(*ignored):
        return torch.is_autocast_enabled("cpu"), torch._inductor.config.epilogue_fusion

    class Watching(Spy):
        def __call__(self, gm, example_inputs):
            self.compiling, self.backward, run = state(), set(), super().__call__(gm, example_inputs)

            def with_hook(*inputs):
                outputs = run(*inputs)
                outputs[0].register_hook(lambda gradient: self.backward.add(state()))
                return outputs

            return with_hook

    inside, outside = Watching(state), Watching(state)
    with contextlib.closing(Session(Options(backends=()))) as session:
        session.capture_call(nn.Linear(4, 4), (torch.ones(2, 4),), {})
        with session.replaying(session.split().unsplit[0]) as subgraph:
            workload = subgraph if scope == "subgraph" else session.step_workload()
            variants = [
                Variant("outside", workload, Backend(outside)),
                Variant("inside", workload, Backend(inside), context, check=None),
            ]
            outcomes = session.compare(variants)

    assert [outcome.first_problem() for outcome in outcomes.values()] == [None, None]
    assert (inside.compiling, set(inside.seen), inside.backward) == (
        (True, False),
        {(True, False)},
        {(False, False)},
    )
    assert {outside.compiling, *outside.seen, *outside.backward, state()} == {(False, True)}
