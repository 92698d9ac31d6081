import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Block, Tower, profile
from tests.reports import Report
from tests.traces import imported, span
from workbench.record.schema import make_table
from workbench.views.drawing import costs, groups, layout_library
from workbench.views.drawing.boxes import graphs_of
from workbench.views.pages.graphs import graphs_view
from workbench.views.pages.site import Site


def outline(group):
    """The titles of the groups inside, where a sequence of equal blocks has its count."""
    inside = [child for child in group.children if isinstance(child, groups.Group)]
    return [(child.title, child.repeats) if child.repeats else child.title for child in inside]


def boxes_in(group):
    return [n for child in group.children for n in ([child] if isinstance(child, int) else boxes_in(child))]


def test_equal_blocks_form_one_group_and_a_block_of_another_shape_stays_apart():
    blocks = [Block(8), Block(8), nn.Linear(8, 4), Block(4), Block(4), Block(4)]
    (graph,) = graphs_of(wb.estimate(nn.Sequential(*blocks[:2], Block(8), *blocks[2:]), (torch.ones(2, 8),)))
    assert outline(groups.nested(graph)) == [("0 to 2", 3), ("4 to 6", 3)]


def test_blocks_with_the_same_operators_in_another_wiring_are_not_equal():
    class Wired(nn.Module):
        def __init__(self, skips):
            super().__init__()
            self.skips = skips

        def forward(self, x):
            y = x.sin()
            return y.cos() + (x if self.skips else y)

    model = nn.Sequential(Wired(True), Wired(False), Wired(False))
    (graph,) = graphs_of(wb.estimate(model, (torch.ones(2),)))
    assert outline(groups.nested(graph)) == ["0", ("1 to 2", 2)]


@pytest.mark.parametrize("split", ["auto", "graph", "module", lambda node: node.name])
def test_under_any_split_each_box_is_drawn_once_and_each_subgraph_has_its_outline(split):
    run = profile(Tower(), torch.ones(2, 4), backends=(), split=split)
    (graph,) = graphs_of(run)
    root = groups.nested(graph)
    assert sorted(boxes_in(root)) == list(range(len(graph.boxes)))
    outlined = {
        group.subgraph: [graph.boxes[n].name for n in boxes_in(group)]
        for group in groups._walk(root)
        if group.subgraph
    }
    expected = {name: list(nodes.node) for name, nodes in run.nodes.groupby("subgraph")}
    assert outlined == (expected if len(expected) > 1 else {})


def test_a_long_graph_without_modules_is_cut_into_groups_with_its_inputs_and_outputs():
    (graph,) = graphs_of(wb.estimate(lambda xs: [x.sin() for x in xs], ([*torch.ones(200, 2)],)))
    root = groups.nested(graph)
    assert sorted(boxes_in(root)) == list(range(600))
    assert max(len(group.children) for group in groups._walk(root)) <= 150


def test_nodes_share_their_kernels_time_and_an_untraced_subgraph_has_none():
    run = profile(Tower(layers=2), torch.ones(2, 4), backends=())
    (graph,) = graphs_of(run)
    linear, norm, relu, add = run.nodes.node[run.nodes.subgraph == "g0.s1"]
    common = {"backend": "b", "phase": "forward", "subgraph": "g0.s1", "kind": "kernel", "device": "cpu"}
    events = [
        {**common, "name": "fused", "nodes": f"{relu},{add}", "self_us": 30},
        {**common, "name": "mm", "nodes": linear, "self_us": 7},
        {**common, "name": "wrapper", "self_us": 100},
        {**common, "name": "mm", "nodes": norm, "self_us": 9, "phase": "backward"},
    ]
    work = costs.traced_work(SimpleNamespace(events=make_table("events", events)))
    assert costs.times(graph, work, "b", "forward") == {
        "times_us": [None, 7, 0, 15, 15, *[None] * 5],
        "kernels": [{"name": "fused", "nodes": (3, 4), "time_us": 30}],
    }
    assert set(costs.allocated_bytes(graph, "forward")) == {None}


def test_a_run_from_before_edges_says_why_it_has_no_drawing():
    stored = (Path(__file__).parents[1] / "record").glob("format_*/*/manifest.json")
    runs = [run for run in (wb.Run(file.parent).rank() for file in stored) if len(run.nodes)]
    assert len(runs) > 1
    for run in runs:
        assert run.edges.empty
        assert "stored before the workbench kept" in json.dumps(graphs_view(Site(is_live=True), run))


def test_without_the_layout_library_the_view_names_the_package(run, monkeypatch):
    monkeypatch.setattr(layout_library.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr("workbench.views.pages.drawing.dagre_script", layout_library.dagre_script.__wrapped__)
    assert "pip install netron" in json.dumps(graphs_view(Site(is_live=True), run))


def test_only_a_report_with_a_drawing_holds_the_layout_library(run, tmp_path):
    trace = imported(tmp_path, [span("aten::mm", 0, 5)])
    assert "dagre" not in Report(trace.to_html(tmp_path / "trace.html")).documents
    assert "MIT License" in Report(run.to_html(tmp_path / "run.html")).documents["dagre"]
