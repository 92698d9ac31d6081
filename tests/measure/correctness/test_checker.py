import pytest
import torch
from torch import nn

from tests.models import Block, assert_all_ok, distorting, finding, profile, statuses
from workbench.measure.correctness.perturbation import PROBES, Perturbation
from workbench.state import tensor_store


def against(backend, fn, *args, **options):
    return profile(fn, *args, backends={"eager": None, "other": backend}, **options)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda o: o * 1.001, "differs from eager by up to"),
        (lambda o: o.double(), "is torch.float64, not torch.float32"),
        (lambda o: o.unsqueeze(0), "has shape [1, 3, 8], not [3, 8]"),
        (lambda o: o.index_fill(0, torch.tensor([1]), torch.nan), "NaN"),
    ],
)
def test_wrong_values_get_no_verdict_and_a_finding(change, words):
    with torch.no_grad():
        run = against(distorting(change), Block(), torch.randn(3, 8))
    assert (statuses(run, "eager"), statuses(run, "other")) == ({"ok"}, {"mismatch"})
    for table in (run.timings, run.totals):
        assert words in table.error[1]
        assert table[["ratio", "verdict"]].iloc[1].isna().all()
    assert "g0.s0" in finding(run, "backend-mismatch").message
    assert "No verdict" in run.meta["headline"]


def test_max_error_is_the_largest_absolute_difference():
    run = against(distorting(lambda o: o + torch.tensor([0, 0.25])), lambda x: x * 2, torch.ones(2))
    assert run.timings.max_error.tolist() == [0, 0.25]


def test_a_wrong_gradient_marks_the_backward_row_and_is_named():
    doubled_gradient = distorting(lambda o: 2 * o - o.detach())
    run = against(doubled_gradient, Block(), torch.randn(3, 8))
    assert run.timings[run.timings.backend == "other"].status.tolist() == ["ok", "mismatch"]
    assert "the gradient of linear.weight" in run.timings.error[3]
    assert "the gradient of linear.weight" in run.totals.error[1]


def test_a_wrong_write_to_an_input_is_caught():
    def twice(gm, example_inputs):
        return lambda x: (gm(x), x.add_(1))[0]

    x = torch.zeros(3)
    assert statuses(against(twice, lambda x: x.add_(1).sum() * 0, x), "other") == {"mismatch"}
    assert not x.any()


def test_a_backend_that_writes_to_what_eager_only_reads_is_caught_and_does_no_harm():
    def careless(gm, example_inputs):
        return lambda x: [x.mul_(2)]

    x = torch.ones(3)
    run = profile(lambda x: x * 2, x, backends={"eager": None, "careless": careless, "after": "aot_eager"})
    assert (statuses(run, "careless"), statuses(run, "after")) == ({"mismatch"}, {"ok"})
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("dtype", "factor", "status"),
    [
        (torch.float64, 1 + 1e-6, "mismatch"),
        (torch.float32, 1 + 1e-6, "ok"),
        (torch.float32, 1.01, "mismatch"),
        (torch.bfloat16, 1.01, "ok"),
        (torch.bfloat16, 1.2, "mismatch"),
    ],
)
def test_the_tolerance_fits_the_dtype(dtype, factor, status):
    run = against(distorting(lambda o: o * factor), torch.sin, torch.randn(64, dtype=dtype), end_to_end=False)
    assert statuses(run, "other") == {status}


@pytest.mark.parametrize(
    ("tolerances", "status"),
    [({"rtol": 0.02}, "ok"), ({"atol": 0.02}, "ok"), ({"rtol": 0, "atol": 0.001}, "mismatch")],
)
def test_the_users_tolerances_apply(tolerances, status):
    run = against(distorting(lambda o: o * 1.01), torch.sin, torch.randn(64), end_to_end=False, **tolerances)
    assert statuses(run, "other") == {status}


def test_a_mask_value_does_not_loosen_the_check_of_its_neighbours():
    def masked(x):
        return x.masked_fill(x < 0, torch.finfo(x.dtype).min)

    assert statuses(against(distorting(lambda o: o + 0.5), masked, torch.randn(64)), "other") == {"mismatch"}


def test_a_gradient_that_is_zero_except_for_rounding_is_not_a_mismatch():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    run = profile(model, torch.randn(64, 16), backends=("eager", "aot_eager_decomp_partition"))
    assert_all_ok(run)
    assert run.totals.check[1] == "rounding"


