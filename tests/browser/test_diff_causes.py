"""The causes of a diff, in the report and in the widget."""

import pytest
from playwright.sync_api import expect

from tests.browser.driving import bars, click_on, jupyterlab, settle, watched_page
from tests.made_up_runs import profiled

pytestmark = pytest.mark.xdist_group("causes in a browser")
FUSED = "aten::sin and aten::exp were fused into cpp_fused_0"


@pytest.fixture(scope="module")
def run(browser, tmp_path_factory):
    noisy = [900, 3000, 1000, 5000, 1100, 950]
    eager = {"sin aten::sin": [300] * 6, "exp aten::exp": [200] * 6, "dot aten::mm": [1000] * 6}
    fused = {"sin,exp cpp_fused_0": [100] * 6, "dot aten::mm": noisy, "tag <b>x</b>::y": [50] * 6}
    return profiled(tmp_path_factory.mktemp("store"), {"eager": eager, "fused": fused}, blocks=6)


def assert_shows_the_causes(app, added="<b>x</b>::y"):
    view = app.locator(".wb-body:visible")
    rows = view.locator(".wb-table:visible").first.locator("tbody tr")
    expect(rows).to_contain_text([FUSED, f"{added} was added"])
    expect(rows).to_have_count(2)
    expect(rows.first).to_contain_text("−2.40 ms")
    expect(bars(view)).to_have_count(2)
    click_on(bars(view).first)
    expect(app.locator(".wb-chip")).to_contain_text("sin_0")
    assert app.evaluate("(app) => app.scrollWidth <= app.clientWidth + 1")
    return view


@pytest.mark.parametrize(("theme", "width", "source"), [("light", 1280, True), ("dark", 420, False)])
def test_a_report_ranks_the_causes_and_leaves_out_the_noise(browser, run, tmp_path, theme, width, source):
    page = watched_page(browser, color_scheme=theme, viewport={"width": width, "height": 900})
    page.goto(run.diff().to_html(tmp_path / "diff.html", source=source).as_uri())
    settle(page)
    view = assert_shows_the_causes(page.locator(".wb-app"), "<b>x</b>::y" if source else ".1]")
    assert ("model.py" in view.inner_text()) == source
    assert page.problems == []
    page.close()


def test_the_widget_does_too(browser, run, tmp_path):
    with jupyterlab(tmp_path) as lab:
        page = watched_page(browser, lab.origin)
        page.set_default_timeout(90_000)
        lab.open(page, "diff.ipynb", [f"import workbench as wb\nwb.Run({str(run.path)!r}).diff()"])
        app = lab.run(page, 0).locator(".wb-app")
        settle(page)
        assert_shows_the_causes(app)
        lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(app).to_have_attribute("data-theme", "dark", timeout=60_000)
        page.set_viewport_size({"width": 420, "height": 900})
        expect(app.get_by_text(FUSED).filter(visible=True)).to_be_visible()
        assert page.problems == []
        page.close()
