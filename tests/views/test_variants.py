"""The figures, pages and plain summaries of benchmarks, sweeps and tuned runs."""

import base64
import gzip
import io
import json
import re
from xml.etree import ElementTree

import pytest
from rich.console import Console

import workbench as wb
from tests.made_up_variants import (
    AS_IT_STANDS,
    FAST_TRACE,
    FROZEN,
    MIB,
    RECIPE,
    SLOW_TRACE,
    benchmarked,
    crossing,
    row,
    swept,
    tuned,
    without_time,
)
from workbench.views import summary, terminal
from workbench.views.pages.first_page import first_page
from workbench.views.pages.site import Site
from workbench.views.pushed import first_documents

BATCHES = [1, 4, 16, 64, 256]


def documents(subject):
    site = Site(is_live=False)
    address = first_page(site, subject)
    found = {each: json.loads(content) for each, content in site.all_documents()}
    return {title: found[at] for title, at in found[address]["tabs"]}, json.dumps(found, ensure_ascii=False)


def traces(figure):
    return {trace.name: trace for trace in figure.data}


def test_a_sweep_is_drawn_on_log_axes_with_intervals_and_its_missing_points_marked(store):
    run = swept(store, {"batch": BATCHES}, crossing, items="batch")
    figure = wb.figures.sweep(run)
    plain, fused, marks = traces(figure).values()
    assert (figure.layout.xaxis.type, figure.layout.yaxis.type) == ("log", "log")
    assert figure.layout.yaxis.title.text.startswith("ms per step")
    assert list(plain.x) == BATCHES and list(plain.y) == [0.1, 0.4, 1.6, 6.4, None]
    assert list(fused.y) == pytest.approx([0.125, 0.5, 1.6, 3.2, 12.8])
    assert list(fused.error_y.array) == pytest.approx([0.00125, 0.005, 0.016, 0.032, 0])
    assert (marks.name, list(marks.x)) == ("plain: out of memory", [256])
    rates = wb.figures.sweep(run, "throughput")
    assert rates.layout.yaxis.type == "linear" and rates.layout.yaxis.title.text == "items per second (batch)"
    assert traces(rates)["fused"].error_y.array[3] == pytest.approx(20_000 / 0.99 - 20_000)
    assert list(traces(wb.figures.sweep(run, "memory"))["plain"].y) == [2, 8, 32, 128, None]


def test_further_names_are_fixed_and_text_values_are_categories(store):
    values = {"layout": ["<b>a", "b"], "batch": [1, 2], "length": [1, 2]}
    run = swept(store, values, lambda layout, **sizes: crossing(**sizes))
    figure = wb.figures.sweep(run)
    assert figure.layout.xaxis.title.text == "batch, at layout b, length 2"
    assert list(traces(figure)["plain"].y) == [200, 400]
    assert list(traces(wb.figures.sweep(run, at={"length": 1}))["plain"].y) == [100, 200]
    by_layout = wb.figures.sweep(run, x="layout")
    assert (
        list(by_layout.layout.xaxis.ticktext) == ["&lt;b&gt;a", "b"] and by_layout.data[0].mode == "markers"
    )
    for wrong in ({"x": "bach"}, {"at": {"length": 3}}, {"at": {"batch": 1}}, {"at": 1}, {"measure": "size"}):
        with pytest.raises(wb.WorkbenchError):
            wb.figures.sweep(run, **wrong)


def test_candidates_are_drawn_by_their_ratios_with_the_winner_and_the_limit(store):
    run = tuned(store, memory_limit=85 * MIB)
    figure = wb.figures.candidates(run)
    drawn = {name: list(zip(trace.x, trace.y, strict=True)) for name, trace in traces(figure).items()}
    assert drawn[f"winner: {FROZEN}"] == [(80, 0.5)] and drawn["dropped"] == [(100, 0.4)]
    assert {x for x, _ in drawn["limit: 85.0 MiB"]} == {85}
    assert figure.layout.xaxis.title.text.endswith("2 candidates")
    assert "different rounds" in wb.figures.backends(run, "time").layout.annotations[0].text


def test_every_figure_of_a_run_draws_or_says_why_not(store):
    run = benchmarked(store, {"plain": row(), "fused": row(0.5), "bad": without_time("failed")})
    bars = wb.figures.backends(run)
    assert {trace.name: list(trace.x) for trace in bars.data} == {"plain": [1], "fused": [0.5], "bad": []}
    for name in set(wb.figures.__all__) - {"backends", "changes", "comparison", "frontier"}:
        figure = getattr(wb.figures, name)(run)
        assert not figure.data and "No graph" not in figure.layout.annotations[0].text


