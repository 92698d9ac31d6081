import pytest
import torch
from torch import nn

from tests.models import Block, Spy, Tower, assert_all_ok, finding, profile


def subgraphs(model, *args, **options):
    return profile(model, *(args or [torch.randn(3, 4)]), backends=(), **options).subgraphs


@pytest.mark.parametrize("split", ["auto", "module"])
def test_repeated_blocks_and_what_lies_around_them(split):
    assert subgraphs(Tower(), split=split)[
        ["label", "reason", "nodes", "measured_as"]
    ].to_numpy().tolist() == [
        ["stem", "before the first repeated block", 1, "g0.s0"],
        ["blocks.0", "repeated block Block", 4, "g0.s1"],
        ["blocks.1", "repeated block Block", 4, "g0.s1"],
        ["blocks.2", "repeated block Block", 4, "g0.s1"],
        ["head", "after the last repeated block", 1, "g0.s4"],
    ]


def test_graph_leaves_the_graph_whole():
    assert subgraphs(Tower(), split="graph")[["label", "nodes"]].to_numpy().tolist() == [["forward", 14]]


def test_without_repeats_auto_leaves_the_graph_whole_and_module_cuts_at_the_top_modules():
    assert list(subgraphs(Tower(layers=1)).reason) == ["the whole graph: no block repeats in it"]
    assert list(subgraphs(Tower(layers=1), split="module").label) == ["stem", "blocks.0", "head"]


def test_blocks_are_found_below_stages_that_differ():
    def stage(before, width):
        return nn.Sequential(nn.Linear(before, width), Block(width), Block(width))

    table = subgraphs(nn.Sequential(stage(4, 8), stage(8, 16)))
    assert list(table.label) == ["0.0", "0.1", "0.2", "1.0", "1.1", "1.2"]
    assert table.fingerprint.nunique() == 4


def test_blocks_are_found_though_each_has_a_dynamic_size_of_its_own():
    class Caching(Block):
        def forward(self, x, cache):
            return super().forward(x) + torch.cat([cache, x]).sum(0)

    layers = nn.ModuleList(Caching(4) for _ in range(3))

    def decode(x, caches):
        for layer, cache in zip(layers, caches, strict=True):
            x = layer(x, cache)
        return x

    caches = [torch.randn(5, 4) for _ in layers]
    for cache in caches:
        torch._dynamo.mark_dynamic(cache, 0)
    assert list(subgraphs(decode, torch.randn(1, 4), caches).reason) == ["repeated block Caching"] * 3


def test_blocks_that_share_a_symbolic_float_are_one_subgraph_that_is_named_for_all():
    class Scaling(Block):
        def forward(self, x):
            return super().forward(x) * (len(x) / 7)

    model = nn.Sequential(*(Scaling(4) for _ in range(3)), nn.Linear(4, 2))
    table = subgraphs(model, dynamic=True)
    assert list(table.label) == ["0 to 2", "3"]
    assert table.reason[0].startswith("repeated block Scaling, and what follows")


def test_a_block_that_is_called_twice_is_two_equal_subgraphs():
    block = Block(4)
    table = subgraphs(lambda x: block(block(x)), torch.randn(3, 4, requires_grad=True))
    assert list(table.measured_as) == ["g0.s0", "g0.s0"]


def test_a_function_cuts_wherever_its_label_changes():
    def by_kind(node):
        return "matmul" if "linear" in str(node.target) else "rest"

    table = subgraphs(Tower(layers=1), split=by_kind)
    assert list(table.label) == ["matmul", "rest", "matmul"]
    assert table.reason[1] == "labelled 'rest' by by_kind"


def test_equal_subgraphs_are_compiled_and_measured_once():
    spy = Spy()
    run = profile(Tower(layers=6), torch.randn(3, 4), backends={"eager": None, "spy": spy}, end_to_end=False)

    assert_all_ok(run)
    assert len(spy.graphs) == 3
    blocks = run.timings.merge(run.subgraphs[run.subgraphs.label.str.startswith("blocks")], on="subgraph")
    assert len(blocks) == 6 * 2 * 2
    assert set(blocks.groupby(["backend", "phase"]).median_us.nunique()) == {1}


class Scaled(nn.Module):
    def __init__(self, scale, frozen=False):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.ones(4), requires_grad=not frozen), scale

    def forward(self, x):
        return (x * self.weight).relu() * self.scale


@pytest.mark.parametrize(("other", "distinct"), [(Scaled(2), 1), (Scaled(3), 2), (Scaled(2, frozen=True), 2)])
def test_constants_and_need_of_gradients_are_part_of_the_fingerprint(other, distinct):
    table = subgraphs(nn.Sequential(Scaled(2), other), torch.randn(3, 4, requires_grad=True))
    assert (len(table), table.fingerprint.nunique()) == (2, distinct)


def test_layout_and_autocast_are_part_of_the_fingerprint():
    def same_product(a, b, c, d):
        with torch.autocast("cpu"):
            first = a @ a
        return first, b @ b, c @ c, d @ d

    square = [torch.ones(4, 4), torch.ones(4, 4), torch.ones(4, 4).t(), torch.ones(4, 4)]
    table = subgraphs(same_product, *square, split=lambda node: node.name)
    assert list(table.measured_as) == ["g0.s0", "g0.s1", "g0.s2", "g0.s1"]


@pytest.mark.parametrize(
    ("pattern", "labels"),
    [
        ("blocks.1", {"blocks.1"}),
        ("blocks.*", {"blocks.0", "blocks.1", "blocks.2"}),
        ("st|ead", {"stem", "head"}),
    ],
)
def test_only_picks_subgraphs_by_label(pattern, labels):
    run = profile(Tower(), torch.randn(3, 4), backends=("eager",), only=pattern)
    rows = run.timings.merge(run.subgraphs, on="subgraph")
    assert set(rows[rows.status == "ok"].label) == labels
    assert set(rows[~rows.label.isin(labels)].status) == {"skipped"}
    assert rows[rows.status == "skipped"].median_us.isna().all()
    assert run.totals.parts_us.isna().all()
    assert run.totals.step_us.notna().all()


def test_a_model_whose_argument_breaks_the_graph_goes_by_its_class():
    model, load = Tower(), torch.compiler.disable(lambda: torch.ones(3, 4))
    run = profile(lambda: model(load()), backends=())
    assert list(run.subgraphs.label)[:2] == ["Tower.stem", "Tower.blocks.0"]


def test_a_pattern_that_matches_nothing_lists_the_labels():
    run = profile(Tower(), torch.randn(3, 4), backends=("eager",), only="decoder[", end_to_end=False)
    assert "blocks.0" in finding(run, "only-unmatched").fix
    assert "doesn't match only='decoder['" in run.meta["headline"]
