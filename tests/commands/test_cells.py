"""What the magics say about a cell: its label, its lines and its errors."""

import pickle

import pytest
import torch
from IPython.utils.capture import capture_output

import workbench as wb
from tests.commands.test_magics import run_cell, shell  # noqa: F401
from tests.models import finding, line_of, profile
from tests.reports import Report

QUICK = "--backends eager --no-end-to-end --no-trace --no-memory --out r"
BROKEN = "def f(x):\n    y = x.sin()\n    torch._dynamo.graph_break()\n    return y.cos()\n"


@pytest.fixture
def notebook(shell):  # noqa: F811
    shell.user_ns.update(wb=wb, net=torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.GELU()))
    shell.run_line_magic("colors", "nocolor")
    return shell


def places(table):
    return set(zip(table.file, table.line, strict=True))


def shown_error(notebook, text):
    with capture_output() as output:
        assert not notebook.run_cell(text, store_history=True).success
    return output.stdout


def test_a_built_in_layer_names_its_graph_and_leads_to_the_magics_line(notebook, tmp_path):
    run_cell(notebook, "pass")
    run_cell(notebook, "\n\ny = 1\n%workbench --backends eager --out r net(x)")
    run = wb.load("Sequential")
    assert run.graphs.function.tolist() == ["Sequential.forward"]
    for table in (run.graphs, run.nodes, run.events.dropna(subset="nodes"), run.memory.dropna(subset="file")):
        assert places(table) == {("In [2]", 4)}
    assert run.sources.query("line == 4").text.tolist() == ["%workbench --backends eager --out r net(x)"]
    assert "# File: In [2]:4 in" in run.code("g0.s0")


@pytest.mark.parametrize("layer", [torch.nn.Linear(4, 4), torch.nn.TransformerEncoderLayer(4, 2, 8)])
def test_in_a_script_a_built_in_layer_leads_to_the_line_that_calls_it(layer):
    def script():
        first = wb.profile(layer, (torch.ones(3, 4),), backends=())
        with wb.capture(backends=()) as recording:
            layer(torch.ones(3, 4))
        return first, recording.run

    for run, text in zip(script(), ("wb.profile(", "  layer("), strict=True):
        assert run.graphs.function.tolist() == [f"{type(layer).__name__}.forward"]
        assert places(run.nodes) == {(__file__, line_of(script, text))}


def test_a_models_variable_stands_for_its_newest_run(notebook, tmp_path):
    run_cell(notebook, "other = torch.nn.Sequential(torch.nn.Tanh())")
    profile(torch.sin, torch.ones(2), backends=(), name="net")
    ids = {}
    for name, text in (
        ("net", f"%workbench {QUICK} net(x).sum()"),
        ("other", f"%%workbench {QUICK}\nother(x)"),
    ):
        run_cell(notebook, text)
        ids[name] = notebook.user_ns["r"].id
    ids["model.head"] = profile(torch.sin, torch.ones(2), backends=(), name="model.head").id
    for name, run_id in ids.items():
        run_cell(notebook, f"%workbench_report {name} -o {tmp_path}/r.html")
        assert run_id in Report(tmp_path / "r.html").text


@pytest.mark.parametrize(
    "top",
    [
        "\n\n",
        "  \n\t\n# a comment\n\n",
        "\n%precision \\\n  3\n",
        "z = 1 + \\\n  2\n",
        "\n%%capture\n\n",
        f"\n\n%%workbench {QUICK}\n\n\n",
    ],
)
def test_a_break_has_the_line_that_the_editor_shows(notebook, top):
    cell = f"{top}{BROKEN}torch.compile(f, backend='eager')(x)"
    run_cell(notebook, cell)
    if "workbench" not in top:
        run_cell(notebook, "r = wb.profile(f, (x,), backends=())")
    run, line = wb.load(notebook.user_ns["r"].id), cell.splitlines().index(BROKEN.splitlines()[2]) + 1
    assert places(run.breaks) == places(run.findings.query("code == 'graph-break'")) == {("In [1]", line)}
    assert all(cell.splitlines()[row.line - 1] == row.text for row in run.sources.itertuples())
    assert line in run.sources.line.tolist()


