"""Recompiles: the finding says what changed, and the fix that it suggests works."""

import contextlib
import enum
import re

import pytest
import torch
from torch import nn, ones

import workbench as wb
from tests.dynamo.helpers import captured, passing_on, watched
from tests.models import Spy, broken, finding, line_of, profile
from workbench.compat.dynamo import routing
from workbench.diagnostics import guard_text


def double(x):
    return x * 2


def product(x, y):
    return x * y


def apply(x, fn):
    return fn(x)


def total(items):
    return sum(items)


def changes(run):
    return run.recompiles[["cause", "argument", "old", "new"]].fillna("").to_numpy().tolist()


SHARED = ones(2)


@pytest.mark.parametrize(
    ("fn", "calls", "change", "advice", "cured"),
    [
        (
            double,
            [(ones(2, 3),), (ones(2, 3, 4),)],
            ["dimensions", "x", "[2, 3]", "[2, 3, 4]"],
            "reshape(-1).detach()",
            lambda x: (x.reshape(-1).detach(),),
        ),
        (
            double,
            [(ones(2),), (ones(2).double(),)],
            ["dtype", "x", "float32", "float64"],
            "Cast `x`",
            lambda x: (x.float(),),
        ),
        (
            double,
            [(ones(2, 3),), (ones(3, 2).t().detach(),)],
            ["strides", "x", "[3, 1]", "[1, 2]"],
            "contiguous()",
            lambda x: (x.contiguous(),),
        ),
        (
            double,
            [(ones(2),), (ones(2, requires_grad=True),)],
            ["requires-grad", "x", "False", "True"],
            "detach()",
            lambda x: (x.detach(),),
        ),
        (
            double,
            [(ones(4),), (ones(1),)],
            ["size-one", "x", "[4]", "[1]"],
            "pad it",
            lambda x: (nn.functional.pad(x, (0, 4 - len(x))),),
        ),
        (
            product,
            [(SHARED, SHARED), (SHARED, ones(2))],
            ["aliasing", "x", "", ""],
            "clone()",
            lambda x, y: (x, y.clone()),
        ),
        (
            total,
            [([ones(2)],), ([ones(2), ones(2)],)],
            ["length", "items", "list of 1", "list of 2"],
            "length of `items` fixed",
            lambda items: ([*items, torch.zeros(2)][:2],),
        ),
        (
            product,
            [(ones(2), ones(())), (ones(2), 2)],
            ["type", "y", "Tensor", "2"],
            "same type",
            lambda x, y: (x, torch.as_tensor(y).float()),
        ),
        (
            apply,
            [(ones(2), torch.sin), (ones(2), torch.cos)],
            ["identity", "fn", "sin", "cos"],
            "Create `fn` once",
            lambda x, fn: (x, torch.sin),
        ),
    ],
    ids=lambda value: value[0] if isinstance(value, list) and isinstance(value[0], str) else "",
)
def test_a_recompile_has_its_cause_its_values_and_a_cure_that_works(fn, calls, change, advice, cured):
    run = captured(fn, *calls, dynamic=True)
    assert changes(run) == [change]
    assert advice in finding(run, "recompile").fix
    assert captured(fn, *(cured(*call) for call in calls), dynamic=True).recompiles.empty


def test_new_shapes_are_cured_by_dynamic_or_by_the_marks_that_the_finding_spells_out():
    def calls():
        return [(ones(4, size), ones(size)) for size in (2, 3, 5)]

    run = captured(product, *calls(), dynamic=False)
    assert changes(run) == [["shape", "x", "[4, 2]", "[4, 3]"], ["shape", "x", "[4, 3]", "[4, 5]"]]
    assert run.recompiles.guard[0] == "tensor 'x' size mismatch at index 1. expected 2, actual 3"
    assert set(run.recompiles.line) == {line_of(captured, "compiled(*arguments)")}
    found = finding(run, "recompile")
    assert "product recompiled 2 times" in found.message
    assert "dynamic=True" in found.fix
    assert captured(product, *calls(), dynamic=True).recompiles.empty

    marked = calls()
    for mark in re.findall("`(.*?)`", found.fix):
        eval(mark, {"torch": torch}, dict(zip("xy", marked[0], strict=True)))
    assert captured(product, *marked, dynamic=False).recompiles.empty


