"""The headline and the summary's sentences of benchmarks, sweeps and tuned runs."""

import pytest

from tests.made_up_variants import (
    AS_IT_STANDS,
    DEFAULT,
    FROZEN,
    MIB,
    benchmarked,
    crossing,
    row,
    swept,
    tuned,
    without_time,
)
from workbench.analysis.conclusions import conclusions

BATCHES = {"batch": [1, 4, 16, 32, 64, 256]}
MEASURING = {"status": "incomplete"}


def said(run):
    return {each.topic: each.text for each in conclusions(run)}


def test_the_fastest_correct_variant_is_recommended_with_its_gain(store):
    fused = row(0.5, compile_s=2.0, peak_bytes=80 * MIB)
    run = benchmarked(store, {"plain": row(), "wrong": row(0.1, status="mismatch"), "fused": fused})
    assert run.meta["headline"] == (
        "fused is 2.00× as fast as plain (95% interval 1.98 to 2.02). wrong gives wrong results."
    )
    assert said(run) == {
        "Variant": "Use fused: it is 2.00× as fast as plain (95% interval 1.98 to 2.02) and saves 500 µs a "
        "step, which repays 2.00 s of compiling after 4,000 steps.",
        "Results": "wrong gives wrong results; the results of fused agree with those of plain, with a "
        "relative error of at most 2.0e-07.",
        "Memory": "The peak is 100 MiB under plain and 80.0 MiB (−20.0%) under fused.",
        "Next": "Don't use wrong until you know why its results are wrong.",
    }


def test_a_lower_precision_is_never_recommended_without_its_error(store):
    half = row(0.5, precision="bfloat16", relative_error=0.0031, metric=0.875)
    run = benchmarked(store, {"plain": row(metric=0.9), "half": half}, metric="accuracy")
    sweep = swept(store, {"batch": [1, 2]}, lambda batch: {"plain": row(), "half": half})
    search = tuned(store, {AS_IT_STANDS: row(), FROZEN: half}, against_default=None)
    texts = [said(run)["Variant"], said(sweep)["Variant"], said(search)["Recipe"]]
    for text in (*texts, *(each.meta["headline"] for each in (run, sweep, search))):
        assert "in bfloat16, with a relative error of" in text and "3.1e-03" in text
    assert said(run)["Results"].endswith("; accuracy is 0.9 under plain and 0.875 under half.")
    assert said(run)["Next"].startswith("Judge whether the lower precision of half is good enough")


def test_an_unclear_or_unchecked_variant_is_not_simply_recommended(store):
    noisy = benchmarked(store, {"plain": row(), "noisy": row(0.9, margin=0.2)})
    assert said(noisy)["Variant"].startswith("Stay with plain: noisy isn't clearly faster than plain")
    rows = {"plain": row(), "unchecked": row(0.2, check="unchecked")}
    assert said(run := benchmarked(store, rows))["Variant"].startswith("Consider unchecked")
    assert "weren't all checked" in run.meta["headline"]
    assert said(benchmarked(store, rows | {"checked": row(0.5)}))["Variant"].startswith("Use checked")


@pytest.mark.parametrize(
    ("rows", "headline"),
    [
        ({"a": without_time("skipped"), "b": without_time("skipped")}, "No variant has been measured."),
        ({"a": without_time("oom"), "b": without_time("skipped")}, "the baseline a runs out of memory."),
        ({"a": row(), "b": without_time("failed")}, "There is no verdict: b fails."),
        ({"a": row()}, "Only a was measured, and it takes 1.00 ms a step."),
    ],
)
def test_without_a_verdict_the_headline_says_why(store, rows, headline):
    run = benchmarked(store, rows, meta=MEASURING)
    assert run.meta["headline"].endswith(headline)
    assert said(run)["Next"].startswith("Wait for the remaining")


def test_a_sweep_says_where_the_winner_changes_and_where_memory_runs_out(store):
    run = swept(store, BATCHES, crossing)
    winners = (
        "fused is faster from batch 32 to 64 (1.25× to 2.00× as fast as plain); plain is faster up to batch "
        "4 (1.25× as fast as fused); there is no clear difference at batch 16."
    )
    assert run.meta["headline"] == f"{winners} plain runs out of memory at batch 256."
    found = said(run)
    assert found["Variant"] == winners
    assert found["Memory"] == (
        "At batch 64, the peak is 128 MiB under plain and 96.0 MiB (−25.0%) under fused; plain runs out of "
        "memory at batch 256."
    )
    assert found["Results"].startswith("The results of fused agree with those of plain")
    assert found["Results"].endswith("but weren't checked where plain didn't run.")
    assert found["Next"].startswith("Choose the variant by batch")


