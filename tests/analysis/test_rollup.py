from workbench.analysis.rollup import rollup
from workbench.record.schema import make_table

COUNTED = {"fwd_flops": 100, "fwd_out_bytes": 8}


def by_module(first, second):
    """Rolls up a model with two modules, each of which is a one-node subgraph that is called twice."""
    nodes = [{"subgraph": name, "module": name, **costs} for name, costs in (("a", first), ("b", second))]
    subgraphs = [{"subgraph": name, "calls": 2, "backward_calls": 0} for name in "ab"]
    tables = make_table("nodes", nodes), make_table("subgraphs", subgraphs)
    table = rollup(*tables, {}, "module", has_breaks=False)
    return table.set_index("module")[["fwd_flops", "fwd_out_bytes", "fwd_us", "flops_per_s"]].fillna(-1)


def test_a_module_with_a_skipped_node_has_no_sums():
    table = by_module({**COUNTED, "fwd_us": 5}, {})
    assert table.loc["a"].tolist() == [200, 8, 10, 2e7]
    assert table.loc[""].tolist() == [-1, -1, -1, -1]


def test_the_flops_of_all_nodes_arent_divided_by_the_time_of_some():
    assert by_module({**COUNTED, "fwd_us": 5}, COUNTED).loc[""].tolist() == [400, 16, -1, -1]
