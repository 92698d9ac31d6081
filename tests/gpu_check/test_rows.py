import math

import pytest

from gpu_check import rows


@pytest.mark.parametrize(
    ("expected", "measured", "verdict"),
    [(100, 109, "pass"), (100, 91, "pass"), (100, 111, "fail"), (100, 89, "fail"), (0, 0, "fail")],
)
def test_near_allows_the_tolerance_on_both_sides(expected, measured, verdict):
    assert rows.near("", expected, measured, 0.1, str).verdict == verdict


@pytest.mark.parametrize("device_type", ["cpu", "cuda"], ids=["CPU", "GPU"])
def test_a_missing_value_fails_every_comparison(device_type):
    compared = [
        rows.near("", 1, math.nan, 0.1, str),
        rows.near("", math.nan, 1, 0.1, str),
        rows.at_most("", 1, math.nan, str),
        rows.at_least("", 1, math.nan, str),
    ]
    assert {rows.timed(row, device_type).verdict for row in compared} == {"fail"}


def test_times_are_judged_on_a_gpu_only():
    slow = rows.near("", 100, 200, 0.1, str)
    assert [rows.timed(slow, device).verdict for device in ("cuda", "cpu")] == ["fail", "not judged"]
