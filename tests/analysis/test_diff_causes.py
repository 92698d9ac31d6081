"""A diff ranks only what noise can't explain. All times here are made up."""

import random
from collections import Counter
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.made_up_runs import profiled, trace_of_steps
from tests.models import Tower, finding, profile
from tests.traces import imported, kernel, launch, span, step, text_of
from workbench.analysis.diff import rewrites
from workbench.analysis.diff.spread import Sample, _student_quantile, estimate, margin_us, typical_spread
from workbench.measure.traced_pass import count_rounds

JITTER = [0, 2, -1, 1, -2, 0, 1, -1, 2, 0, -2, 0]
CAUSES = {"nodes-changed", "nodes-rewritten", "op-changed"}


def around(time_us, count=12, by=1):
    """The median is `time_us`, for 3, 6 or 12 executions."""
    return [time_us + by * jitter for jitter in JITTER[:count]]


def ranked(diff, *columns):
    return diff.causes.dropna(subset="rank")[list(columns)].values.tolist()


def test_a_stall_in_one_block_is_not_ranked_and_a_small_change_in_all_of_them_is(store):
    before = {"linear aten::mm": around(1000), "relu aten::relu": around(100)}
    after = {"linear aten::mm": [9000, *around(1000)[1:]], "relu aten::relu": around(130)}
    diff = profiled(store, {"a": before, "b": after}, blocks=12).diff()
    assert diff.nodes.delta_us[0] == 8000, "the released table shows the trace as it is"
    assert ranked(diff, "change", "module", "nodes", "places", "delta_us", "executions_b") == [
        ["slower", "blocks.*.relu", "relu_0", 12, 12 * 30, 12]
    ]
    first = diff.findings.iloc[0]
    assert (first.code, first.line) == ("nodes-changed", 11)
    assert first.message.startswith(
        "In blocks.*.relu, forward: the same `aten::relu` is slower by 360 µs a step, summed over 12 such"
    )
    assert "12 traced executions" in finding(diff, "traced-once").message


@pytest.mark.parametrize(("by", "is_ranked"), [(1, True), (60, False)])
@pytest.mark.parametrize("blocks", [1, 2, 6])
def test_the_same_change_is_ranked_only_if_the_executions_vary_little(store, blocks, by, is_ranked):
    sides = {
        label: {"relu aten::relu": around(time_us, 6, by)} for label, time_us in (("a", 500), ("b", 560))
    }
    diff = profiled(store, sides, blocks=blocks).diff()
    assert diff.causes[["delta_us", "executions_a"]].values.tolist() == [[60 * blocks, 6]]
    assert bool(ranked(diff, "rank")) == is_ranked
    assert diff.findings.code[0] == ("nodes-changed" if is_ranked else "within-spread")


def test_it_says_what_happened_to_each_node(store):
    before = {"sin aten::sin": 300, "exp aten::exp": 200, "copy aten::clone": 150, "dot aten::bmm": 400}
    after = {"sin,exp cpp_fused_0": 100, "dot aten::mm": 300, "cast aten::_to_copy": 50}
    sides = [{key: around(time_us, 3) for key, time_us in work.items()} for work in (before, after)]
    sides = [{key: times * 2 for key, times in work.items()} for work in sides]
    diff = profiled(store, dict(zip("ab", sides, strict=True)), blocks=2).diff()
    assert ranked(diff, "change", "description", "delta_us") == [
        ["fused", "`aten::sin` and `aten::exp` were fused into `cpp_fused_0`", -800],
        ["removed", "`aten::clone` was removed", -300],
        ["replaced", "`aten::bmm` was replaced by `aten::mm`", -200],
        ["added", "`aten::_to_copy` was added", 100],
    ]
    assert "`cpp_fused_0`, which saves 800 µs a step" in diff.findings.message[0]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("aten::mm aten::sum", "aten::mm cpp_fused_sum_1", "`aten::sum` was fused into `cpp_fused_sum_1`"),
        ("nvFusion0", "aten::a aten::b", "`nvFusion0` was split into `aten::a` and `aten::b`"),
        ("aten::mm", "aten::mm aten::mm aten::mm", "`aten::mm` ×2 were added"),
        ("cpp_fused_a_0", "cpp_fused_b_0", "`cpp_fused_a_0` was replaced by `cpp_fused_b_0`"),
        ("aten::a", "aten::_fused_adam_", "`aten::a` was replaced by `aten::_fused_adam_`"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_7", None),
    ],
)
def test_calls_that_both_sides_make_are_left_out_of_the_description(before, after, expected):
    found = rewrites.of_calls(Counter(before.split()), Counter(after.split()))
    assert (found and found.description) == expected


