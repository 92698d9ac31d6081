import contextlib
import pickle
import re
import shutil
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.browser.driving import bars, click_on, go_to, jupyterlab, settle, watched_page
from tests.importers.memory_snapshot.test_importer import SNAPSHOT
from tests.reports import MARKUP_NAME, Report
from tests.traces import imported, span, step

pytestmark = pytest.mark.xdist_group("JupyterLab")
expect.set_options(timeout=60_000)

MODEL = """\
%load_ext workbench
import torch

def model(x):
    y = x.relu()
    return (y @ y).sum()

x = torch.randn(300, 300, requires_grad=True)"""


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with jupyterlab(folder, WORKBENCH_STORE=str(folder / "store"), OMP_NUM_THREADS="1") as server:
        yield server


@pytest.fixture
def page(browser, lab):
    page = watched_page(browser, lab.origin)
    page.set_default_timeout(90_000)
    yield page
    assert page.problems == []
    page.close()


def test_from_the_magic_to_a_source_line_a_diff_a_report_and_a_saved_notebook(browser, lab, page):
    sizes = []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: sizes.append(len(frame))))
    cells = [
        MODEL,
        "%workbench --backends eager,aot_eager --name first --out run model(x)",
        "print(*map(run.show().selection.get, ['subgraph', 'backend', 'line']))",
        "run.show().selection = {'node': 'y'}",
        "run.diff()",
        "import workbench as wb\nwb.load('first')",
    ]
    lab.open(page, "first.ipynb", cells)
    lab.run(page, 0)
    app = (output := lab.run(page, 1)).locator(".wb-app")
    settle(page)
    run = wb.load("first", lab.folder / "store")
    expect(output.get_by_text(run.meta["headline"]).filter(visible=True)).to_have_count(1)

    click_on(bars(app).nth(1))
    expect(app.locator(".wb-inspector .wb-line.wb-selected")).to_contain_text("return (y @ y).sum()")
    expect(lab.run(page, 2)).to_have_text("g0.s0 aot_eager 6")
    lab.run(page, 3)
    expect(app.locator(".wb-chip")).to_contain_text("y · In [1], line 5")
    for tab, words in (
        ("Backends", "When compiling pays"),
        ("Graphs", "y = x.relu()"),
        ("Memory", "Alive at the peak"),
        ("Trace diff", "aten::matmul"),
        ("Trace", "aten::mm"),
    ):
        expect(go_to(app, tab)).to_contain_text(words)
    for key in "dd":  # In JupyterLab, this would delete the cell.
        app.locator(".wb-stage:visible").press(key)
    expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(len(cells))

    app.get_by_label("with source").uncheck()
    with page.expect_download() as download:
        app.get_by_role("button", name="Export report").click()
    report = Report(download.value.path())
    assert download.value.suggested_filename == "first.html"
    assert run.meta["headline"] in report.text and "y @ y" not in report.everything

    assert (large := sum(size > 1_000_000 for size in sizes)) == 2  # plotly.js, and the report
    expect(lab.run(page, 4).locator(".wb-app")).to_contain_text("Step time, in paired rounds")
    expect(bars(lab.run(page, 5)).first).to_be_attached()
    assert sum(size > 1_000_000 for size in sizes) == large
    lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator(".wb-app").last).to_have_attribute("data-theme", "dark")

    lab.command(page, "docmanager:save")
    assert (lab.folder / "first.ipynb").stat().st_size < 100_000
    saved = nbformat.read(lab.folder / "first.ipynb", as_version=4)
    # The edit makes the notebook untrusted, and the copy gets a new kernel that doesn't have the run.
    saved.cells[0].source = ""
    nbformat.write(saved, lab.folder / "saved.ipynb")
    lab.open(page, "saved.ipynb")
    expect(page.get_by_text(run.meta["headline"]).first).to_be_visible()
    assert (
        page.get_by_alt_text("Each subgraph against eager").first.evaluate("(image) => image.naturalWidth")
        == 900
    )