def test_a_changing_number_is_cured_by_a_tensor():
    run = captured(product, *[(ones(2), rate) for rate in (0.5, 0.25)], dynamic=False)
    assert changes(run) == [["python-value", "y", "0.5", "0.25"]]
    assert "`y` as a tensor" in finding(run, "recompile").fix
    tensors = [(ones(2), torch.tensor(rate)) for rate in (0.5, 0.25)]
    assert captured(product, *tensors, dynamic=False).recompiles.empty


@pytest.mark.parametrize(
    ("start", "expected"), [(0, [["python-value", "self.steps", "0", "1"]]), (ones(()), [])]
)
def test_a_counter_on_a_module_is_cured_by_a_tensor(start, expected):
    class Counting(nn.Module):
        steps = None

        def forward(self, x):
            self.steps += 1
            return x * self.steps

    model = Counting()
    model.steps = start
    assert changes(captured(model, (ones(2),), (ones(2),))) == expected


@pytest.mark.parametrize(("rate", "recompiles"), [(0.5, True), (torch.tensor(0.5), False)])
def test_a_scheduled_learning_rate_is_cured_by_a_tensor(rate, recompiles):
    parameter = nn.Parameter(ones(2))
    parameter.grad = ones(2)
    optimizer = torch.optim.Adagrad([parameter], lr=rate)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    schedule = torch.compiler.disable(scheduler.step)

    run = captured(lambda: (optimizer.step(), schedule()), (), (), dynamic=False)
    assert run.findings.fix.str.contains("lr=torch.tensor").any() == recompiles
    assert run.recompiles.empty != recompiles
    assert set(run.breaks.cause) <= {"optimizer", "disabled"}