def test_nan_infinity_and_unusual_tensors_that_agree_are_fine():
    def unusual(x):
        return x.log(), x / 0, x > 0, x.argmax(), torch.complex(x, x), x[:0], x[0].expand(3)

    assert_all_ok(profile(unusual, torch.tensor([-1.0, 0.0, 2.0])))


def test_sparse_gradients_are_compared():
    run = against(
        distorting(lambda o: 2 * o - o.detach()), nn.Embedding(5, 3, sparse=True), torch.tensor([1, 1, 4])
    )
    assert run.totals.status.tolist() == ["ok", "mismatch"]


def test_results_that_eager_does_not_repeat_are_reported_as_unchecked():
    batches = iter(torch.randn(500, 4))
    next_batch = torch.compiler.disable(lambda: next(batches).clone())
    run = profile(lambda: next_batch().sin())
    assert run.totals[["status", "check"]].iloc[1].tolist() == ["ok", "partial"]
    assert finding(run, "not-repeatable").severity == "warning"


def test_one_wrong_element_is_found_in_results_that_are_kept_on_disk(monkeypatch):
    monkeypatch.setattr(tensor_store.TensorStore, "has_memory_for", lambda self, size_bytes: False)
    monkeypatch.setattr(tensor_store, "_CHUNK_BYTES", 64)
    last_one_off = distorting(lambda o: o + (torch.arange(101) == 100))
    backends = {"eager": None, "right": "aot_eager", "wrong": last_one_off}
    run = profile(lambda x: x.mul_(2) + 1, torch.arange(101.0), backends=backends)
    assert (statuses(run, "right"), statuses(run, "wrong")) == ({"ok"}, {"mismatch"})
    assert run.totals.max_error.tolist() == [0, 0, 1]


def with_relus_later_by(shift):
    def compile(gm, example_inputs):
        for node in gm.graph.find_nodes(op="call_method", target="relu"):
            with gm.graph.inserting_before(node):
                node.update_arg(0, gm.graph.call_function(torch.sub, (node.args[0], shift)))
        gm.recompile()
        return gm

    return compile


@pytest.mark.parametrize(
    ("column", "distance", "status"), [*((column, 2e-7, "ok") for column in range(4)), (0, 2e-4, "mismatch")]
)
def test_rounding_across_zero_before_a_relu_is_not_a_mismatch(column, distance, status):
    torch.manual_seed(0)
    linear, x = nn.Linear(8, 4), torch.randn(3, 8) * 10
    with torch.no_grad():
        x[0] /= 10
        linear.bias[column] -= linear(x)[0, column] - distance
        assert 0 < linear(x)[0, column] < 2 * distance

    run = against(with_relus_later_by(2 * distance), lambda x: linear(x).relu(), x, end_to_end=False)

    backward = run.timings.query("backend == 'other' and phase == 'backward'").iloc[0]
    assert (backward.status, backward.check) == (status, "rounding" if status == "ok" else "elementwise")
    assert backward.max_error > 1e-3


def test_a_long_sum_that_is_added_up_in_order_is_not_a_mismatch():
    def in_order(gm, example_inputs):
        return lambda x: [torch.from_numpy(x.numpy().cumsum(0)[-1])]

    run = against(in_order, lambda x: x.sum(0), torch.rand(300).expand(4096, 300), end_to_end=False)
    assert run.timings.relative_error[1] > 2e-5
    assert run.timings[["status", "check"]].iloc[1].tolist() == ["ok", "rounding"]


@pytest.mark.parametrize("probe", PROBES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "use",
    [
        lambda x: torch.nn.functional.binary_cross_entropy(x.sigmoid(), torch.ones_like(x)),
        lambda x: torch.nn.functional.binary_cross_entropy(x.sigmoid() * 0.3 + 0.7, x.sigmoid()),
        lambda x: torch.bernoulli(x.tanh().abs()),
        lambda x: torch.multinomial(x.exp()[:, None] @ x.new_ones(1, 3).softmax(1), 1),
        lambda x: torch.ones(4).index_select(0, (x.sigmoid().clamp(max=0.996) * 4).long()),
        lambda x: torch._assert_async(x.sin().sum() == x.sin().sum()),
    ],
    ids=["cross entropy", "mixture", "bernoulli", "multinomial", "index", "assert"],
)
def test_a_perturbed_run_trips_no_check_that_would_be_a_device_assert_on_a_gpu(use, dtype, probe):
    x = torch.linspace(-20, 20, 4001).to(dtype)
    use(x)
    with Perturbation(*probe):
        use(x)
        perturbed = x.sigmoid()
    assert not torch.equal(perturbed, x.sigmoid())
    assert 0 <= perturbed.min() <= perturbed.max() <= 1
