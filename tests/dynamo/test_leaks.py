import gc
import threading
import weakref

import pytest
import torch

import workbench as wb
from tests.models import Tower, profile


class Broken(Tower):
    def forward(self, x):
        x = self.stem(x)
        print(end="")
        return self.head(x).sum()


def captured(model, x):
    with wb.capture(backends=("eager",)) as recording:
        model(x).backward()
    return recording.run


@pytest.mark.parametrize("make_run", [captured, profile])
def test_a_model_with_a_graph_break_is_freed_though_its_run_is_kept(make_run):
    before, model = set(globals()), Broken()
    weight, run = weakref.ref(model.head.weight), make_run(model, torch.ones(2, 4))
    del model
    gc.collect()
    assert len(run.breaks) == 1
    assert weight() is None
    assert not [name for name in set(globals()) - before if name.startswith(("__compiled_fn", "__resume_at"))]


def test_compiled_code_that_another_thread_is_in_outlives_the_capture():
    arrived, may_go_on, results = threading.Event(), threading.Event(), []

    @torch.compiler.disable
    def wait():
        arrived.set()
        may_go_on.wait(60)

    @torch.compile(backend="eager")
    def fn(x):
        x = x + 1
        wait()
        return x * 2

    thread = threading.Thread(target=lambda: results.append(fn(torch.ones(1)).item()))
    with wb.capture(backends=()):
        thread.start()
        arrived.wait(60)
    may_go_on.set()
    thread.join(60)
    assert results == [4]