def test_findings_from_several_cells_each_name_theirs(notebook, tmp_path):
    run_cell(notebook, BROKEN)
    run_cell(notebook, "\ndef g(x):\n    print(end='')\n    return f(x + 1)")
    run_cell(notebook, f"%workbench {QUICK} g(x)")
    report = Report(wb.load("g").to_html(tmp_path / "r.html"))
    assert "In [1], line 3" in report.text and "In [2], line 3" in report.text
    assert "ipython-input" not in report.everything and "notebook cell" not in report.everything


def test_a_cell_that_is_run_again_holds_the_same_memory_in_a_diff(notebook):
    for name in "ab":
        run_cell(notebook, f"%workbench --backends eager --name {name} net(x)")
    owners = wb.diff("a", "b").memory
    assert owners.file.notna().any() and not owners.delta_bytes.any()


@pytest.mark.parametrize(
    ("sizes", "words"), [("2, 3, 5", "The 2 graphs ran at 3 sets"), ("2, 3", "are 2 graphs")]
)
def test_a_graph_at_several_shapes_counts_once(notebook, sizes, words):
    options = "--backends eager --no-trace --out r"
    summary, _ = run_cell(notebook, f"%%workbench {options}\nfor n in ({sizes}):\n    net(torch.ones(n, 4))")
    assert "2 graphs, " in summary["text/html"]
    assert words in finding(notebook.user_ns["r"], "memory-by-graph").message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("net", "Write net(x)."),
        ("net[0].forward", "Write net[0].forward(x)."),
        ("torch.compile(net)", "Write torch.compile(net)(x)."),
        ("net.eval()", "Write net.eval()(x)."),
        ("torch.nn.GELU()", "Write torch.nn.GELU()(x)."),
        ("lambda: net(x)", "without the lambda: net(x)"),
        ("x", "such as model(x)"),
        ("--backend eager net(x)", "Did you mean '--backends'"),
    ],
)
def test_a_missing_call_is_one_line_and_no_run(notebook, text, words):
    (line,) = shown_error(notebook, f"%workbench {text}").strip().splitlines()
    assert words in line and wb.runs().empty


@pytest.mark.parametrize("magic", [f"%workbench {QUICK} ", f"%%workbench {QUICK}\n"])
@pytest.mark.parametrize(
    "code",
    ["net(torch.randn(3, 5))", "nett(x)", "net(y)", "torch.mm(x, x)", "net(x)[9]", "wrapping(x)", "net(x x)"],
)
def test_an_error_has_the_frames_that_it_has_without_the_magic(notebook, magic, code):
    run_cell(
        notebook, "def wrapping(x):\n  try: x @ x\n  except Exception as e: raise KeyError('mine') from e"
    )

    def frames(text):
        lines = text.strip().splitlines()
        starts = (line.strip() for line in lines if line.strip().startswith(("File ", "Cell ")))
        # A module's call takes another path through module.py while there is a global hook.
        kept = (line for line in starts if "nn/modules/module.py" not in line)
        return [line if line.startswith("File") else "Cell" for line in kept], lines[-1]

    plain, number = shown_error(notebook, code), notebook.execution_count
    under_the_magic = shown_error(notebook, magic + code)
    assert frames(under_the_magic) == frames(plain)
    assert f"Cell In[{number}], line {magic.count(chr(10)) + 1}" in under_the_magic


def test_the_error_itself_is_unchanged_and_a_fault_of_ours_keeps_its_frames(notebook, monkeypatch):
    with pytest.raises(RuntimeError, match="shapes") as raised:
        notebook.run_line_magic("workbench", f"{QUICK} torch.mm(x, x)")
    assert pickle.loads(pickle.dumps(raised.value)).args == raised.value.args
    monkeypatch.setattr("workbench.session.session.capture_step", None)
    assert "session.py" in shown_error(notebook, f"%workbench {QUICK} net(x)")
