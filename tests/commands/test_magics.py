import json
import os
import signal
import tempfile
import time
import urllib.request

import nbformat
import pytest
import torch
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from nbclient import NotebookClient
from tensorboard import manager

import workbench as wb
from tests.models import Tower, assert_all_ok, distorting
from tests.traces import imported, span, step

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    shell = InteractiveShell.instance()
    shell.user_ns.update(torch=torch, model=Tower(layers=2), x=torch.randn(3, 4))
    shell.run_line_magic("load_ext", "workbench")
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()


def run_cell(shell, text):
    with capture_output() as output:
        shell.run_cell(text, store_history=True).raise_error()
    return [each.data for each in output.outputs]


def test_the_line_magic_shows_the_run_and_binds_it(shell):
    summary, widget = run_cell(
        shell,
        "%workbench --backends eager,aot_eager --split=graph --name 'my run' "
        "--no-end-to-end --out r model(x)",
    )
    run = shell.user_ns["r"]
    assert_all_ok(run)
    assert (run.name, len(run.subgraphs), run.meta["options"]["end_to_end"]) == ("my run", 1, False)
    assert run.meta["headline"] in summary["text/html"]
    assert "aot_eager" in summary["text/plain"]
    assert widget[WIDGET]["model_id"] == run.show().model_id


def test_a_call_of_a_model_has_its_arguments_evaluated_once(shell):
    run_cell(shell, "made = []\ndef batch():\n    made.append(1)\n    return x\nmodel.eval();")
    run_cell(shell, "%workbench --backends eager --out r model(**{'x': batch()})")
    assert shell.user_ns["made"] == [1]
    assert "eval mode" in shell.user_ns["r"].meta["step"]


@pytest.mark.parametrize(
    ("expression", "last"),
    [("model(x).sum()", "sum"), ("torch.nn.Tanh()(model(x))", "tanh"), ("torch.relu(model(x * 2))", "relu")],
)
def test_a_larger_expression_is_profiled_whole(shell, expression, last):
    run_cell(shell, f"%workbench --backends eager --out r {expression}")
    targets = shell.user_ns["r"].nodes.target.tolist()
    assert (targets.count("linear"), targets[-1]) == (4, last)
    assert shell.user_ns["model"].head.weight.grad is None


def test_options_can_name_variables(shell):
    shell.user_ns.update(
        mine={"e": None, "wrong": distorting(torch.neg)}, mean=torch.mean, whole=lambda node: "all"
    )
    run_cell(shell, "%workbench --backends mine --loss mean --split whole --out r model(x)")
    run = shell.user_ns["r"]
    assert (run.totals.status.tolist(), run.subgraphs.label.tolist()) == (["ok", "mismatch"], ["all"])
    assert "loss(output)" in run.meta["step"]