def test_stored_runs_are_filtered_diffed_compared_renamed_tagged_and_deleted(lab, page, tmp_path, store):
    for name, time in (("before", 30), ("after", 10), ("other", 20)):
        imported(tmp_path, [step(1, 0, 10 * time), span("aten::mm", 1, time)], f"{name}.json")
    shutil.copytree(store, store := lab.folder / "traces")
    ranks = Path(__file__).parents[1] / "record" / "format_2"
    twice = f"run = wb.load('two ranks', {str(ranks)!r})\ndisplay(run, run)"
    lab.open(page, "runs.ipynb", ["import workbench as wb\nwb.browse('traces')", twice])
    app = lab.run(page, 0).locator(".wb-app")

    def press(name):
        app.get_by_role("button", name=name, exact=True).click()

    for name in ("after", "before"):
        app.get_by_label(f"Tick {name}").check()
    press("Diff")
    expect(app.locator("h2:visible")).to_have_text("before → after")
    expect(app.get_by_text("Step time: 200 µs less")).to_be_visible()
    press("← Back")
    app.get_by_label("Tick all").check()
    press("Compare")
    expect(app.locator(".wb-table:visible td.wb-number")).to_have_text(["100 µs", "300 µs", "200 µs"])
    press("← Back")

    app.get_by_label("Tick all").uncheck()
    app.get_by_label("Tick before").check()
    for action, question, text in (
        ("Rename", "New name", MARKUP_NAME),
        ("Tag", "Tags, separated by commas", "old, slow"),
    ):
        press(action)
        app.get_by_label(question).fill("first")
        press("Save")
        expect(app.locator("form")).to_have_count(0)
        app.get_by_role("button", name=action).press("Enter")
        expect(app.get_by_label(question)).to_have_value("first")
        app.get_by_label(question).fill(text)
        page.keyboard.press("Enter")
        expect(app.locator("form")).to_have_count(0)
        expect(app.get_by_role("button", name=action)).to_be_focused()
    press("Rename")
    app.get_by_label("New name").fill("not saved")
    page.keyboard.press("Escape")
    expect(app.locator("form")).to_have_count(0)
    assert wb.load(MARKUP_NAME, store).tags == ("old", "slow")
    app.get_by_label("Tick other").check()
    app.get_by_role("searchbox").fill("SLOW")  # The filter unticks the runs that it hides.
    expect(app.locator(".wb-runs .wb-link")).to_have_text([MARKUP_NAME])
    press("Open")
    go_to(app, "Trace diff").get_by_label("To", exact=True).select_option(index=1)
    expect(app.get_by_text("Step time: 100 µs less")).to_be_visible()
    press("← Back")
    press("Delete")
    assert len(wb.runs(store)) == 3
    press("Yes, delete")
    expect(app.get_by_text("No run matches.")).to_be_visible()
    assert wb.runs(store).name.tolist() == ["other", "after"]

    # Two views of one widget, on different ranks, must not keep overwriting each other's selection.
    (views := lab.run(page, 1).locator(".wb-app")).last.get_by_role("tab").first.wait_for()
    expect(views.locator("h2")).to_have_count(2)
    views.first.get_by_label("Details of").select_option("rank 1")
    expect(views.first).to_contain_text("Rank 1 of 2")
    go_to(views.first, "Backends").locator("tr.wb-selectable").first.click()
    expect(views.locator(".wb-chip span")).to_have_count(1)


WAITING = """\
%load_ext workbench
import pathlib, time, torch

def waiting(gm, example_inputs):
    "Holds the compile of the whole step, which is the largest graph, until the test lets it go on."
    while len(gm.graph.nodes) > 20 and not pathlib.Path("go").exists():
        time.sleep(0.05)
    return gm

class Block(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu()

model, x = torch.nn.Sequential(*(Block(8, 8) for _ in range(8))), torch.randn(4, 8)
backends = {"eager": None, "waiting": waiting}"""


@pytest.mark.parametrize(("ending", "theme", "width"), [("go", "Light", 1280), ("interrupt", "Dark", 420)])
def test_the_widget_fills_in_while_the_cell_runs(lab, page, ending, theme, width):
    (lab.folder / "go").unlink(missing_ok=True)
    cells = [WAITING, f"%workbench --backends backends --name {ending} --out run model(x)"]
    lab.open(page, f"{ending}.ipynb", cells)
    lab.command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
    page.set_viewport_size({"width": width, "height": 900})
    lab.run(page, 0)
    page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex = 1")
    page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
    output = page.locator(".jp-Notebook .jp-Cell").nth(1).locator(".jp-OutputArea")
    app = output.locator(".wb-app")

    expect(output).to_contain_text("compiling and checking the whole step under waiting")
    expect(app).to_contain_text("estimate")
    expect(app).to_have_attribute("data-theme", theme.lower())
    expect(bars(app).first).to_be_visible()
    assert app.evaluate("app => app.scrollWidth <= app.clientWidth + 1")
    assert set(wb.load(ending, lab.folder / "store").totals.basis) == {"parts"}
    go_to(app, "Memory")
    expect(app).to_contain_text("This view opens when the run has ended.")
    go_to(app, "Backends")
    expect(app).to_contain_text("Subgraphs by backend")

    if ending == "go":
        (lab.folder / "go").touch()
    else:
        lab.command(page, "notebook:interrupt-kernel")
        expect(output).to_contain_text("KeyboardInterrupt")
    expect(page.locator(".jp-InputPrompt").nth(1)).to_have_text("[2]:")
    expect(app).to_have_count(1)
    expect(app.get_by_role("tab", name="Backends")).to_have_attribute("aria-selected", "true")
    expect(app).to_contain_text("Subgraphs by backend")
    expect(app.locator("header").get_by_text("incomplete")).to_have_count(0 if ending == "go" else 1)
    go_to(app, "Graphs")
    expect(app).not_to_contain_text("This view opens when the run has ended.")
    lab.command(page, "apputils:change-theme", theme="JupyterLab Light")


