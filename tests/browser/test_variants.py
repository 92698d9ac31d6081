"""The pages of benchmarks, sweeps and tuned runs, in a report and in JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.browser.driving import bars, go_to, jupyterlab, settle, watched_page
from tests.made_up_variants import (
    AS_IT_STANDS,
    FAST_TRACE,
    FROZEN,
    MIB,
    RECIPE,
    SLOW_TRACE,
    benchmarked,
    crossing,
    row,
    swept,
    tuned,
    without_time,
)
from tests.reports import MARKUP_NAME

pytestmark = pytest.mark.xdist_group("variants in a browser")
expect.set_options(timeout=60_000)
LOOKS = [(1280, "light"), (420, "dark")]


def pasted(page):
    """What the user gets by pasting, which needs no permission to read the clipboard."""
    page.evaluate("document.body.append(Object.assign(document.createElement('textarea'), {id: 'pasted'}))")
    (box := page.locator("#pasted")).focus()
    page.keyboard.press("Control+V")
    text = box.input_value()
    box.evaluate("(box) => box.remove()")
    return text


def copy_the_recipe(app):
    app.get_by_role("button", name="Copy the recipe").click()
    expect(app.get_by_role("status")).to_have_text("Copied to the clipboard.")
    return pasted(app.page)


@pytest.mark.parametrize(("width", "theme"), LOOKS)
def test_a_benchmark_shows_its_variants_and_their_labels_stay_text(opened, store, width, theme):
    rows = {"plain": row(), MARKUP_NAME: row(0.5, peak_bytes=60 * MIB), "bad": without_time("failed")}
    app = opened(
        benchmarked(store, rows, traces={"plain": SLOW_TRACE, MARKUP_NAME: FAST_TRACE}), width, theme
    )
    expect(app).to_have_attribute("data-theme", theme)
    expect(app.get_by_role("tab")).to_have_text(["Summary", "Variants", "Trace", "Trace diff", "Memory"])
    expect(app.locator("dd").first).to_contain_text(f"Use {MARKUP_NAME}: it is 2.00× as fast as plain")
    expect(bars(app)).to_have_count(2)
    app.locator("dt:text-is('Results') + dd").get_by_role("button").click()
    expect(app.get_by_role("heading", name="Results against the baseline's")).to_be_in_viewport()
    view = go_to(app, "Variants")
    view.get_by_label("Show").select_option("Peak memory")
    expect(view.locator(".wb-chart:visible")).to_contain_text("60.0 MiB")
    expect(view.locator(".wb-chart:visible")).to_contain_text(MARKUP_NAME)
    go_to(app, "Trace").get_by_label("Variant").select_option(MARKUP_NAME)
    expect(go_to(app, "Trace diff")).to_contain_text("aten::gelu")
    expect(go_to(app, "Memory")).to_contain_text("Alive at the peak: 100 MiB")
    expect(app.locator("a")).to_have_count(0)


@pytest.mark.parametrize(("width", "theme"), LOOKS)
def test_a_sweep_has_a_menu_for_the_measure_and_for_each_further_name(opened, store, width, theme):
    values = {"batch": [1, 4, 32], "length": [1, 8], "<i>kind": [MARKUP_NAME]}
    app = opened(swept(store, values, lambda batch, length, **_: crossing(batch, length)), width, theme)
    view = go_to(app, "Sweep")
    chart = view.locator(".wb-chart:visible")
    view.get_by_label("length").select_option("8")
    expect(chart.locator(".legendtext")).to_have_text(["plain", "fused", "plain: out of memory"])
    view.get_by_label("length").select_option("1")
    view.get_by_label("Show").select_option("Peak memory")
    expect(chart.locator(".legendtext")).to_have_text(["plain", "fused"])
    expect(chart.locator(".scatterlayer .point")).to_have_count(6)
    expect(chart).to_contain_text("batch (log scale), at length 1, <i>kind")
    expect(view.locator("tbody tr")).to_have_count(12)
    expect(view.locator("tbody tr").first).to_contain_text(MARKUP_NAME[:15])
    expect(app.locator("a, i")).to_have_count(0)


@pytest.mark.parametrize(("width", "theme"), LOOKS)
def test_a_tuned_run_has_its_recipe_to_copy_and_all_its_candidates(opened, store, width, theme):
    run = tuned(store, memory_limit=85 * MIB, traces={AS_IT_STANDS: SLOW_TRACE, FROZEN: FAST_TRACE})
    app = opened(run, width, theme)
    expect(app.locator(".wb-recipe .wb-keyword")).to_have_text(["import", "def", "return", "True"])
    assert copy_the_recipe(app) == RECIPE
    expect(app.locator(".wb-chart .legend")).to_contain_text(f"winner: {FROZEN}")
    expect(app.locator(".wb-chart .legend")).to_contain_text("limit: 85.0 MiB")
    view = go_to(app, "Candidates")
    expect(view.locator("tbody tr", has_text="hopeless")).to_contain_text("its first call was slow")
    expect(go_to(app, "Trace diff").get_by_label("To").locator("option")).to_have_text([AS_IT_STANDS, FROZEN])


def test_the_recipe_is_copied_without_the_clipboard_api_and_is_selected_if_nothing_can_copy(opened, store):
    app = opened(tuned(store, recipe=(recipe := f"# another\n{RECIPE}")))
    app.page.evaluate("void Object.defineProperty(navigator, 'clipboard', {value: undefined})")
    assert copy_the_recipe(app) == recipe
    app.page.evaluate("void (document.execCommand = () => false)")
    app.get_by_role("button", name="Copy the recipe").click()
    expect(app.get_by_role("status")).to_contain_text("The recipe is selected")
    app.page.keyboard.press("Control+C")
    assert pasted(app.page).strip() == recipe.strip()


LIVE = """\
import pathlib, time
from workbench.views.live import LiveView

view = LiveView()
view.update(pathlib.Path({searching!r}))
while not pathlib.Path("go").exists():
    time.sleep(0.05)
view.close(pathlib.Path({finished!r}))"""


def test_in_jupyterlab_a_search_fills_in_and_its_recipe_is_copied(browser, store, tmp_path):
    unfinished = {"winner": None, "recipe": None, "is_confirmed": False, "meta": {"status": "incomplete"}}
    searching, finished = tuned(store, **unfinished), tuned(store, recipe=(recipe := f"# lab\n{RECIPE}"))
    with jupyterlab(tmp_path) as lab:
        page = watched_page(browser, lab.origin)
        page.set_default_timeout(90_000)
        lab.open(page, "a.ipynb", [LIVE.format(searching=str(searching.path), finished=str(finished.path))])
        page.evaluate("void jupyterapp.commands.execute('notebook:run-cell')")
        app = page.locator(".wb-app")
        expect(app).to_contain_text("The search has no winner yet.")
        expect(go_to(app, "Candidates")).to_contain_text("its first call was slow")
        (tmp_path / "go").touch()
        expect(app).to_contain_text("the winner")
        expect(app.locator("header")).to_contain_text(finished.id)
        go_to(app, "Summary")
        settle(page)
        assert copy_the_recipe(app) == recipe
        assert page.problems == []
        page.close()