def test_a_page_has_only_the_tabs_that_it_has_data_for(store):
    rows, traced = {"plain": row(), "fused": row(0.5)}, {"plain": SLOW_TRACE, "fused": FAST_TRACE}
    search = tuned(store, traces={AS_IT_STANDS: SLOW_TRACE, FROZEN: FAST_TRACE})
    for run, titles in (
        (benchmarked(store, rows), "Summary,Variants"),
        (benchmarked(store, rows, traces=traced), "Summary,Variants,Trace,Trace diff,Memory"),
        (swept(store, {"batch": BATCHES}, crossing), "Summary,Sweep,Variants"),
        (search, "Summary,Candidates,Trace,Trace diff,Memory"),
    ):
        tabs, text = documents(run)
        assert ",".join(tabs) == titles and not re.search(
            "No graph|ubgraph ran|node", text.replace("nodes", "")
        )
        assert {link["tab"] for each in tabs["Summary"][0]["rows"] for link in each["evidence"]} <= set(tabs)
    tabs, _ = documents(search)
    table = next(block for block in tabs["Candidates"] if block["type"] == "table")
    assert [(cells[0], cells[-1]) for cells in table["rows"]][:2] == [
        (FROZEN, "the winner"),
        ("lucky", "fresh rounds didn't confirm it"),
    ]
    assert len(table["rows"]) == 6 and "Step" not in [column["title"] for column in table["columns"]]


def test_a_swept_name_that_is_a_word_of_the_views_is_only_a_column(store):
    run = swept(store, {"file": ["a.py"], "line": [1, 4]}, lambda file, line: crossing(line))
    table = next(block for block in documents(run)[0]["Sweep"] if block["type"] == "table")
    assert table["rows"][0][:3] == ["a.py", "1", "plain"] and not any(table["clickTargets"])


def test_a_run_that_has_measured_nothing_yet_is_sent_to_the_live_widget(store):
    waiting, meta = without_time("skipped", None), {"status": "incomplete"}
    search = tuned(store, {AS_IT_STANDS: waiting}, meta=meta, winner=None, recipe=None, is_confirmed=False)
    sweep = benchmarked(store, {"a": waiting}, sweep=[({"n": 1}, {"a": waiting})], meta=meta)
    for run in (benchmarked(store, {"a": waiting, "b": waiting}, meta=meta), search, sweep):
        site = Site(is_live=True)
        pushed = first_documents(site, page := first_page(site, run))
        assert {address for _, address in json.loads(pushed[page])["tabs"]} <= pushed.keys()
        assert "Wait for the remaining measurements" in summary.summary_html(run)


def test_the_recipe_can_be_pasted_from_a_narrow_terminal_and_is_text_in_the_static_summary(store):
    run, text = tuned(store), io.StringIO()
    terminal.print_run(Console(file=text, width=60), run)
    assert text.getvalue().endswith(RECIPE)
    html = summary.summary_html(run)
    assert "def optimize(fn):\n    return" in html and "&lt;/pre&gt;" in html and "</script>" not in html


def test_the_static_chart_of_a_sweep_spaces_equal_factors_equally(store):
    html = summary.summary_html(swept(store, {"batch": BATCHES}, crossing))
    svg = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]*)', html)[1]))
    markers = [(float(each.get("cx")), float(each.get("cy"))) for each in svg.findall("{*}circle")[:4]]
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(markers, markers[1:], strict=False)]  # noqa: RUF007
    assert steps[0][0] > 0 > steps[0][1] and all(each == pytest.approx(steps[0], abs=0.3) for each in steps)


def test_these_runs_are_listed_compared_and_written_for_tensorboard(store, tmp_path):
    sweep = swept(store, {"batch": BATCHES}, crossing, traces={"plain": SLOW_TRACE})
    search = tuned(store)
    assert set(wb.runs(store).headline) == {sweep.meta["headline"], search.meta["headline"]}
    text = documents(wb.compare([sweep, search]))[1]
    assert "its figures are those at batch 64" in text and "go by their ratios" in text
    (file,) = sweep.to_tensorboard(tmp_path / "logs").rglob("*.gz")
    assert b"aten::gelu" in gzip.decompress(file.read_bytes())
