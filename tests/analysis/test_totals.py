import pytest

from workbench.analysis.findings import derive
from workbench.analysis.headline import headline
from workbench.analysis.totals import add_up
from workbench.record.schema import make_table

SUBGRAPHS = make_table(
    "subgraphs",
    [
        {"subgraph": "a", "label": "block", "measured_as": "a", "calls": 2, "backward_calls": 1},
        {"subgraph": "b", "label": "twin", "measured_as": "a", "calls": 1, "backward_calls": 1},
    ],
)


def timings(**changes):
    rows = [
        {"subgraph": subgraph, "backend": backend, "phase": phase, "status": "ok", "check": "elementwise"}
        | {"median_us": time_us * ratio, "ratio": ratio, "ratio_low": ratio, "ratio_high": ratio}
        | {"compile_s": 3}
        for subgraph in "ab"
        for backend, phase, time_us, ratio in [
            ("base", "forward", 10, 1), ("base", "backward", 35, 1),
            ("new", "forward", 10, 0.5), ("new", "backward", 35, 2),
        ]
    ]  # fmt: skip
    rows[-1].update(changes)
    return make_table("timings", rows)


def test_parts_count_by_their_calls_and_compile_time_counts_once():
    total = add_up(timings(), SUBGRAPHS, ["base", "new"])
    assert (total["base"]["sum_us"], total["base"]["verdict"]) == (3 * 10 + 2 * 35, "baseline")
    assert (total["new"]["sum_us"], total["new"]["compile_s"]) == (3 * 5 + 2 * 70, 6)
    assert (total["new"]["ratio"], total["new"]["verdict"]) == (pytest.approx(1.55), "slower")


def test_a_sum_with_a_part_missing_is_no_number():
    total = add_up(timings(status="oom", error="full", median_us=None), SUBGRAPHS, ["base", "new"])
    assert total["new"] == {"status": "oom", "error": "b (twin): full"}


def totals(*others, basis="step"):
    base = {"backend": "eager", "status": "ok", "ratio": 1, "verdict": "baseline"}
    return make_table("totals", [{"status": "ok", "basis": basis, **row} for row in (base, *others)])


def judged(backend, ratio, verdict):
    return {
        "backend": backend,
        "ratio": ratio,
        "ratio_low": ratio * 0.8,
        "ratio_high": ratio,
        "verdict": verdict,
    }


def test_the_headline_names_the_fastest_correct_backend():
    table = totals(
        {"backend": "wrong", "status": "mismatch"}, judged("a", 0.8, "faster"), judged("b", 0.5, "faster")
    )
    assert (
        headline(table, 1, None, {})
        == "b is 2.00× as fast as eager (95% interval 2.00 to 2.50), over the whole step."
    )


def test_a_headline_from_parts_is_called_an_estimate():
    text = headline(totals(judged("a", 1.5, "slower"), basis="parts"), 1, None, {})
    assert text.startswith("eager is fastest")
    assert "estimate" in text


@pytest.mark.parametrize(("parts_us", "words"), [(200, "fused"), (50, "in no graph"), (110, None)])
def test_a_large_gap_between_parts_and_whole_is_explained(parts_us, words):
    tables = {name: make_table(name) for name in ("timings", "subgraphs", "breaks", "graphs", "contrasts")}
    found = derive({**tables, "totals": totals({"backend": "a", "step_us": 100, "parts_us": parts_us})}, [])
    assert [words in finding.message for finding in found] == ([True] if words else [])
