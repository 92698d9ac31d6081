import html

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.reports import MARKUP_NAME
from tests.traces import imported, kernel, span, step
from workbench.record import schema

pytestmark = pytest.mark.xdist_group("views")


def test_the_chart_shows_each_ratio_with_its_interval_and_says_what_failed(run):
    figure = wb.figures.backends(run)
    bars, total = figure.data[0], run.totals.iloc[1]
    distinct = run.timings[run.timings.subgraph.isin(run.subgraphs.measured_as)]
    assert len(bars.x) == 1 + (distinct.backend == "bad").sum()
    interval = bars.x[0] - bars.error_x.arrayminus[0], bars.x[0] + bars.error_x.array[0]
    assert interval == pytest.approx((total.ratio_low, total.ratio_high))
    assert "<" not in bars.name and html.unescape(bars.name) == MARKUP_NAME
    assert "can't open" in next(n.hovertext for n in figure.layout.annotations if n.text == "bad: failed")


def test_the_chart_can_show_one_phases_compile_times(run):
    bars = wb.figures.backends(run, "compile", phase="backward").data[1]
    rows = run.timings.query("backend == @MARKUP_NAME and phase == 'backward'").set_index("subgraph")
    drawn = {target["subgraph"]: x for target, x in zip(bars.customdata, bars.x, strict=True)}
    assert drawn == rows.compile_s[rows.index.isin(run.subgraphs.measured_as)].to_dict()
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'memory'"):
        wb.figures.backends(run, "memroy")


def test_a_backend_has_one_colour_in_every_figure(run):
    figures = wb.figures.backends(run, "time"), wb.figures.comparison(wb.compare([run]))
    colours = [{bars.name: bars.marker.color for bars in figure.data} for figure in figures]
    assert colours[0] == colours[1] and len(set(colours[0].values())) == 3
    assert [line.line.color for line in wb.figures.memory_overlay(run).data] == [*colours[0].values()][:2]


def test_the_subgraphs_of_a_graph_lie_end_to_end_and_add_up_to_the_sum_of_parts(run):
    figure = wb.figures.graphs(run)
    subgraphs, breaks = figure.data
    scale = {"µs": 1, "ms": 1e3}[figure.layout.xaxis.title.text[:2]]
    assert sum(subgraphs.x) * scale == pytest.approx(run.totals.parts_us[0])
    last = [n for n, y in enumerate(subgraphs.y) if y == subgraphs.y[-1]]
    assert [subgraphs.base[n] for n in last[1:]] == pytest.approx(
        np.cumsum([subgraphs.x[n] for n in last[:-1]])
    )
    assert (breaks.y, breaks.customdata[0]["line"]) == ((1,), run.breaks.line[0])
    assert subgraphs.customdata[0]["backend"] == "eager"
    assert "nothing was timed" in wb.figures.graphs(run, "bad").layout.xaxis.title.text


def test_the_roofline_has_each_matrix_product_at_its_intensity(run):
    points = wb.figures.roofline(run).data[0]
    node = run.nodes[run.nodes.node == points.customdata[0]["nodes"][0]].iloc[0]
    assert len(points.x) == (run.nodes.target == "linear").sum()
    moved_bytes = node.fwd_moved_bytes + node.bwd_moved_bytes
    assert points.x[0] == pytest.approx((node.fwd_flops + node.bwd_flops) / moved_bytes)


def test_a_spike_of_one_event_in_a_long_timeline_is_drawn(run):
    sizes = np.tile([2**20, -(2**20)], 50_000)
    sizes[71_234:71_236] *= 900
    rows = pd.DataFrame(
        {"size_bytes": sizes, "allocated_bytes": sizes.cumsum(), "time_us": range(1, 100_001)}
    )
    spiky = wb.Run(run.path)
    spiky.memory = schema.conform("memory", rows.assign(backend="eager", source="measured", device="cpu"))
    for figure in (wb.figures.memory(spiky), wb.figures.memory_overlay(spiky)):
        assert max(figure.data[0].y) == 900 and len(figure.data[0].y) < 2000


def test_a_prediction_is_drawn_over_its_measurement(run):
    measured, predicted = wb.figures.prediction(run).data
    total = run.totals.iloc[0]
    assert max(predicted.y) / max(measured.y) == pytest.approx(total.predicted_peak_bytes / total.peak_bytes)


def test_a_trace_has_a_timeline_and_its_costliest_operators(tmp_path):
    run = imported(tmp_path, [step(1, 0, 9000), span("aten::mm", 1000, 3000), kernel("gemm<1>", 2000, 5000)])
    drawn = {bars.name: (bars.base, bars.x, bars.y) for bars in wb.figures.timeline(run).data}
    assert drawn == {"kernel": ((2,), (5,), (0,)), "annotation": ((0,), (9,), (2,)), "op": ((1,), (3,), (3,))}
    assert wb.figures.operators(run).layout.yaxis.ticktext == ("gemm&lt;1&gt;", "aten::mm")
    for figure in (wb.figures.backends, wb.figures.graphs, wb.figures.roofline, wb.figures.prediction):
        assert not figure(run).data and figure(run).layout.annotations[0].text


def test_a_comparison_has_a_row_for_each_run_and_backend(run, tmp_path):
    trace = imported(tmp_path, [step(1, 0, 9000), span("aten::mm", 1000, 3000)])
    compared = wb.compare([run, "trace", trace])
    assert compared.table.backend.tolist() == ["eager", MARKUP_NAME, "bad", "imported"]
    assert compared.table.time_us.fillna(-1).tolist() == [*run.totals.step_us[:2], -1, 9000]
    assert wb.figures.comparison(compared, "throughput").data[0].x == (run.totals.items_per_s[0],)
    assert "aren&#39;t all of one kind" in compared._repr_html_()
    assert wb.compare(wb.runs()).labels == ["trace"]
    with pytest.raises(wb.WorkbenchError, match="takes a list"):
        wb.compare("trace")