def test_a_sweep_claims_nothing_for_the_points_that_are_still_to_come(store):
    def rows_at(batch):
        return crossing(batch) if batch < 128 else dict.fromkeys(("plain", "fused"), without_time("skipped"))

    assert swept(store, {"batch": [32, 64, 128]}, rows_at, meta=MEASURING).meta["headline"] == (
        "fused is faster up to batch 64 (1.25× to 2.00× as fast as plain). 1 of the 3 points hasn't been "
        "measured."
    )


def test_values_in_any_order_give_the_same_regions(store):
    headline = swept(store, {"batch": [64, 1, 32, 4]}, crossing).meta["headline"]
    assert "fused is faster from batch 32 on" in headline and "plain is faster up to batch 4" in headline


def test_noise_invents_no_change_of_winner(store):
    ratios = {1: 0.9, 2: 1.1, 4: 0.85}
    run = swept(store, {"n": list(ratios)}, lambda n: {"a": row(), "b": row(ratios[n], margin=0.25)})
    assert run.meta["headline"] == "There is no clear difference between b and a at any n."
    close = {1: (0.50, 0.52), 2: (0.52, 0.50)}
    run = swept(
        store,
        {"n": list(close)},
        lambda n: {"a": row(), "b": row(close[n][0], margin=0.05), "c": row(close[n][1], margin=0.05)},
    )
    assert run.meta["headline"] == "b or c is fastest at every n (2.00× as fast as a)."


def test_a_variant_that_is_wrong_at_one_point_wins_nowhere(store):
    def rows_at(n):
        return {"a": row(), "b": row(0.1, status="mismatch" if n == 2 else "ok"), "c": row(0.5)}

    assert swept(store, {"n": [1, 2]}, rows_at).meta["headline"] == (
        "c is fastest at every n (2.00× as fast as a). b gives wrong results at n 2."
    )


@pytest.mark.parametrize(
    ("wins", "where"),
    [
        (lambda n, length, layout: n >= 2, "from n 2 on"),
        (lambda n, length, layout: layout == "last", "at layout last"),
        (lambda n, length, layout: n <= 2 and length > 10, "up to n 2 with length 20 or more"),
        (lambda n, length, layout: n * length >= 40, "at n 4 with length 10 and from n 2 on with length 20"),
        (lambda n, length, layout: (n + length // 10 + len(layout)) % 3 == 0, "at 6 of 18 points"),
    ],
)
def test_with_several_names_the_points_are_named_by_what_decides(store, wins, where):
    values = {"n": [1, 2, 4], "length": [10, 20, 30], "layout": ["first", "last"]}
    run = swept(store, values, lambda **at: {"a": row(), "b": row(0.5 if wins(**at) else 2)})
    assert f"b is faster {where}" in run.meta["headline"]


def test_a_tuned_run_names_the_winner_of_its_meta_and_both_gains(store):
    run = tuned(store)
    assert run.meta["headline"] == (
        "The recipe, torch.compile + freezing, is 2.00× as fast as the code as it stands (95% interval 1.98 "
        "to 2.02) and 1.25× as fast as default torch.compile (95% interval 1.22 to 1.28)."
    )
    found = said(run)
    assert list(found) == ["Recipe", "Search", "Results", "Memory", "Next"]
    assert found["Recipe"] == run.meta["headline"] and "confirmed" in found["Search"]
    assert found["Next"].startswith("Paste the recipe")
    unconfirmed = tuned(store, is_confirmed=False)
    assert unconfirmed.meta["headline"].endswith("Fresh rounds haven't confirmed this.")
    assert "confirmed" not in said(unconfirmed)["Search"]


def test_a_search_says_when_nothing_beats_the_code_or_meets_the_limit(store):
    rows = {AS_IT_STANDS: row(), DEFAULT: row(1.5, peak_bytes=70 * MIB)}
    kept = tuned(store, rows, winner=AS_IT_STANDS)
    assert kept.meta["headline"].startswith("Nothing beats the code as it stands")
    assert said(kept)["Next"].startswith("Keep the code")
    unmet = tuned(store, rows, winner=None, recipe=None, is_confirmed=False, memory_limit=60 * MIB)
    assert unmet.meta["headline"] == (
        "No candidate has kept to the limit of 60.0 MiB: the lowest peak is 70.0 MiB, under default "
        "torch.compile."
    )
    assert said(unmet)["Next"].startswith("Raise memory_limit")
    slower = tuned(store, rows, winner=DEFAULT, memory_limit=75 * MIB).meta["headline"]
    assert "takes 1.50× as long as the code as it stands, and peaks at 70.0 MiB instead of 100 MiB" in slower
    begun = tuned(store, {AS_IT_STANDS: row()}, winner=AS_IT_STANDS, is_confirmed=False, meta=MEASURING)
    assert begun.meta["headline"] == "Only the code as it stands has been measured."
    searching = tuned(store, rows, winner=None, recipe=None, is_confirmed=False, meta=MEASURING)
    assert said(searching)["Recipe"] == "The search has no winner yet."
