"""A session answers later questions from what it has captured and compiled already."""

import contextlib
import gc
import weakref

import pytest
import torch

import workbench as wb
from tests.models import Spy, Tower, broken
from workbench.options import Options
from workbench.session.session import Session


def session_with(spy):
    return Session(Options(backends={"eager": None, "spy": spy}, trace=False, memory=False))


def statuses_of(compared):
    return {phase.status for outcome in compared.outcomes.values() for phase in outcome.phases.values()}


@pytest.mark.parametrize("question", ["step", "subgraph"])
def test_a_second_comparison_compiles_nothing(question):
    with contextlib.closing(session_with(spy := Spy())) as session:
        session.capture_call(Tower(), (torch.randn(3, 4),), {})
        replay = session.split().costliest_first()[0]
        ask = session.compare_step if question == "step" else lambda: session.compare_subgraph(replay)
        assert statuses_of(ask()) == {"ok"}
        calls = len(spy.seen)
        assert statuses_of(ask()) == {"ok"}
    assert len(spy.graphs) == 1
    assert len(spy.seen) > calls


def test_the_stages_store_nothing():
    with contextlib.closing(session_with(Spy())) as session:
        session.capture_call(torch.sin, (torch.ones(2),), {})
        session.compare_step()
    assert wb.runs().empty


def test_closing_frees_the_model_and_empties_dynamos_cache():
    class Broken(Tower):
        def forward(self, x):
            return broken(super().forward(x))

    model, session = Broken(layers=1), Session(Options(backends=("eager", "aot_eager")))
    session.capture_call(model, (torch.randn(3, 4),), {})
    session.compare_step()
    session.compare_subgraph(session.split().costliest_first()[0])
    alive = [weakref.ref(model), weakref.ref(model.stem.weight.untyped_storage())]
    del model
    gc.collect()
    assert all(reference() is not None for reference in alive)

    session.close()
    gc.collect()
    assert [reference() for reference in alive] == [None, None]
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Broken.forward)
