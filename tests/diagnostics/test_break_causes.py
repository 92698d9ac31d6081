"""Each cause of a graph break is read from Dynamo's own report, and the edit that it advises removes it."""

import contextlib
import copy
import json
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.dynamo.helpers import captured, watched
from tests.models import finding
from workbench.diagnostics import break_causes, break_text
from workbench.dynamo import break_timer

pytestmark = pytest.mark.filterwarnings("ignore")
LSTM, CELL, LINEAR = nn.LSTM(3, 3), nn.LSTMCell(3, 3), nn.Linear(3, 3)
LOCK, GENERATOR, SEEN = threading.Lock(), torch.Generator(), []
DENSE = torch.eye(3)
SPARSE = DENSE.to_sparse()
HOOKED, HOOKED_WEIGHT = nn.Linear(3, 3), nn.Linear(3, 3)
HOOKED.register_full_backward_hook(lambda *_: None)
HOOKED_WEIGHT.weight.register_hook(lambda _: None)


class Double(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


class DoubleWithJvp(Double):
    jvp = staticmethod(lambda ctx, tangent: tangent * 2)


def retains(x):
    (y := x * 2).retain_grad()
    return y


def retains_in_eager(x):
    y = x * 2
    if not torch.compiler.is_compiling():
        y.retain_grad()
    return y


def stores_afterwards(x):
    SEEN.append(y := checkpoint(lambda x: x * 2, x, use_reentrant=False))
    return y


def defines_a_class(x):
    class Scale:
        value = 2

    return x * Scale.value


class Scale:
    value = 2


def locks(x):
    with LOCK:
        return x * 2


def makes_a_leaf(x):
    (y := x.detach()).requires_grad = True
    return y * 2


CASES = {
    "rnn": (lambda x: LSTM(x[None])[0], lambda x: CELL(x)[0]),
    "one-hot": (lambda x: nn.functional.one_hot(x.long()), lambda x: nn.functional.one_hot(x.long(), 2)),
    "tensor-text": (lambda x: str(x * 2), lambda x: x * 2),
    "requires-grad": (makes_a_leaf, lambda x: x * 2),
    "retain-grad": (retains, retains_in_eager),
    "autograd-grad": (
        lambda x: torch.autograd.grad(x.sin().sum(), x),
        lambda x: torch.func.grad(lambda x: x.sin().sum())(x),
    ),
    "new-parameter": (lambda x: nn.Linear(3, 3)(x), lambda x: LINEAR(x)),
    "backward-hook": (lambda x: HOOKED(x), lambda x: HOOKED_WEIGHT(x)),
    "custom-jvp": (lambda x: DoubleWithJvp.apply(x), lambda x: Double.apply(x)),
    "side-effect": (
        lambda x: checkpoint(lambda x: SEEN.append(x) or x * 2, x, use_reentrant=False),
        stores_afterwards,
    ),
    "deepcopy": (lambda x: copy.deepcopy(x), lambda x: x.detach().clone()),
    "resize": (lambda x: x + torch.ones(4).resize_(3), lambda x: x + torch.ones(4)[:3]),
    "sparse": (lambda x: SPARSE @ x, lambda x: DENSE @ x),
    "random-generator": (lambda x: x + torch.rand(3, generator=GENERATOR), lambda x: x + torch.rand(3)),
    "numpy": (lambda x: np.unwrap(x.detach().numpy()), lambda x: x % (2 * torch.pi)),
    "context-manager": (locks, lambda x: x * 2),
    "class-definition": (defines_a_class, lambda x: x * Scale.value),
    "non-tensor": (lambda x: x * torch.get_num_threads(), lambda x, threads=1: x * threads),
}


def causes(fn, *arguments, **settings):
    run = captured(fn, (torch.ones(3, requires_grad=True), *arguments), **settings)
    return sorted(set(run.breaks.cause))


@pytest.mark.parametrize("cause", CASES)
def test_the_edit_removes_the_break(cause):
    assert [causes(fn) for fn in CASES[cause]] == [[cause], []]


def test_a_script_module_is_cured_by_the_module_itself():
    layers = torch.jit.script(LINEAR), LINEAR
    assert [causes(lambda x, layer: layer(x), layer) for layer in layers] == [["torchscript"], []]


def test_an_iterator_from_outside_is_cured_by_a_list():
    def scaled(x, keys):
        for key in keys:
            x = x * len(key)
        return x

    assert [causes(scaled, keys) for keys in (iter({"a": 1}), ["a"])] == [["iterator"], []]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="a comprehension has no frame of its own")
def test_a_comprehension_goes_with_the_break_that_makes_its_function_eager():
    def scaled(x, breaks, keys):
        with contextlib.suppress(KeyError):
            if breaks:
                torch._dynamo.graph_break()
            return [x * len(key) for key in keys]

    assert [causes(scaled, each, ["a"]) for each in (True, False)] == [["comprehension", "explicit"], []]


def test_an_operator_without_a_fake_kernel_is_named_and_cured_by_one():
    with torch.library._scoped_library("workbench_causes", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x * 2, "CPU")
        call = torch.ops.workbench_causes.twice
        run = captured(lambda x: call(x), (torch.ones(2),))
        assert run.breaks[["cause", "subject"]].to_numpy().tolist() == [
            ["no-fake-kernel", "workbench_causes.twice"]
        ]
        torch.library.register_fake("workbench_causes::twice", lambda x: torch.empty_like(x), lib=library)
        assert captured(lambda x: call(x), (torch.ones(2),)).breaks.empty