@pytest.mark.skipif(not routing._HAS_REGIONS, reason="this release of torch never traces such code again")
def test_a_function_that_reached_the_limit_before_the_capture_is_pointed_out():
    compiled = torch.compile(lambda x, option: x * len(option), backend="eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for option in "abc":
            compiled(torch.ones(2), option)
        with wb.capture(backends=()) as recording:
            compiled(torch.ones(2), "d")
    found = finding(recording.run, "recompiled-before")
    assert found.severity == "warning" and "compiled 2 times" in found.message


def test_dynamic_is_not_prescribed_where_it_is_set():
    compiled = torch.compile(lambda x: x * 2, backend="eager", dynamic=True)
    with wb.capture(backends=()) as recording:
        for size in (3, 5):
            torch._dynamo.mark_static(x := torch.ones(size), 0)
            compiled(x)
    assert finding(recording.run, "recompile").fix.startswith("dynamic=True is set")


def test_recompiles_of_torchs_layers_after_a_break_in_a_hook_are_reported():
    layers = [nn.Linear(2, size, bias=False) for size in (3, 4)]
    for layer in layers:
        layer.register_forward_pre_hook(torch.compiler.disable(lambda *_: None))

    run = captured(lambda x: [layer(x) for layer in layers], (ones(2),))
    if run.graphs.empty:
        pytest.skip("this release of torch leaves such layers uncompiled")
    assert changes(run) == [["shape", "self.weight", "[3, 2]", "[4, 2]"]]


def test_views_of_different_tensors_are_cured_by_detaching():
    views = [ones(shape).reshape(-1) for shape in ((2, 3), (2, 3, 4), (7,))]
    run = captured(double, *zip(views), dynamic=True)
    assert set(run.recompiles.cause) == {"view"}
    assert "detach()" in finding(run, "recompile").fix
    assert captured(double, *[(view.detach(),) for view in views], dynamic=True).recompiles.empty


def test_the_shapes_of_parameters_need_a_setting_of_their_own():
    calls = [(nn.Parameter(ones(size)),) for size in (2, 3)]
    fix = finding(captured(double, *calls, dynamic=True), "recompile").fix
    assert "force_parameter_static_shapes = False" in fix
    with torch._dynamo.config.patch(force_parameter_static_shapes=False):
        assert captured(double, *calls, dynamic=True).recompiles.empty


def test_a_condition_on_a_dynamic_size_is_not_answered_with_dynamic():
    def limited(x):
        return x * 2 if len(x) > 4 else x + 2

    run = captured(limited, (ones(6),), (ones(3),), dynamic=True)
    assert changes(run) == [["size-condition", "x", "[6]", "[3]"]]
    assert "dynamic=True" not in finding(run, "recompile").fix
    assert captured(limited, (ones(6),), (ones(5),), dynamic=True).recompiles.empty


def test_a_size_that_passes_an_upper_bound_is_not_taken_for_a_size_of_one():
    def limited(x):
        return x * 2 if len(x) >= 8 else x + 2

    run = captured(limited, (ones(6),), (ones(8),), dynamic=True)
    assert changes(run) == [["size-condition", "x", "[6]", "[8]"]]


def test_sizes_that_were_equal_by_chance_are_cured_by_marks():
    calls = [(ones(3, 3),), (ones(3, 4),)]
    run = captured(double, *calls, dynamic=True)
    assert changes(run) == [["equal-sizes", "x", "[3, 3]", "[3, 4]"]]
    assert "mark_dynamic" in finding(run, "recompile").fix
    torch._dynamo.mark_dynamic(calls[0][0], [0, 1])
    assert captured(double, *calls, dynamic=True).recompiles.empty


@pytest.mark.parametrize(
    ("mode", "cause"), [(torch.inference_mode, "grad-mode"), (lambda: torch.autocast("cpu"), "autocast")]
)
def test_a_warm_up_in_another_mode_is_cured_by_one_in_the_same(mode, cause):
    compiled, x = torch.compile(double, backend="eager"), ones(2)

    def causes(warm_up_mode):
        with watched() as tables:
            for each in (warm_up_mode, mode):
                with each():
                    compiled(x)
        return tables.recompiles.cause.tolist()

    assert (causes(contextlib.nullcontext), causes(mode)) == ([cause], [])


def test_a_new_backend_for_each_call_is_cured_by_compiling_once():
    def causes(backends):
        with watched() as tables:
            for backend in backends:
                torch.compile(double, backend=backend)(ones(2))
        return tables.recompiles.cause.tolist()

    assert (causes([Spy(), Spy()]), causes([Spy()] * 2)) == (["backend"], [])


def test_an_enum_is_a_value_and_not_an_object():
    kinds = enum.Enum("Kind", "A B")
    run = captured(lambda x, kind: x + (kind is kinds.A), (ones(2), kinds.A), (ones(2), kinds.B))
    assert changes(run) == [["python-value", "kind", "Kind.A", "Kind.B"]]


def test_the_cause_is_what_differs_from_the_most_similar_compile():
    compiled = torch.compile(double, backend="eager", dynamic=False)
    with watched() as run:
        compiled(ones(2))
        with torch.no_grad():
            compiled(ones(2))
        compiled(ones(3))
    assert changes(run) == [
        ["grad-mode", "", "gradients on", "no_grad"],
        ["shape", "x", "[2]", "[3]"],
    ]


def test_recompiles_after_a_break_go_with_the_one_that_caused_them():
    run = captured(broken, (ones(2),), (ones(3),))
    assert run.recompiles.argument.tolist() == ["x", "y"]
    assert "1 more recompile after its graph breaks" in finding(run, "recompile").message
    assert "mark_dynamic(x, 0)" in finding(run, "recompile").fix


def test_torchs_own_layers_recompile_under_their_own_names_and_not_as_each_other():
    first, second = nn.Sequential(nn.Dropout()), nn.ReLU()
    with watched() as run:
        first(ones(2))
        second(ones(3))
        first.eval()(ones(2))
        second(ones(3, 2))
    assert run.recompiles.function.tolist() == ["Sequential.forward", "ReLU.forward"]
    assert changes(run) == [
        ["training-mode", "self[0].training", "True", "False"],
        ["dimensions", "input", "[3]", "[3, 2]"],
    ]


def test_a_decorated_function_and_its_arguments_go_by_their_own_names():
    first, second = (torch.compile(passing_on(fn), backend="eager") for fn in (double, product))
    with watched() as run:
        first(ones(2))
        second(ones(2), ones(2))
        first(ones(3))
    assert run.recompiles.function.tolist() == ["product", "double"]
    assert changes(run) == [
        ["shared-wrapper", "", "double", "product"],
        ["shape", "x", "[2]", "[3]"],
    ]
    assert captured(lambda x: second(first(x), x), (ones(2),)).recompiles.empty


def test_one_decorator_twice_on_a_function_is_reported_as_a_shared_wrapper():
    def interrupted(x):
        for _ in range(2):
            torch._dynamo.graph_break()
        return x * 2

    run = captured(passing_on(passing_on(interrupted)), (ones(2),))
    assert changes(run) == [["shared-wrapper", "", "", ""]]


def test_a_growing_cache_is_told_apart_from_the_change_to_one_token():
    class Decoder(nn.Module):
        cache = None

        def forward(self, x):
            self.cache = x + 1 if self.cache is None else torch.cat([self.cache, x])
            return self.cache.sum()

    run = captured(Decoder(), (ones(5),), (ones(1),), (ones(1),))
    assert changes(run)[1] == ["shape", "self.cache", "[5]", "[6]"]


def test_profile_sees_the_recompiles_within_one_step():
    compiled = torch.compile(double, dynamic=False)

    @torch.compiler.disable
    def each(tensors):
        return [compiled(tensor) for tensor in tensors]

    run = profile(lambda *tensors: each(tensors), ones(2), ones(3), backends=())
    assert changes(run) == [["shape", "x", "[2]", "[3]"]]
    assert "in Dynamo alone" in finding(run, "recompile").message


@pytest.mark.parametrize("fn", [double, nn.ReLU()], ids=["function", "layer"])
def test_the_limit_that_the_finding_names_is_the_least_that_suffices(fn):
    torch._dynamo.reset()  # torch's layers share one wrapper, and so its entries from other tests
    calls = [(ones(size),) for size in (2, 3, 4, 2, 5, 4)]
    with torch._dynamo.config.patch(recompile_limit=2):
        run = captured(fn, *calls, dynamic=False)
    (hit,) = run.recompiles[run.recompiles.limit_hit].itertuples()
    assert (hit.cause, hit.new, hit.eager_calls) == ("shape", "[4]", 3)
    assert "recompile_limit = 4 " in finding(run, "recompile-limit").fix

    with torch._dynamo.config.patch(recompile_limit=4):
        assert not captured(fn, *calls, dynamic=False).recompiles.limit_hit.any()


def test_a_limit_under_fullgraph_raises_and_is_stored():
    compiled = torch.compile(double, backend="eager", dynamic=False, fullgraph=True)
    with (
        torch._dynamo.config.patch(recompile_limit=1),
        pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit) as raised,
        wb.capture(backends=()) as recording,
    ):
        compiled(ones(2))
        compiled(ones(3))
    assert recording.run.recompiles[["limit_hit", "eager_calls"]].to_numpy().tolist() == [[True, 0]]
    found = finding(recording.run, "recompile-limit")
    assert found.severity == "error"
    assert f"{__file__}:{found.line}" in raised.value.__notes__[0]
    assert "dynamic=True" in raised.value.__notes__[0]


