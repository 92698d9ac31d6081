import copy
import tracemalloc
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import allocated_peak_bytes
from workbench.api import max_batch as max_batch_module
from workbench.api.max_batch import max_batch

MIB = 2**20


class Classifier(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(width, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10)
        )

    def forward(self, x, labels):
        return nn.functional.cross_entropy(self.layers(x), labels)


def rows(batch):
    return torch.randn(batch, 64), torch.randint(10, (batch,))


def real_peak_bytes(model, batch):
    """The peak of the second step of a plain training loop."""
    model, args = copy.deepcopy(model), rows(batch)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        loss = model(*args)
        loss.backward()
        optimizer.step()

    step()
    optimizer.zero_grad()
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    return allocated_peak_bytes(step) + sum(t.nbytes for t in (*args, *model.state_dict().values(), *state))


def sine_batch(make_args, limit, **options):
    """A step that holds its input and one result of the same size."""
    return max_batch(torch.sin, make_args, limit, **options)


@pytest.fixture
def estimates(monkeypatch):
    calls, original = [], max_batch_module.estimate_step
    monkeypatch.setattr(max_batch_module, "estimate_step", lambda *args: calls.append(1) or original(*args))
    return calls


def test_the_batch_fits_in_a_real_run_and_one_percent_more_doesnt(estimates, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Classifier()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    batch = max_batch(model, rows, "4MiB", optimizer=(optimizer := torch.optim.AdamW(model.parameters())))
    assert type(batch) is int and len(estimates) <= 5
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state) and not optimizer.state
    assert all(p.grad is None for p in model.parameters()) and not list(tmp_path.iterdir())
    assert real_peak_bytes(model, batch) <= 4 * MIB < real_peak_bytes(model, int(batch * 1.01))


def test_a_meta_model_on_a_gpu_gets_a_batch_that_this_machine_couldnt_hold():
    with torch.device("meta"):
        model = Classifier(width=2**16)

    def make_args(batch):
        return {"x": torch.randn(batch, 2**16, device="cuda"), "labels": torch.randint(10, (batch,)).cuda()}

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batch = max_batch(model, make_args, "800GiB", optimizer="adamw")
    peaks = [
        wb.estimate(
            model,
            (torch.empty(n, 2**16, device="meta"), torch.empty(n, dtype=torch.long, device="meta")),
            optimizer="adamw",
            device="cuda",
        ).totals.peak_bytes[0]
        for n in (batch, batch + 1)
    ]
    assert peaks[0] <= 800 * 2**30 < peaks[1]


def test_numpy_never_builds_a_large_batch_and_generators_are_left_as_they_were():
    numpys, torchs = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def make_args(batch):
        assert batch <= 2**12
        noise = torch.rand(batch, 1, generator=torchs)
        return torch.from_numpy(numpys.random((batch, 2**14), np.float32)) + noise

    assert sine_batch(make_args, "1024GiB") == 2**40 // (2 * 4 * 2**14)
    assert numpys.random() == np.random.default_rng(0).random() and not tracemalloc.is_tracing()
    assert torch.equal(torchs.get_state(), torch.Generator().manual_seed(0).get_state())


def test_make_args_may_read_the_values_of_its_tensors():
    def make_args(batch):
        x = torch.ones(batch, 2**20)
        return x / x.max().item()

    assert sine_batch(make_args, "800MiB") == 100


def test_a_slice_of_real_data_counts_by_its_rows_and_may_run_out():
    data = torch.randn(300, 256)
    assert sine_batch(lambda batch: data[:batch], 100 * 2048) == 100
    with pytest.warns(UserWarning, match="no more rows beyond a batch of 300"):
        assert sine_batch(lambda batch: data[:batch], "1GiB") == 300
    with pytest.warns(UserWarning, match="301 can't be estimated.*IndexError"):
        assert sine_batch(lambda batch: data[torch.arange(batch)], "1GiB") == 300


def test_memory_that_grows_with_the_square_of_the_batch_takes_few_estimates(estimates):
    assert max_batch(lambda x: x @ x.T, lambda batch: torch.ones(batch, 1), 4 * (5000**2 + 5000)) == 5000
    assert len(estimates) <= 6


def test_a_batch_of_one_may_be_the_answer_or_be_refused_with_the_figures():
    assert sine_batch(lambda batch: torch.ones(batch, 256), 3000) == 1
    with pytest.raises(wb.WorkbenchError, match=r"of 1 doesn't fit in 1.* KiB.* is 2.* KiB: .* of inputs"):
        sine_batch(lambda batch: torch.ones(batch, 256), "1KiB")
    with pytest.raises(wb.WorkbenchError, match=r"of 2 doesn't fit.*of optimizer state.*of 1 can't run"):
        max_batch(Classifier(), rows, "10KiB", optimizer="adamw")


@pytest.mark.parametrize(
    "make_args", [lambda batch: torch.ones(8, 4), lambda batch: torch.ones(batch, 4)[:1]]
)
def test_memory_that_doesnt_grow_is_an_error(make_args):
    with pytest.raises(wb.WorkbenchError, match="doesn't grow"):
        sine_batch(make_args, "1GiB")


def test_an_estimate_that_cant_be_trusted_gives_a_warning():
    def clipped(x):
        return x.sin() if x.max().item() > 1 else x.cos()

    with pytest.warns(UserWarning, match=r"value-unknown at .*test_max_batch\.py:\d+") as caught:
        max_batch(clipped, lambda batch: torch.ones(batch, 4), "1MiB")
    assert [warning.filename for warning in caught] == [__file__]


def test_bad_arguments_are_refused_and_the_users_own_error_comes_through():
    with pytest.raises(wb.WorkbenchError, match="make_args must be a function"):
        sine_batch(torch.ones(2), "1GiB")
    with pytest.raises(wb.WorkbenchError, match="make_args must return"):
        sine_batch(lambda batch: None, "1GiB")
    with pytest.raises(wb.WorkbenchError, match="memory_limit must be"):
        sine_batch(torch.ones, "plenty")
    with pytest.raises(ZeroDivisionError):
        sine_batch(lambda batch: batch // 0, "1GiB")