def test_buffers_that_the_engine_frees_are_not_blamed_on_an_operator(store):
    def work(engine_us):
        engine = "split autograd::engine::evaluate_function: SplitBackward0"
        return {"split aten::cat": around(50), engine: around(engine_us)}

    diff = profiled(store, {"a": work(10), "b": work(250)}, blocks=12).diff()
    assert not ranked(diff, "rank")
    assert "2.88 ms more" in finding(diff, "unattributed-changed").message


@pytest.mark.parametrize(("timed_us", "is_ranked"), [(10_000, False), (11_500, True)])
def test_a_subgraph_that_was_traced_once_is_judged_by_its_timed_rounds(store, timed_us, is_ranked):
    """If the timed rounds don't show the 1,500 µs, they were a stall."""
    before, after = (
        profiled(store, {"x": {"head aten::mm": [traced_us]}}, timed=(median_us, 50))
        for traced_us, median_us in ((10_000, 10_000), (11_500, timed_us))
    )
    diff = wb.diff(before, after)
    assert bool(ranked(diff, "rank")) == is_ranked
    assert "spread-unknown" not in set(diff.findings.code)


def test_without_a_spread_nothing_is_ranked_and_other_calls_come_before_other_times(store):
    before = {"linear aten::mm": [1000], "copy aten::clone": [50]}
    diff = profiled(store, {"a": before, "b": {"linear aten::mm": [3000]}}).diff()
    assert diff.causes.change.tolist() == ["removed", "slower"]
    assert diff.causes[["rank", "margin_us"]].isna().all(axis=None)
    messages = diff.findings.message[diff.findings.code.isin(CAUSES)]
    assert len(messages) == 2 and messages.str.endswith("(spread unknown).").all()
    assert "b stores too few traced executions" in finding(diff, "spread-unknown").message


def test_runs_of_earlier_formats_say_that_their_spread_is_unknown():
    stored = sorted((Path(__file__).parents[1] / "record").glob("format_*/*/manifest.json"))
    diffs = [wb.diff(run := wb.Run(manifest.parent), run) for manifest in stored]
    unknown = [diff for diff in diffs if diff.causes.margin_us.isna().any()]
    assert unknown and all("spread-unknown" in set(diff.findings.code) for diff in unknown)
    assert not any(ranked(diff, "rank") for diff in diffs)


def test_the_steps_of_an_imported_trace_give_its_spread(tmp_path):
    a = {"aten::mm": around(5000, 6, 400), "aten::relu": around(200, 6), "aten::add": around(100, 6)}
    b = {"aten::mm": around(5500, 6, 400), "aten::relu": around(300, 6), "cpp_fused_add_0": around(40, 6)}
    diff = wb.diff(trace_of_steps(tmp_path, a), trace_of_steps(tmp_path, b))
    assert diff.ops.name[0] == "aten::mm"
    assert sorted(ranked(diff, "description", "delta_us")) == [
        ["`aten::add` was fused into `cpp_fused_add_0`", -100],
        ["`cpp_fused_add_0` was added", 40],
        ["the same `aten::relu` is slower", 100],
    ]


def test_a_kernel_is_fused_into_the_one_that_names_its_operator(tmp_path):
    def trace(operator, name):
        return imported(
            tmp_path, [step(0, 0, 99), span(operator, 1, 5), launch(2, 1), kernel(name, 9, 20, 1)]
        )

    diff = wb.diff(trace("aten::relu_", "elementwise_kernel"), trace("call", "triton_poi_fused_add_relu_0"))
    assert "`elementwise_kernel` was fused into `triton_poi_fused_add_relu_0`" in set(diff.causes.description)


@pytest.mark.parametrize(("steps", "why"), [(1, "has 1 step."), (2, "has 2 steps.")])
def test_a_trace_of_few_steps_has_no_spread(tmp_path, steps, why):
    a = trace_of_steps(tmp_path, {"aten::mm": around(100, 6)}, "long.json")
    diff = wb.diff(a, trace_of_steps(tmp_path, {"aten::mm": around(900, steps)}, "short.json"))
    assert not ranked(diff, "rank")
    assert f"unknown, because short {why}" in finding(diff, "spread-unknown").message