def test_the_cell_magic_runs_the_cell_once_and_profiles_what_it_called(shell):
    run_cell(shell, "count = 0")
    outputs = run_cell(
        shell,
        """%%workbench --backends eager,aot_eager --split graph --out r
count += 1
@torch.compile(backend="eager")
def squash(y):
    y = y.tanh()
    torch._dynamo.graph_break()
    return y.sum()
squash(model(x)).backward()
"the last value"
""",
    )
    run = shell.user_ns["r"]
    assert_all_ok(run)
    assert shell.user_ns["count"] == 1
    assert shell.user_ns["model"].head.bias.grad is not None
    assert run.graphs.function.tolist() == ["forward", "squash", "squash"]
    assert run.subgraphs.backward_calls.tolist() == [1, 1, 1]
    assert run.breaks[["line", "code"]].to_numpy().tolist() == [[6, "torch._dynamo.graph_break()"]]
    assert outputs[0]["text/plain"] == "'the last value'"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("%workbench --backend eager model(ran())", "Did you mean '--backends'"),
        ("%workbench --backends inducter model(ran())", "Did you mean 'inductor'"),
        ("%workbench --budget-s soon model(ran())", "needs a number"),
        ("%workbench --out 1st model(ran())", "variable name"),
        ("%workbench_diff a b --out class", "variable name"),
        ("%workbench --name", "needs a value"),
        ("%workbench", "needs an expression"),
        ("%%workbench --split modul\nran()", "Did you mean 'module'"),
        ("%%workbench model(x)\nran()", "only options"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_runs(shell, text, words):
    shell.user_ns["ran"] = pytest.fail
    with pytest.raises(wb.WorkbenchError, match=words):
        run_cell(shell, text)


def test_the_cells_own_exception_comes_through(shell):
    with pytest.raises(ZeroDivisionError):
        run_cell(shell, "%%workbench\nbefore = 1\n1 / 0")
    assert shell.user_ns["before"] == 1


@pytest.mark.slow
def test_the_quick_start_notebook_runs_in_a_real_kernel(request, tmp_path, monkeypatch):
    notebook = nbformat.read(request.config.rootpath / "notebooks" / "quick_start.ipynb", as_version=4)
    for cell in notebook.cells:  # `make notebooks` runs it as it is, with Inductor.
        cell.source = cell.source.replace("%workbench --name", "%workbench --backends eager,aot_eager --name")
        cell.source = cell.source.replace("inductor", "aot_eager").replace("(2, 8, 128)", "(2, 1, 16)")
    notebook.cells[1].source += "\nfrom workbench.measure import paired\npaired.PATIENCE_S = 0"
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    updates = []

    class Client(NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] == "update_display_data":
                updates.append(message["content"]["data"]["text/plain"])
            return super().process_message(message, cell, index)

    Client(notebook, timeout=500, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert sum(WIDGET in output.get("data", ()) for output in outputs) == 3
    assert not [output for output in outputs if output.get("name") == "stderr"]
    assert any("under aot_eager" in line for line in updates)
    assert updates[-1] == ""
    for run_id in wb.runs().id:
        assert_all_ok(wb.load(run_id))
    assert (tmp_path / "quick-start.html").exists()


def test_the_diff_and_report_magics_take_variables_and_names(shell, tmp_path):
    run_cell(shell, "%workbench --backends eager,aot_eager --no-end-to-end --name 'my run' --out r model(x)")
    shown, _ = run_cell(shell, "%workbench_diff r --backends aot_eager,eager --out d  # backwards")
    assert (shell.user_ns["d"].a, shell.user_ns["d"].b) == ("aot_eager", "eager")
    assert "aot_eager → eager" in shown["text/html"]
    run_cell(shell, f"%workbench_report 'my run' -o '{tmp_path}/a b.html' --no-source")
    assert "models.py" not in (tmp_path / "a b.html").read_text()
    run_cell(shell, "%workbench --backends eager --no-end-to-end --name other model(x)")
    run_cell(shell, f"%workbench_report r other -o {tmp_path}/both.html")
    assert "<title>2 runs" in (tmp_path / "both.html").read_text()
    assert "my run" in run_cell(shell, "%workbench_runs")[0]["text/html"]
    with pytest.raises(UsageError, match="required: RUN"):
        shell.run_line_magic("workbench_diff", "")


@pytest.fixture
def short_temporary_folder(monkeypatch):
    """torch-tb-profiler makes a Unix socket there, whose path can have at most 107 bytes."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        monkeypatch.setattr("tempfile.tempdir", folder)
        monkeypatch.setenv("TMPDIR", folder)
        yield


def test_the_tensorboard_magic_starts_a_server_that_has_the_run(shell, tmp_path, short_temporary_folder):
    imported(tmp_path, [step(1, 0, 100), span("aten::mm", 10, 30)])
    run_cell(shell, "%workbench_tensorboard trace --port 0")
    (server,) = manager.get_all()

    def ask(path):
        url = f"http://127.0.0.1:{server.port}/data/plugin/pytorch_profiler/{path}"
        return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url))

    try:
        for _ in range(300):
            if runs := ask("runs")["runs"]:
                break
            time.sleep(0.2)
        table = ask(f"operation/table?run={runs[0]}&worker=rank0&span=default&group_by=Operation")
    finally:
        os.kill(server.pid, signal.SIGTERM)
    assert [(row["name"], row["host_self_duration"]) for row in table["data"]] == [("aten::mm", 30)]


def test_the_magic_for_tuning_shows_the_recipe_and_binds_the_run(shell, monkeypatch):
    monkeypatch.setattr("workbench.tuning.trial_host.Worker", None)
    line = "%workbench_tune --goal memory --memory-limit 1GiB --budget-s 0 --no-trace --out r model(x)"
    summary, _ = run_cell(shell, line)
    about = shell.user_ns["r"].meta["tune"]
    assert (about["goal"], about["memory_limit"], about["budget_s"]) == ("memory", 2**30, 0)
    assert "optimize" in summary["text/html"]
    with pytest.raises(UsageError, match="Unknown option '--split'"):
        shell.run_line_magic("workbench_tune", "--split graph model(x)")
