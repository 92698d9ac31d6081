"""A subgraph runs on the values, layout and state that it really had."""

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Spy, assert_all_ok, distorting, finding, profile, raising, statuses


def test_an_in_place_add_to_a_list_item_starts_from_the_same_values_in_every_round():
    def accumulate(tensors):
        tensors[1].add_(tensors[0])
        return tensors[1] * 2

    tensors = [torch.ones(4), torch.full((4,), 10.0)]
    spy = Spy(lambda *inputs: sorted(float(tensor[0]) for tensor in inputs))
    run = profile(accumulate, tensors, backends={"eager": None, "spy": spy, "aot": "aot_eager"})

    assert_all_ok(run)
    assert len(spy.seen) > 12
    assert all(seen == [1.0, 10.0] for seen in spy.seen)
    assert tensors[1].tolist() == [10.0] * 4
    assert tensors[1]._version == 0


def test_batch_norm_in_training_starts_from_the_same_statistics_and_leaves_them_alone():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    spy = Spy(lambda *inputs: [t.tolist() for t in inputs if not t.requires_grad and t.dim() < 2])
    run = profile(model, torch.randn(6, 4), backends={"eager": None, "spy": spy, "aot": "aot_eager"})

    assert_all_ok(run)
    assert all(seen == [0, [0.0] * 4, [1.0] * 4] for seen in spy.seen)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)


def test_an_embedding_is_looked_up_with_the_real_indices():
    table = nn.Embedding(5, 3)
    spy = Spy(lambda *inputs: [t.tolist() for t in inputs if t.dtype == torch.int64])
    ids = torch.tensor([1, 5, 3, 2, 4])
    run = profile(lambda ids: table(ids - 1), ids, backends={"eager": None, "spy": spy})

    assert_all_ok(run)
    assert all(seen == [[1, 5, 3, 2, 4]] for seen in spy.seen)


VIEWS = {
    "every third column": (lambda: torch.randn(4, 12)[:, 1::3], (12, 3), 1),
    "transposed": (lambda: torch.randn(4, 6).t(), (1, 6), 0),
    "expanded row": (lambda: torch.randn(1, 6).expand(5, 6), (0, 1), 0),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("entry", ["profile", "capture"])
def test_strides_and_offset_are_kept(view, entry):
    make, strides, offset = VIEWS[view]
    x, spy = make(), Spy(lambda x: (x.stride(), x.storage_offset(), x.tolist()))
    backends = {"eager": None, "spy": spy, "aot": "aot_eager"}
    if entry == "profile":
        run = profile(lambda x: x.sin() + 1, x, backends=backends)
    else:
        with wb.capture(backends=backends) as recording:
            torch.compile(lambda x: x.sin() + 1, backend="eager")(x)
        run = recording.run

    assert_all_ok(run)
    assert all(seen == (strides, offset, x.tolist()) for seen in spy.seen)


def test_a_view_that_crosses_a_cut_keeps_its_layout():
    spy = Spy(lambda x: (x.stride(), x.storage_offset()))
    run = profile(
        lambda x: (x * 2)[:, 1::3].sin(),
        torch.randn(4, 12),
        split=lambda node: "last" if node.target == "sin" else "first",
        backends={"spy": spy},
        only="last",
        end_to_end=False,
    )
    assert list(run.subgraphs.label) == ["first", "last"]
    assert set(spy.seen) == {((12, 3), 1)}


def by_batch(x):
    batch = x.shape[0]
    flat = x.cos().reshape(batch * 2, -1)
    return flat.sin().reshape(batch, -1), batch * 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_symbolic_sizes_work_as_inputs_and_outputs_and_each_size_is_shown(backend):
    compiled, spy = torch.compile(by_batch, backend="eager", dynamic=True), Spy()
    with wb.capture(
        backends={"eager": None, "spy": spy, "real": backend},
        split=lambda node: "late" if node.name in ("sin", "reshape_1", "mul_1") else "early",
    ) as recording:
        results = [compiled(torch.ones(batch, 4)) for batch in (3, 7, 3)]
    run = recording.run

    assert_all_ok(run)
    assert [count for _, count in results] == [6, 14, 6]
    assert list(run.graphs.calls) == [3], "a guard on the batch size would have made a second graph"
    early = run.subgraphs[run.subgraphs.label == "early"]
    assert [(shapes.count("[3, 4]"), shapes.count("[7, 4]")) for shapes in early.shapes] == [(1, 0), (0, 1)]
    assert list(early.calls) == [2, 1]
    assert len(spy.graphs) == 3, "the graph and its two subgraphs are each compiled once, for both sizes"
    assert all(any(isinstance(value, torch.SymInt) for value in examples) for examples in spy.examples)
    assert run.code(early.subgraph.iloc[1], "real") != run.code(early.subgraph.iloc[1])


def test_a_backend_that_specialises_on_a_size_is_compiled_again_for_another():
    sizes = []

    def specialising(gm, example_inputs):
        sizes.append(size := int(next(v for v in example_inputs if isinstance(v, torch.SymInt))))
        return lambda *inputs: gm(*inputs) if inputs[0] == size else None

    compiled = torch.compile(lambda x: x.view(x.shape[0], 1) * 2, backend="eager", dynamic=True)
    with wb.capture(backends={"eager": None, "special": specialising}) as recording:
        compiled(torch.ones(3))
        compiled(torch.ones(7))

    assert_all_ok(recording.run)
    assert sizes == [7, 3]  # the costlier first


def test_python_floats_replay_under_dynamic_shapes():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Dropout(0.25))
    assert_all_ok(profile(lambda x, scale: model(x) * scale, torch.randn(3, 4), 0.5, dynamic=True))


