import json
import os
import subprocess
import sys

import pytest

from tests.processes import on_one_worker, run_python

OPTIONS = "-s", "-p", "no:logging"
SUITE = """
import pytest, torch
from workbench.measure import paired

paired.PATIENCE_S = 0.0

def two_graphs(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return y.cos()

def test_model(workbench_benchmark):
    x = torch.ones(4, requires_grad=True)
    run = workbench_benchmark(two_graphs, (x,), backends=("eager", "aot_eager"))
    print("median", run.timings.median_us[0])

def test_wrong(workbench_benchmark):
    workbench_benchmark(torch.sin, (torch.ones(4),), backends={"liar": lambda gm: lambda x: [x]})
"""


@pytest.fixture(autouse=True)
def outside_xdist(monkeypatch):
    """pytest-benchmark switches itself off in a worker of pytest-xdist, as this suite's processes are."""
    for name in [name for name in os.environ if name.startswith("PYTEST_") and name != "PYTEST_CURRENT_TEST"]:
        monkeypatch.delenv(name)


@on_one_worker
def test_each_graph_subgraph_and_backend_is_a_benchmark_that_can_be_grouped(tmp_path):
    pytest.importorskip("pytest_benchmark")
    options = "--benchmark-json=out.json", "--benchmark-group-by=param:graph,param:subgraph"
    (tmp_path / "test_suite.py").write_text(SUITE)
    output = run_python("import pytest; pytest.main()", *OPTIONS, *options, cwd=tmp_path).stdout

    results = json.loads((tmp_path / "out.json").read_text())["benchmarks"]
    assert [result["name"] for result in results] == [
        f"test_model[{graph}-{graph}.s0-{backend}-{phase}]"
        for graph in ("g0", "g1")
        for backend in ("eager", "aot_eager")
        for phase in ("forward", "backward")
    ]
    assert results[0]["stats"]["median"] * 1e6 == pytest.approx(float(output.split("median ")[1].split()[0]))
    assert "benchmark 'graph=g1 subgraph=g1.s0': 4 tests" in output
    assert "1 failed, 1 passed" in output
    assert "liar gives wrong values" in output


def test_other_suites_import_nothing_for_it(tmp_path):
    suite = """
import sys
def test_light():
    loaded = {name for name in sys.modules if name.startswith("workbench")}
    assert loaded == {"workbench", "workbench.pytest_plugin"}
    assert not {"torch", "pandas"} & set(sys.modules)
def test_without_pytest_benchmark(workbench_benchmark):
    pass
"""
    (tmp_path / "test_suite.py").write_text(suite)
    command = [sys.executable, "-m", "pytest", *OPTIONS, "-p", "no:benchmark"]
    assert (
        "1 passed, 1 skipped" in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    )
