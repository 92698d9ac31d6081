import re

import pytest
import torch
from playwright.sync_api import expect

import workbench as wb
from tests.browser.driving import go_to, jupyterlab, settle, watched_page
from tests.models import Block, Tower, line_of
from tests.reports import MARKUP_NAME, varied_run
from tests.stored import stored_run
from workbench import units

pytestmark = pytest.mark.xdist_group("summary and source in a browser")
expect.set_options(timeout=60_000)
LOOKS = [(1280, "light"), (420, "dark")]


@pytest.fixture(scope="module")
def run(browser, tmp_path_factory):
    return varied_run(tmp_path_factory.mktemp("store"))


def sentence(app, topic):
    return go_to(app, "Summary").locator(f"dt:text-is('{topic}') + dd")


def follow_the_sentences(app):
    expect(app.locator("dt")).to_have_text(["Time", "Backend", "Why", "Results", "Memory", "Next"])
    for topic, tab, heading in (
        ("Time", "Backends", "Subgraphs by backend"),
        ("Why", "Backends", "Where the time is"),
        ("Results", "Backends", "Results against eager's"),
        ("Memory", "Memory", "Alive at the peak"),
    ):
        sentence(app, topic).get_by_role("button").first.click()
        expect(app.get_by_role("tab", selected=True)).to_have_text(tab)
        expect(app.get_by_role("heading", name=heading)).to_be_in_viewport()
        if tab == "Backends":
            expect(app.locator(".wb-chip span")).to_be_visible()
    (link := sentence(app, "Time").get_by_role("button").last).scroll_into_view_if_needed()
    line = link.inner_text().rpartition(":")[2]
    link.click()
    expect(selected := app.locator(".wb-source-line.wb-selected .wb-gutter")).to_have_text(line)
    expect(selected).to_be_in_viewport()


def use_the_source(app, run):
    view, inner = go_to(app, "Source"), line_of(Block.forward, "relu")
    events = run.events.query("backend == 'eager' and kind == 'op' and line == @inner")
    call = view.locator(".wb-source-line", has_text="x = block(x)")
    expect(call.locator(".wb-figure").first).to_have_text(units.duration(events.self_us.sum()))
    expect(view.locator(".wb-source-head .wb-figure")).to_have_text(
        ["eager", MARKUP_NAME, "At peak", "Allocated"]
    )
    call.click()
    view.locator(".wb-line-details .wb-cost").click()
    expect(app.locator(".wb-chip")).to_contain_text(f"models.py:{inner}")
    view.get_by_label("Count").select_option(index=1)
    expect(call.locator(".wb-figure").first).to_have_text("")
    view.locator(".wb-source-line", has_text="graph_break()").get_by_text("break", exact=True).click()
    expect(view.locator(".wb-line-details")).to_contain_text("Time outside graphs")
    view.get_by_role("group", name="Annotated source").press("ArrowUp")
    expect(view.locator(".wb-source-line.wb-selected")).to_contain_text("y = x.sin()")
    expect(go_to(app, "Graphs").locator(".wb-code .wb-selected").first).to_contain_text("y = x.sin()")


@pytest.mark.parametrize(("width", "theme"), LOOKS)
def test_in_a_report_the_sentences_lead_to_their_evidence_and_the_source_is_annotated(
    opened, run, width, theme
):
    app = opened(run, width, theme)
    expect(app.locator(".wb-finding-cost").first).to_have_text(
        f"{units.duration(run.breaks.cost_us[0])} per step"
    )
    follow_the_sentences(app)
    use_the_source(app, run)


def test_the_same_holds_in_the_widget_in_both_themes_and_in_a_narrow_window(browser, run, tmp_path):
    with jupyterlab(tmp_path) as lab:
        page = watched_page(browser, lab.origin)
        page.set_default_timeout(90_000)
        select = "run.show().selection = {'node': 'cos'}"
        lab.open(page, "a.ipynb", [f"import workbench as wb\nrun = wb.Run({str(run.path)!r})\nrun", select])
        app = lab.run(page, 0).locator(".wb-app")
        settle(page)
        follow_the_sentences(app)
        lab.run(page, 1)
        expect(app.locator(".wb-source-line.wb-selected")).to_contain_text("y.cos()")
        lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(app).to_have_attribute("data-theme", "dark")
        page.set_viewport_size({"width": 420, "height": 800})
        use_the_source(app, run)
        go_to(app, "Source")
        assert app.evaluate("(app) => app.scrollWidth <= app.clientWidth")
        assert page.problems == []
        page.close()


def test_a_watched_job_opens_in_a_narrow_window_and_its_call_of_the_model_has_the_time(opened):
    model = Tower(1)
    with wb.capture(backends=("eager",)) as recording:
        for _ in range(3):
            model(torch.ones(2, 4)).sum().backward()
    app = opened(recording.run, 420)
    expect(sentence(app, "Time")).to_contain_text("A real step takes")
    call = go_to(app, "Source").locator(".wb-source-line", has_text="model(torch.ones(2, 4)).sum()")
    expect(call.locator(".wb-figure").first).to_have_text(re.compile(r"\d [µm]s"))


def test_a_recompile_that_no_finding_on_its_line_explains_is_explained_by_its_mark(opened, store):
    place = {"file": "a.py", "line": 3}
    findings = [{**place, "code": "graph-break", "severity": "warning", "message": "It breaks."}]
    run = stored_run(store, recompiles=[{**place, "summary": "a size changed"}], findings=findings)
    view = go_to(opened(run), "Source")
    view.get_by_text("recompile", exact=True).last.click()
    expect(view.locator(".wb-line-details p")).to_have_text(["It breaks.", "Recompile: a size changed."])


def test_without_source_the_sentences_stay_and_the_source_view_has_no_code(opened, run):
    app = opened(run, source=False)
    expect(sentence(app, "Time")).to_contain_text(f"A step takes {units.duration(run.totals.step_us[0])}")
    text = go_to(app, "Source").text_content()
    assert text and "block(x)" not in text and "models.py" not in text
