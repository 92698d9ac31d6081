import re
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect

import workbench as wb
from tests.browser.driving import bars, click_on, go_to, settle, watched_page
from tests.models import Block, Tower, line_of
from tests.reports import MARKUP_NAME, varied_run
from tests.traces import imported, kernel, span, step, text_of
from workbench import units
from workbench.analysis import memory
from workbench.views import assets

pytestmark = pytest.mark.xdist_group("report in a browser")
expect.set_options(timeout=30_000)
TABS = ["Summary", "Backends", "Graphs", "Source", "Trace", "Trace diff", "Memory"]
BLOCKS_LINE = "return x + self.norm(self.linear(x)).relu()"


@pytest.fixture(scope="module")
def run(browser, tmp_path_factory):
    return varied_run(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def report(run, tmp_path_factory):
    return run.to_html(tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture
def opened(browser):
    pages = []

    def open_report(path, **options):
        pages.append(page := watched_page(browser, **options))
        page.goto(path.as_uri())
        settle(page)
        return page.locator(".wb-app")

    yield open_report
    for page in pages:
        assert page.problems == []
        assert page.locator(".wb-failure").all_inner_texts() == []
        page.close()


def column(table, title):
    position = table.locator("th").all_inner_texts().index(title) + 1
    return table.locator(f"td:nth-child({position})").all_inner_texts()


def marked(view):
    return [
        pane.locator(".wb-selected .wb-text").all_inner_texts() for pane in view.locator(".wb-listing").all()
    ]


def test_a_click_on_a_bar_shows_its_source_line_and_selects_the_subgraph_in_every_view(opened, report, run):
    app = opened(report)
    expect(app.get_by_text(run.meta["headline"])).to_be_visible()
    row = next(n for n, text in enumerate(app.locator(".ytick").all_text_contents()) if "blocks.0 ×3" in text)
    click_on(bars(app).nth(row))
    expect(app.locator(".wb-inspector .wb-line.wb-selected")).to_have_text(
        re.compile(rf"{line_of(Block.forward, BLOCKS_LINE)}\s+{re.escape(BLOCKS_LINE)}")
    )
    app.get_by_role("button", name="Show the code").click()
    expect(app.get_by_label("Subgraph", exact=True)).to_have_value(re.compile(r"blocks\.0$"))
    selected = go_to(app, "Backends").locator(".wb-table").nth(-2).locator(".wb-selected")
    assert [("blocks.0 ×3" in text) for text in selected.all_inner_texts()] == [True] * 3
    expect(go_to(app, "Trace").locator(".wb-found:visible")).to_have_text(re.compile(r"\d+ events selected"))
    app.page.keyboard.press("Escape")
    expect(app.locator(".wb-chip")).to_be_empty()
    app.page.go_back()
    expect(app.get_by_role("tab", selected=True)).to_have_text("Backends")
    app.get_by_role("figure").first.press("ArrowDown")
    expect(app.locator(".wb-chip")).to_contain_text(f"the step under {MARKUP_NAME}")


def test_a_node_of_an_identical_block_is_found_in_the_source_and_in_the_generated_code(opened, report, run):
    app = opened(report)
    node = run.nodes[run.nodes.module.fillna("").str.endswith("blocks.2.norm")].iloc[0]
    costs = go_to(app, "Memory").locator(".wb-table", has=app.page.get_by_role("button", name="Saved inputs"))
    costs.get_by_role("row").filter(has_text=node.module).click()
    expect(app.locator(".wb-chip")).to_contain_text(f"{node.subgraph} ")
    view = go_to(app, "Graphs")
    source, graph, _ = marked(view.locator(".wb-code"))
    assert [line.strip() for line in source] == [BLOCKS_LINE]
    assert [line.split(":")[0].strip() for line in graph] == [node.node]

    view.get_by_role("button", name="Diff two").click()
    expect(view.locator(".wb-added").filter(has_text="aten.addmm").first).to_be_attached()
    assert len(view.locator(".wb-removed").all()) <= len(run.code(node.subgraph).split("\n"))
    view.get_by_label("To", exact=True).select_option("FX graph")
    expect(view.get_by_text("The two are equal.")).to_be_visible()


def test_names_show_literally_and_nothing_overflows_in_a_narrow_dark_pane(opened, report):
    app = opened(report, viewport={"width": 420, "height": 800}, color_scheme="dark")
    expect(app).to_have_attribute("data-theme", "dark")
    assert app.locator("h2").inner_text() == app.locator(".legendtext").first.text_content() == MARKUP_NAME
    for tab in TABS:
        assert MARKUP_NAME in go_to(app, tab).text_content()
        assert app.page.evaluate("document.documentElement.scrollWidth") <= 420
    assert app.locator("a").count() == 0
    app.get_by_role("button", name="Light / dark").click()
    expect(app).to_have_attribute("data-theme", "light")


def test_what_is_alive_at_a_clicked_moment_is_what_python_finds(opened, report, run):
    app, rows = opened(report), memory.timeline(run.memory)
    moments = go_to(app, "Memory").locator(".wb-memory-timeline")
    expect(moments.locator("h3")).to_contain_text(f"the peak: {units.size(rows.allocated_bytes.max())}")
    click_on(moments.locator(".nsewdrag"), x=0.95)
    expect(moments.locator("h3")).to_contain_text("this moment")
    position = wb.figures.memory(run).data[0].customdata[int(moments.get_by_label("Moment").input_value())]
    alive = memory.alive(rows, position)
    expect(moments.locator("h3")).to_contain_text(f"{units.size(rows.allocated_bytes.iloc[position])} in")
    assert column(moments, "Size") == [units.size(size) for size in alive.size_bytes]


def test_the_timeline_zooms_searches_and_selects_by_mouse_and_by_keys(opened, tmp_path):
    events = [
        step(1, 0, 1000),
        span("aten::mm", 100, 200),
        span("aten::add", 500, 9),
        span("aten::mm", 700, 30),
    ]
    app = opened(
        imported(tmp_path, [*events, kernel(MARKUP_NAME, 400, 200)]).to_html(tmp_path / "trace.html")
    )
    app.get_by_role("tab", name="Summary").focus()
    for _ in range(TABS.index("Trace")):
        app.page.keyboard.press("ArrowRight")
    settle(app.page)
    stage, canvas, chip = app.locator(".wb-stage"), app.locator(".wb-track canvas"), app.locator(".wb-chip")
    expect(stage).to_have_attribute("data-window", "0 1000000")
    middle = {"x": canvas.bounding_box()["width"] / 2, "y": 24}
    canvas.click(position=middle)
    expect(app.locator(".wb-inspector strong")).to_have_text(MARKUP_NAME)
    expect(app.locator(".wb-status")).to_contain_text("kernel of 200 µs, at 400 µs")
    colour = "(canvas, {x, y}) => [...canvas.getContext('2d').getImageData(x + 100, y - 6, 1, 1).data]"
    assert canvas.evaluate(colour, middle) == [0x44, 0xBB, 0x99, 255]

    stage.press("w")
    expect(stage).to_have_attribute("data-window", "150000 850000")
    stage.press("ArrowDown")
    expect(chip).to_contain_text("ProfilerStep#1")
    (search := app.get_by_label("Search events")).fill("MM")
    expect(app.locator(".wb-found")).to_contain_text("2 events")
    search.press("Enter")
    search.press("Enter")
    expect(stage).to_have_attribute("data-window", "640000 790000")

    table = app.locator(".wb-table:visible").filter(has_text="Self")
    assert column(table, "Name") == ["aten::mm", MARKUP_NAME, "aten::add"]
    assert table.locator(".wb-selected td").nth(1).inner_text() == "aten::mm"
    for _ in range(2):
        table.get_by_role("button", name="Self").click()
    assert column(table, "Self") == ["9.00 µs", "200 µs", "230 µs"]


def test_a_diff_has_the_largest_change_first_and_both_timelines(opened, report, run):
    app = opened(report)
    view, diff = go_to(app, "Trace diff"), run.diff()
    first = diff.nodes.dropna(subset="nodes").iloc[0]
    view.get_by_text("By node, as one execution had it").click()
    table = view.locator(".wb-table:visible").filter(has_text="Became")
    expect(table).to_contain_text("Per step")
    assert column(table, "Per step")[0] == units.change(first.delta_per_step_us)
    assert view.locator(".wb-track-title").all_inner_texts() == ["eager", MARKUP_NAME]
    table.locator("tbody tr").first.click()
    expect(app.locator(".wb-chip")).to_contain_text(first.nodes.split(",")[0])
    view.get_by_label("From", exact=True).select_option("bad")
    expect(view.get_by_text("bad has no trace").first).to_be_visible()


def test_a_comparison_report_fills_every_tab_for_every_kind_of_run(opened, tmp_path):
    stored = Path(__file__).parents[1] / "record"
    runs = [wb.Run(manifest.parent) for manifest in sorted(stored.glob("format_*/*/manifest.json"))]
    runs.append(imported(tmp_path, text_of([span(f"op{n}", 10 * n, 5) for n in range(9)])[:-200]))
    runs.append(wb.estimate(Tower(), (torch.ones(2, 4),), optimizer="adamw", world_size=2))
    app = opened(wb.compare(runs).to_html(tmp_path / "all.html"))
    assert len(go_to(app, "Trace diff").inner_text()) > 100
    for position, run in enumerate(runs):
        go_to(app, "Runs").locator(".wb-link").nth(position).click()
        expect(app.locator("h2:visible")).to_have_text(run.name)
        for tab in TABS:
            assert len(go_to(app, tab).inner_text()) > 40
        app.get_by_role("button", name="Back", exact=False).first.click()


def test_each_rank_has_its_details_and_all_are_in_the_timeline(opened, tmp_path):
    stored = (Path(__file__).parents[1] / "record" / "format_2").glob("*/manifest.json")
    run = next(run for run in (wb.Run(file.parent) for file in stored) if run.meta["status"] == "complete")
    app = opened(run.to_html(tmp_path / "ranks.html"))
    assert go_to(app, "Trace").locator(".wb-track-title:visible").all_inner_texts() == ["rank 0", "rank 1"]
    app.get_by_label("Details of").select_option("rank 1")
    expect(app.get_by_label("Details of")).to_be_focused()
    expect(go_to(app, "Summary")).to_contain_text("Rank 1 of 2")
    app.get_by_role("button", name="Open rank 0").click()
    expect(app.locator(".wb-page:visible")).to_contain_text("Rank 0 of 2")
    app.get_by_role("button", name="← Back").click()
    go_to(app, "Backends")
    expect(
        app.locator("td:visible").get_by_text(units.duration(run.rank(1).timings.median_us[0])).first
    ).to_be_visible()


def test_the_page_writes_numbers_as_python_does(browser):
    numbers = [0, 0.004, 9.996, 99.96, 999.4, 999.7, 1536, 4224, 45_678, 999_600, 2**20, 3.3 * 2**30, 4e12]
    script = assets.read_app_file("units.js").replace("export ", "")
    page = browser.new_page()
    written = page.evaluate(
        f"(all) => {{ {script}; return all.map((n) => [duration(n), size(Math.round(n))]); }}", numbers
    )
    assert written == [[units.duration(n), units.size(round(n))] for n in numbers]