def test_ranks_are_not_taken_for_steps(tmp_path):
    def run(name, time_us):
        (folder := tmp_path / name).mkdir()
        for rank in range(4):
            events = [step(0, 0, 999), span("aten::mm", 1, time_us + 2 * rank)]
            (folder / f"{rank}.json").write_text(text_of(events, distributedInfo={"rank": rank}))
        return wb.import_trace(folder)

    (row,) = wb.diff(run("a", 100), run("b", 200)).causes.itertuples()
    assert (row.time_us_a, row.delta_us, row.executions_a) == (103, 100, 1)


def test_work_that_only_some_steps_do_counts_with_its_mean(tmp_path):
    def run(time_us):
        return trace_of_steps(tmp_path, {"aten::mm": [9] * 120, "adam": [time_us, None, None] * 40})

    assert ranked(wb.diff(run(30), run(600)), "name", "delta_us") == [["adam", 190]]


def test_a_slower_machine_is_one_finding_and_not_a_cause_for_each_operator(tmp_path):
    def run(factor, extra_us):
        times_us = {f"aten::op{n}": around(factor * 1000 * (n + 1), 6) for n in range(10)}
        return trace_of_steps(tmp_path, {**times_us, "aten::relu": around(factor * 500 + extra_us, 6)})

    diff = wb.diff(run(1, 0), run(1.3, 400))
    assert ranked(diff, "name") == [["aten::relu"]]
    assert "1.30 times as long" in finding(diff, "all-shifted").message


def test_skewed_noise_with_stalls_seldom_passes_a_margin():
    chance = random.Random(0)

    def sample(time_us):
        stalls = [chance.random() < 0.05 for _ in range(6)]
        return Sample([time_us * chance.lognormvariate(0, 0.1) + 4000 * stall for stall in stalls])

    def passing(planted):
        a, b = ([sample(factor * 100)] + [sample(100) for _ in range(39)] for factor in (1, planted))
        spreads = typical_spread(a), typical_spread(b)
        pairs = [[*map(estimate, ([x], [y]), spreads)] for x, y in zip(a, b, strict=True)]
        return [abs(y.time_us - x.time_us) > margin_us(x, y, len(pairs)) for x, y in pairs]

    assert sum(any(passing(1)) for _ in range(100)) <= 3
    assert sum(passing(2)[0] for _ in range(100)) >= 80


@pytest.mark.parametrize(
    ("tail", "freedom", "published"), [(0.025, 10, 2.228), (0.0005, 4, 8.610), (0.0005, 22, 3.792)]
)
def test_the_quantile_is_close_to_that_of_a_t_table(tail, freedom, published):
    assert _student_quantile(tail, freedom) == pytest.approx(published, rel=0.1)


@pytest.mark.parametrize(
    ("equals", "time_us", "rounds"),
    [(12, 100, 1), (6, 100, 1), (4, 100, 2), (1, 100, 5), (1, 30_000, 4), (1, 50_000, 3), (1, 60_000, 1)],
)
def test_rounds_are_added_only_for_few_equals_and_while_they_are_cheap(equals, time_us, rounds):
    assert count_rounds(equals, time_us, nodes=2) == rounds


def test_a_real_run_has_a_margin_for_every_node_and_one_execution_in_its_trace(monkeypatch):
    monkeypatch.setattr("workbench.measure.traced_pass._SPARE_US", 1e12)
    run = profile(Tower(), torch.randn(2, 4), trace=True, end_to_end=False)
    causes = run.diff().causes
    assert causes.margin_us.notna().all() and set(causes.executions_a.dropna()) == {5, 6}
    assert set(causes.places[causes.module == "blocks.*.norm"]) == {3}
    assert run.timings.spread_us.notna().all()
    for table, count in ((run.events, 5), (run.repeats, 2 * 4 + 3)):
        assert len(table.query("backend == 'eager' and name == 'aten::addmm'")) == count
    by_operator = wb.diff(run, wb.import_trace(run.trace_path("eager")), backends="eager,imported").causes
    assert set(by_operator.executions_a) == {5, 6} and "aten::addmm" in set(by_operator.name)
    assert set(by_operator.change) <= {"slower", "faster", "same"}