def test_cells_are_named_as_the_editor_shows_them_and_mistakes_are_short(browser, lab, page):
    quick = "%workbench --backends eager --no-end-to-end"
    broken = "def {}(x):\n    y = x.sin()\n    torch._dynamo.graph_break()\n    return {}(y)\n"
    (lab.folder / "oom.pickle").write_bytes(pickle.dumps(SNAPSHOT))
    cells = [
        "%load_ext workbench\nimport torch, workbench as wb\nfrom torch import nn\n"
        "model, x = nn.Sequential(nn.Linear(4, 8), nn.GELU()), torch.ones(3, 4)",
        f"\n\n{quick} model(x)",
        "%workbench_report model -o model.html",
        "\n\n" + broken.format("f", "torch.cos"),
        f"\n%{quick}\n\n\n{broken.format('g', 'f')}torch.compile(g, backend='eager')(x);",
        "%%workbench --backends eager --no-trace\nfor n in (2, 3, 5):\n    model(torch.ones(n, 4))",
        "%workbench model",
        f"{quick} model(torch.ones(3, 5))",
        "%workbench modle(x)",
        "for name in (None, None, 'twin'):\n    wb.import_snapshot('oom.pickle', name=name, store='twice')\n"
        "for _ in 'ab':\n    wb.estimate(model, (x,), store='twice')\nwb.browse('twice')",
    ]
    lab.open(page, "cells.ipynb", cells)
    lab.run(page, 0)
    app = lab.run(page, 1).locator(".wb-app")
    settle(page)
    click_on(bars(app).first)
    expect(app.locator(".wb-chip")).to_contain_text("In [2], line 3")
    expect(app.locator(".wb-inspector .wb-line.wb-selected")).to_contain_text(f"{quick} model(x)")
    expect(go_to(app, "Graphs")).to_contain_text("g0.s0 Sequential.forward")
    expect(lab.run(page, 2)).to_have_text("Report: model.html")

    lab.run(page, 3)
    graphs = go_to(lab.run(page, 4).locator(".wb-app"), "Graphs")
    for place in ("In [4], line 5", "In [5], line 7"):
        expect(graphs.get_by_role("row").filter(has_text=place).first).to_contain_text("graph_break()")
    app = lab.run(page, 5).locator(".wb-app")
    expect(app).to_contain_text("The 2 graphs ran at 3 sets of shapes")
    expect(app).not_to_contain_text("3 graphs")

    expect(lab.run(page, 6)).to_have_text(
        "UsageError: %workbench needs a call with its inputs. Write model(x)."
    )
    for position, error in ((7, "RuntimeError: mat1 and mat2"), (8, "NameError: name 'modle'")):
        expect(output := lab.run(page, position)).to_contain_text(error)
        expect(output).to_contain_text(f"Cell In[{position + 1}], line 1")
        expect(output).not_to_contain_text(
            re.compile(r"workbench[/\\]\w+[/\\]\w+\.py|IPython|run_line_magic")
        )

    expect(output := lab.run(page, 9)).to_contain_text("'oom' is stored already")
    expect(rows := output.locator(".wb-runs tbody tr")).to_have_count(4)
    assert len(set(rows.all_inner_texts())) == 4

    with contextlib.closing(watched_page(browser)) as report:
        report.goto((lab.folder / "model.html").as_uri())
        settle(report)
        click_on(bars(report.locator(".wb-app")).first)
        expect(report.locator(".wb-chip")).to_contain_text("In [2], line 3")
        report.goto(wb.load("g", lab.folder / "store").to_html(lab.folder / "g.html", source=False).as_uri())
        graphs = go_to(report.locator(".wb-app"), "Graphs")
        graphs.get_by_role("row").filter(has_text=re.compile(r"\[file \d\]:5")).first.click()
        expect(report.locator(".wb-inspector")).to_contain_text("This report leaves out code and paths.")
        assert report.problems == []
