import pytest
import torch

import workbench as wb
from tests.variants.test_benchmark import QUICK
from workbench.errors import OptionError

VARIANTS = {"twice": lambda x: x + x, "double": lambda x: x.mul(2.0)}


def needing_too_much_above(size):
    return lambda x: x + x if len(x) <= size else torch.empty(2**50)


def test_a_sweep_has_a_row_for_each_variant_at_each_combination():
    made = wb.benchmark(
        VARIANTS,
        lambda batch, length, dtype: (torch.ones(batch, length, dtype=dtype),),
        sweep={"batch": [64, 256], "length": range(32, 65, 32), "dtype": [torch.float64]},
        **QUICK,
    )
    rows = wb.load(made.id).sweep
    assert list(rows.columns) == ["batch", "length", "dtype", *made.totals.columns]
    points = [(batch, length, "float64") for batch in (64, 256) for length in (32, 64) for _ in VARIANTS]
    assert list(rows[["batch", "length", "dtype"]].itertuples(index=False, name=None)) == points
    elements = rows["batch"] * rows["length"]
    assert rows["peak_bytes"].tolist() == pytest.approx((2 * 8 * elements).tolist(), abs=64)
    assert rows["items_per_s"].tolist() == pytest.approx((elements / rows["step_us"] * 1e6).tolist())
    assert made.totals["step_us"].tolist() == rows["step_us"].tolist()[-2:]


def test_kwargs_and_the_items_of_a_step_can_follow_the_sweep():
    rows = wb.benchmark(
        {"a": lambda x: x + 1},
        kwargs=lambda side: {"x": torch.ones(side, side)},
        sweep={"side": [2, 3]},
        items_per_step=lambda side: side**2,
        **QUICK,
    ).sweep
    assert (rows["items_per_s"] * rows["step_us"] / 1e6).tolist() == pytest.approx([4, 9])


def test_running_out_of_memory_is_a_result_wherever_it_happens():
    variants = {
        "first": needing_too_much_above(2),
        "second": needing_too_much_above(1),
        "third": VARIANTS["twice"],
    }
    run = wb.benchmark(variants, lambda n: torch.ones(n), sweep={"n": [1, 2, 3, 2**50]})
    by_size = run.sweep.groupby("n")["status"].agg(" ".join).tolist()
    assert by_size == ["ok ok ok", "ok oom ok", "oom oom ok", "oom oom oom"]
    alone = run.sweep.query("n == 3 and backend == 'third'").iloc[0]
    assert alone["step_us"] > 0 and alone["check"] == "unchecked" and alone[["ratio", "verdict"]].isna().all()
    assert run.meta["status"] == "complete" and run.meta["benchmark"]["point"] == {"n": 2}
    assert "error" not in set(run.findings["severity"])
    assert set(run.events["backend"]) == {"first", "third"}


def test_a_variant_that_is_wrong_at_one_size_is_named_with_it():
    variants = {"right": torch.sin, "blocked": lambda x: x.sin() if len(x) % 4 == 0 else x}
    run = wb.benchmark(variants, lambda n: torch.ones(n), sweep={"n": [4, 5, 8]}, **QUICK)
    assert run.sweep.query("status != 'ok'")["n"].tolist() == [5]
    assert run.findings["message"][0].startswith("blocked gives wrong values at n 5: output differs")


@pytest.mark.parametrize(
    ("args", "sweep", "message"),
    [
        ((1,), {"n": [1]}, "args must be a function: lambda n"),
        (lambda n: (), None, "only beside a sweep"),
        (lambda m: (), {"n": [1]}, "must take the keywords n"),
        (lambda n: (), {"n": []}, "has no values"),
        (lambda n: (), {"n": 4}, "must be a list"),
        (lambda n: (), {"n": [1, 1]}, "has a value twice"),
        (lambda backend: (), {"backend": [1]}, "has a column 'backend' of its own"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(args, sweep, message):
    with pytest.raises(OptionError, match=message):
        wb.benchmark(VARIANTS, args, sweep=sweep)
