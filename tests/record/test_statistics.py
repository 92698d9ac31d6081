import random

import pytest

from workbench.record.statistics import Ratio, combine, paired_ratio


@pytest.mark.parametrize(("count", "low", "high"), [(6, 1, 6), (10, 2, 9), (20, 6, 15), (100, 40, 61)])
def test_the_interval_is_that_of_the_sign_tests_tables(count, low, high):
    ratio = paired_ratio([2.0 * rank for rank in range(count, 0, -1)], [2.0] * count)
    assert ratio == Ratio((count + 1) / 2, low, high)


def test_five_rounds_make_no_interval():
    assert paired_ratio([1.0] * 5, [1.0] * 5) is None


def test_the_interval_covers_the_truth_under_skewed_noise():
    generator = random.Random(0)

    def times(scale):
        return [scale * generator.paretovariate(2) for _ in range(25)]

    ratios = [paired_ratio(times(1.3), times(1.0)) for _ in range(1000)]
    assert 940 <= sum(ratio.low <= 1.3 <= ratio.high for ratio in ratios) <= 975


@pytest.mark.parametrize(
    ("ratio", "verdict"),
    [
        (Ratio(0.9, 0.85, 0.95), "faster"),
        (Ratio(1.05, 1.01, 1.09), "slower"),
        (Ratio(1.01, 1.005, 1.015), "same"),
        (Ratio(1.015, 1.005, 1.03), "unclear"),
        (Ratio(0.9, 0.7, 1.1), "unclear"),
    ],
)
def test_verdicts(ratio, verdict):
    assert ratio.verdict == verdict


def test_parts_count_by_their_baseline_time():
    assert combine([(30, Ratio(0.5, 0.25, 1)), (10, Ratio(2.5, 2.25, 3))]) == Ratio(1, 0.75, 1.5)