def test_a_backend_that_dynamo_goes_on_without_is_cured_by_another():
    def fills(row):
        x = torch.zeros(2, 3)
        x[torch.arange(2) > 0] = row
        return x

    assert [causes(fills, backend=name) for name in ("aot_eager", "eager")] == [["backend-fallback"], []]


def test_every_title_is_one_that_torch_gives():
    registry = json.loads((Path(torch._dynamo.__file__).parent / "graph_break_registry.json").read_text())
    known = [version["Gb_type"] for versions in registry.values() for version in versions]
    titles = {title for cause in break_causes.CAUSES.values() for title in cause.titles}
    unknown = {title for title in titles if not any(each.startswith(title) for each in known)}
    # One is the message of an error, and the other is from older releases, whose logs can be imported.
    assert unknown <= {"Could not guard on data-dependent", "Logger not supported"} or (
        torch.__version__ < "2.13"
    )


def test_a_word_among_the_arguments_of_a_call_is_not_its_cause():
    text = break_text.read(
        "Graph Break Reason: Unsupported method call\n"
        "  Explanation: Dynamo does not know how to trace method `put` of class `SimpleQueue`\n\n"
        "  Developer debug context: call_method put [UserDefinedObjectVariable(DistributedDataParallel)]\n"
    )
    assert (break_causes.cause_of(str(text), []), text.subject()) == ("untraceable", "SimpleQueue.put")


def test_the_function_that_cant_be_traced_is_named():
    run = captured(lambda x: x * time.process_time(), (torch.ones(2),))
    assert "(`time.process_time`)" in finding(run, "graph-break").message


def test_an_unknown_cause_is_called_so_and_quotes_torch():
    run = captured(lambda x: x * hash(x + 1), (torch.ones(2),))
    (row,) = run.breaks.itertuples()
    message = finding(run, "graph-break").message
    assert row.cause == "other" and "doesn't know" in message
    assert row.reason in message and row.detail.rstrip(".") in message


def test_the_rest_of_a_function_after_an_lstm_is_eager_until_the_call_is_set_apart():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = LSTM

        def forward(self, x):
            hidden = x.relu() * 2
            hidden, _ = self.rnn(hidden)
            return hidden.tanh()

    class Cured(Tagger):
        @torch.compiler.disable
        def recur(self, x):
            return self.rnn(x)

        def forward(self, x):
            hidden, _ = self.recur(x.relu())
            return hidden.tanh()

    run, cured = (captured(model, (torch.ones(2, 3),)) for model in (Tagger(), Cured()))
    assert (len(run.graphs), run.breaks.skipped.tolist()) == (1, ["the rest of Tagger.forward"])
    assert "the rest of Tagger.forward runs eagerly" in finding(run, "graph-break").message
    assert len(cured.graphs) == 2 and cured.breaks.skipped.isna().all()


def test_a_break_in_a_checkpoint_leaves_all_of_it_eager():
    def step(x):
        return checkpoint(lambda x: x.sin() * x.sum().item(), x, use_reentrant=False)

    run = captured(step, (torch.ones(2, requires_grad=True),))
    assert run.graphs.empty
    assert (
        "inside a checkpoint, so the checkpointed function runs eagerly"
        in finding(run, "graph-break").message
    )


def test_a_skipped_decorator_is_not_taken_for_the_function_that_it_wraps():
    def guarded(fn):
        def wrapper(*args, **kwargs):
            with contextlib.suppress(KeyError):
                return fn(*args, **kwargs)

        return wrapper

    def inner(x):
        return x.sin() * x.sum().item()

    run = captured(guarded(inner), (torch.ones(2),))
    assert not run.graphs.empty
    assert run.breaks.skipped.tolist() == ["a decorator of inner"]


def test_the_body_of_a_loop_is_compiled_as_a_function_of_its_own():
    def body(x):
        return x.sin() * x.sum().item()

    def inline(x):
        for _ in range(2):
            x = x.sin() * x.sum().item()
        return x

    def calling(x):
        for _ in range(2):
            x = body(x)
        return x

    run = captured(inline, (torch.ones(2),))
    assert run.graphs.empty and "move the loop's body into a function" in finding(run, "graph-break").fix
    assert not captured(calling, (torch.ones(2),)).graphs.empty


def test_the_share_of_the_time_that_runs_eagerly(monkeypatch):
    now_us = [0]
    monkeypatch.setattr(break_timer, "perf_counter_ns", lambda: now_us[0] * 1000)

    @torch.compiler.disable
    def spend(time_us):
        now_us[0] += time_us

    @torch.library.custom_op("workbench_causes_test::slow", mutates_args=())
    def slow(x: torch.Tensor) -> torch.Tensor:
        now_us[0] += 70
        return x.clone()

    slow.register_fake(torch.empty_like)

    def looping(x):
        for _ in range(3):
            spend(10)
        return x

    compiled = torch.compile(lambda x: looping(slow(x)), backend="eager")
    with watched() as run:
        for _ in range(2):
            compiled(torch.ones(2))
            spend(5000)
    assert run.breaks.share.tolist() == [pytest.approx(0.3)]
    assert "That is 30% of the time" in finding(run, "graph-break").message