class TwoLayers(nn.Module):
    def __init__(self, autocast):
        super().__init__()
        self.first, self.second, self.autocast = nn.Linear(8, 8), nn.Linear(8, 4), autocast

    def forward(self, x):
        if not self.autocast:
            return self.second(self.first(x))
        with torch.autocast("cpu", torch.bfloat16):
            return self.second(self.first(x))


@pytest.mark.parametrize("inside", [True, False], ids=["inside the model", "around the call"])
def test_each_subgraph_runs_in_its_autocast_dtype_and_as_one_unit(inside):
    dtypes = []

    def watching(gm, example_inputs):
        assert not any(node.op == "call_module" for node in gm.graph.nodes)
        return lambda *inputs: [dtypes.append(output.dtype) or output for output in gm(*inputs)]

    backends = {"eager": None, "watching": watching, "aot": "aot_eager"}
    with torch.autocast("cpu", torch.bfloat16, enabled=not inside):
        run = profile(TwoLayers(inside), torch.randn(3, 8), split="module", backends=backends)
        assert torch.is_autocast_enabled("cpu") != inside

    assert_all_ok(run)
    assert list(run.subgraphs.label) == ["first", "second"]
    assert list(run.subgraphs.shapes) == ["float32[3, 8]", "bfloat16[3, 8]"]
    assert set(dtypes) == {torch.bfloat16}


