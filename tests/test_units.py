import pytest

from workbench import units


def test_a_long_list_is_cut_between_names():
    names = ["aten::mul ×16", "aten::sum ×5", "aten::view"]
    assert units.listed(names, 39) == ", ".join(names)
    assert units.listed(names, 38) == "aten::mul ×16, aten::sum ×5, …"


def test_units():
    times = [units.duration(value) for value in (0.5, 12.34, 999.7, 45_600, 2.5e6, None)]
    assert times == ["0.50 µs", "12.3 µs", "1.00 ms", "45.6 ms", "2.50 s", "–"]
    assert [units.size(value) for value in (0, 1536, 3 * 2**30)] == ["0 B", "1.50 KiB", "3.00 GiB"]


@pytest.mark.parametrize(("share", "text"), [(0.25, "+25.0%"), (-0.1, "−10.0%"), (-1e-7, "0.0%")])
def test_a_share_that_rounds_to_zero_has_no_sign(share, text):
    assert units.signed_percent(share) == text