@pytest.mark.filterwarnings("ignore")
def test_a_library_that_compiles_for_each_shape_is_named_with_a_cure_for_its_user():
    optim = pytest.importorskip("torchao.optim")
    parameters = [nn.Parameter(ones(size)) for size in (2, 3)]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    optimizer = optim.AdamW8bit(parameters)

    with torch.compiler.set_stance(force_backend="eager"), wb.capture(backends=()) as recording:
        optimizer.step()
    found = finding(recording.run, "recompile")
    assert recording.run.recompiles[["function", "library", "file"]].to_numpy().tolist() == [
        ["single_param_adam", "torchao", __file__]
    ]
    assert found.fix.startswith("torchao calls torch.compile itself")
    assert 'set_stance("force_eager")' in found.fix

    before = parameters[0].detach().clone()
    with wb.capture(backends=()) as recording, torch.compiler.set_stance("force_eager"):
        optimizer.step()
    assert recording.run.recompiles.empty
    assert (parameters[0] < before).all()


def test_a_guard_with_unknown_text_is_kept_as_it_is():
    guard = guard_text.read("3/1: ___brand_new(x, 'a # b')    # y = x  # model.py:3 in f\nUser stack trace:")
    assert (guard.compile_id, guard.text, guard.cause) == ("3/1", "___brand_new(x, 'a # b')", "other")