def test_autocast_around_a_captured_call_is_in_force_at_the_replay():
    spy = Spy(lambda *inputs: (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")))
    with wb.capture(backends={"spy": spy}, split="module") as recording, torch.autocast("cpu", torch.float16):
        TwoLayers(autocast=False)(torch.randn(3, 8))

    assert set(spy.seen) == {(True, torch.float16)}
    assert set(recording.run.subgraphs.ambient) == {"grad, autocast cpu float16"}
    assert not torch.is_autocast_enabled("cpu")


def test_autocast_and_grad_mode_are_restored_after_an_error_inside_a_region():
    def failing_midway(gm, example_inputs):
        def run(*inputs):
            torch.amp.autocast_mode._enter_autocast("cpu", torch.float16, True, None)
            torch.set_grad_enabled(False)
            raise RuntimeError("midway")

        return run

    backends = {"eager": None, "failing": failing_midway, "aot": "aot_eager"}
    run = profile(TwoLayers(autocast=True), torch.randn(3, 8), split="module", backends=backends)

    assert (statuses(run, "failing"), statuses(run, "aot")) == ({"failed"}, {"ok"})
    assert (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")) == (False, torch.bfloat16)
    assert torch.is_grad_enabled()
    assert (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()) == (1, 0)


def test_each_backward_of_a_compiled_linear_and_layer_norm_has_a_fresh_forward():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    run = profile(model, torch.randn(4, 8), backends=("eager", "inductor"), end_to_end=False)

    assert_all_ok(run)
    assert list(run.timings.phase) == ["forward", "backward"] * 2

    calls = []

    def counting_inductor(gm, example_inputs):
        compiled = torch._dynamo.lookup_backend("inductor")(gm, example_inputs)

        def call(*inputs):
            (output,) = compiled(*inputs)
            calls.append("forward")
            output.register_hook(lambda gradient: calls.append("backward"))
            return (output,)

        return call

    assert_all_ok(
        profile(model, torch.randn(4, 8), backends={"counting": counting_inductor}, end_to_end=False)
    )
    assert len(calls) >= 20
    assert calls == ["forward", "backward"] * (len(calls) // 2)


def dropout_model():
    return nn.Sequential(nn.Linear(32, 64), nn.Dropout(0.5), nn.Linear(64, 32))


def test_dropout_under_inductor_is_recognised_as_randomness():
    run = profile(dropout_model(), torch.randn(64, 32), backends=("eager", "inductor"))

    assert_all_ok(run)
    assert run.totals.check.tolist() == ["reference", "statistical"]
    assert "inductor" in finding(run, "randomness").message


@pytest.mark.parametrize(("scale", "status"), [(1, "ok"), (1.1, "mismatch")])
def test_a_large_random_result_in_bfloat16_is_compared_in_distribution(scale, status):
    def step(x):
        return nn.functional.dropout(x.sin(), 0.1)

    backends = {"eager": None, "other": with_other_random_numbers(distorting(lambda y: y * scale))}
    run = profile(step, torch.randn(256, 256, dtype=torch.bfloat16), backends=backends)
    assert run.totals.status.tolist() == ["ok", status]


def with_other_random_numbers(backend):
    def compile(gm, example_inputs):
        compiled = backend(gm, example_inputs)
        return lambda *inputs: (torch.rand(7), compiled(*inputs))[1]

    return compile


def without_dropout(gm, example_inputs):
    for node in gm.graph.find_nodes(op="call_function", target=nn.functional.dropout):
        node.update_arg(1, 0.0)
    gm.recompile()
    return gm


@pytest.mark.parametrize(
    ("backend", "status"),
    [
        (with_other_random_numbers(distorting(lambda o: o)), "ok"),
        (with_other_random_numbers(distorting(lambda o: o * 1.2)), "mismatch"),
        (with_other_random_numbers(distorting(lambda o: o + 0.1)), "mismatch"),
        (with_other_random_numbers(distorting(lambda o: o.flip(0))), "mismatch"),
        (distorting(lambda o: o * 1.002), "mismatch"),
        (without_dropout, "mismatch"),
    ],
    ids=["right", "scaled", "shifted", "reordered", "slightly off with eager's numbers", "dropout left out"],
)
def test_a_wrong_backend_is_caught_despite_dropout(backend, status):
    run = profile(dropout_model(), torch.randn(64, 32), backends={"eager": None, "other": backend})
    assert statuses(run, "other") == {status}


def test_inputs_that_share_memory_still_do_so():
    def through_an_alias(base, view):
        view.add_(1)
        return base * 2

    base = torch.zeros(2, 3)
    spy = Spy(lambda *inputs: len({t.untyped_storage().data_ptr() for t in inputs}))
    run = profile(through_an_alias, base, base[1], backends={"eager": None, "spy": spy, "aot": "aot_eager"})

    assert_all_ok(run)
    assert set(spy.seen) == {1}
    assert not base.any()


def test_a_subgraph_may_write_to_an_input_that_needs_gradients():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    run = profile(model, torch.randn(3, 4), split="module")
    assert_all_ok(run)
    assert len(run.subgraphs) == 3


def test_backward_starts_only_from_the_outputs_that_had_a_gradient():
    def loss_and_logits(x):
        logits = x * 3
        return {"loss": logits.square().sum(), "logits": logits, "cache": x.exp()}

    seeded = set()

    def watching(gm, example_inputs):
        def run(*inputs):
            outputs = [output.clone() for output in gm(*inputs)]
            for output in outputs:
                output.register_hook(lambda gradient: seeded.add(tuple(gradient.shape)))
            return outputs

        return run

    x = torch.randn(5, requires_grad=True)
    assert_all_ok(profile(loss_and_logits, x, backends={"watching": watching}, end_to_end=False))
    assert seeded == {()}


def test_a_subgraph_that_no_gradient_reaches_has_no_backward_row():
    def with_a_metric(x):
        return {"loss": x.square().sum(), "metric": x.exp()}

    run = profile(with_a_metric, torch.randn(5, requires_grad=True), split=lambda node: node.target == "exp")
    phases = run.timings[run.timings.backend == "eager"].groupby("subgraph").phase.agg(list)
    assert list(phases) == [["forward", "backward"], ["forward"]]
    assert list(run.subgraphs.backward_calls) == [1, 0]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_mode_is_replayed(mode):
    spy = Spy(lambda *inputs: (torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    with wb.capture(backends={"eager": None, "spy": spy, "aot": "aot_eager"}) as recording, mode():
        model(torch.randn(3, 4))

    assert_all_ok(recording.run)
    assert set(spy.seen) == {(False, mode is torch.inference_mode)}


def test_a_backend_gets_a_graph_of_its_own():
    def vandal(gm, example_inputs):
        for node in gm.graph.find_nodes(op="call_method", target="sin"):
            node.target = "cos"
        gm.recompile()
        return gm

    backends = {"eager": None, "vandal": vandal, "after": "aot_eager", "broken": raising(ValueError())}
    run = profile(lambda x: x.sin(), torch.randn(4), backends=backends)
    assert (statuses(run, "vandal"), statuses(run, "after")) == ({"mismatch"}, {"ok"})
    assert ".cos()" in run.code("g0.s0", "vandal")
    assert ".sin()" in run.code("g0.s0")


def test_a_weight_whose_data_is_set_in_forward_gets_its_gradient_from_before_and_after():
    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            before = x @ self.layer.weight.clone()
            return before + self.layer.to(torch.float32)(x)

    assert_all_ok(profile(Router(), torch.randn(2, 3), backends=("eager", "aot_eager")))
