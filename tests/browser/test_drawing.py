import itertools
import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import workbench as wb
from tests.browser.driving import go_to, jupyterlab, settle, watched_page
from tests.models import Block, Tower, profile
from tests.reports import MARKUP_NAME, varied_run
from workbench import units

pytestmark = pytest.mark.xdist_group("drawing in a browser")
expect.set_options(timeout=30_000)
NARROW_AND_DARK = {"viewport": {"width": 420, "height": 800}, "color_scheme": "dark"}
# The two ends of each line and the bounds of each box, in the picture's coordinates.
GEOMETRY = """(stage) => ({
  lines: [...stage.querySelectorAll(".wb-drawn-stroke")].map((path) =>
    Array.from({length: 51}, (_, n) => path.getPointAtLength(path.getTotalLength() * n / 50))
      .map(({x, y}) => [x, y])),
  boxes: [...stage.querySelectorAll("[role=treeitem]:not([aria-expanded=true])")].map((box) => {
    const {e, f} = box.transform.baseVal[0].matrix, {width, height} = box.querySelector("rect").getBBox();
    return [box.ariaLabel, e, f, e + width, f + height];
  }),
})"""


@pytest.fixture(scope="module")
def run(browser, tmp_path_factory):
    return varied_run(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def report(run, tmp_path_factory):
    return run.to_html(tmp_path_factory.mktemp("report") / "report.html")


@pytest.fixture
def opened(browser):
    pages = []

    def open_drawing(path, **options):
        pages.append(page := watched_page(browser, **options))
        page.goto(f"{path.as_uri()}#graphs")
        settle(page)
        return page.locator(".wb-app"), page.locator(".wb-drawing")

    yield open_drawing
    for page in pages:
        assert page.problems == []
        assert page.locator(".wb-failure").all_inner_texts() == []
        page.close()


def item(drawing, name):
    return drawing.get_by_role("treeitem", name=name, exact=isinstance(name, str) or None)


def toggle(drawing, name):
    item(drawing, name).locator(".wb-drawn-toggle").click()


def camera(drawing):
    settle(drawing.page)
    return [*map(float, re.findall(r"-?[\d.]+", drawing.locator("svg > g").get_attribute("transform")))]


def node_in(run, module):
    return run.nodes[run.nodes.module.fillna("").str.endswith(module)].iloc[0]


def test_equal_blocks_start_folded_and_a_node_inside_is_selected_in_every_view(opened, report, run):
    app, drawing = opened(report)
    stack, node = re.compile("blocks ×3$"), node_in(run, "blocks.1.linear")
    expect(item(drawing, stack)).to_have_attribute("aria-expanded", "false")
    toggle(drawing, stack)
    expect(item(drawing, "blocks.1")).to_have_attribute("data-subgraph", node.subgraph)
    expect(item(drawing, node.node)).to_have_count(0)
    item(drawing, "blocks.1").dblclick()
    item(drawing, node.node).click()
    expect(app.locator(".wb-chip")).to_contain_text(re.compile(rf"{node.subgraph} .* {node.node} "))
    expect(app.locator(".wb-inspector .wb-line.wb-selected")).to_contain_text("self.norm(self.linear(x))")
    expect(app.get_by_label("Subgraph", exact=True)).to_have_value(re.compile(r"blocks\.1$"))
    expect(item(drawing, node.node)).to_contain_text(units.duration(node.fwd_us))
    expect(drawing.locator(".wb-drawn-line text").first).to_have_text(re.compile(r"\[64,\d+\]"))

    drawing.get_by_label("Colour by").select_option("memory")
    expect(item(drawing, node.node)).to_contain_text(units.size(64 * 32 * 4))
    drawing.get_by_role("button", name="Reset folds").click()
    expect(item(drawing, stack)).to_have_attribute("aria-selected", "true")
    app.page.keyboard.press("Escape")
    expect(drawing.locator("[aria-selected=true]")).to_have_count(0)


def test_a_selection_from_another_view_unfolds_its_node_and_switches_the_graph(opened, report, run):
    app, drawing = opened(report)
    costs = go_to(app, "Memory").locator(".wb-table", has=app.page.get_by_role("button", name="Saved inputs"))
    cosine, norm = run.nodes[run.nodes.target == "cos"].iloc[0], node_in(run, "blocks.2.norm")
    for node, text in ((cosine, "cos"), (norm, norm.module)):
        go_to(app, "Memory")
        costs.get_by_role("row").filter(has_text=text).first.click()
        go_to(app, "Graphs")
        expect(drawing.locator("[aria-selected=true]")).to_have_attribute("aria-label", node.node)
        expect(drawing.get_by_label("Graph", exact=True)).to_have_value(re.compile(f"^{node.graph} "))
        drawing.get_by_role("tree").scroll_into_view_if_needed()
        expect(item(drawing, node.node)).to_be_in_viewport(ratio=0.999)


def test_keys_and_the_mouse_fold_select_pan_and_zoom(opened, report, run):
    app, drawing = opened(report)
    stage, cursor = drawing.get_by_role("tree"), drawing.locator(".wb-drawn-cursor")
    (search := drawing.get_by_label("Find a node or module")).fill("blocks.")
    search.press("Enter")
    expect(cursor).to_have_attribute("aria-label", "blocks.1")
    for key in ("ArrowRight", "ArrowDown", "ArrowDown", "Enter"):
        stage.press(key)
    expect(app.locator(".wb-chip")).to_contain_text(f" {node_in(run, 'blocks.1.norm').node} ")
    for key in ("ArrowLeft", "ArrowLeft"):
        stage.press(key)
    expect(item(drawing, "blocks.1")).to_have_attribute("aria-expanded", "false")

    left, top, scale = camera(drawing)
    stage.press("Shift+ArrowRight")
    assert camera(drawing) == pytest.approx([left - 80, top, scale])
    box, chip = stage.bounding_box(), app.locator(".wb-chip").inner_text()
    app.page.mouse.move(x := box["x"] + box["width"] / 2, y := box["y"] + box["height"] / 2)
    app.page.mouse.down()
    app.page.mouse.move(x + 30, y - 20)
    app.page.mouse.up()
    assert camera(drawing) == pytest.approx([left - 50, top - 20, scale], abs=0.1)
    assert app.locator(".wb-chip").inner_text() == chip
    stage.press("w")
    assert camera(drawing)[2] == pytest.approx(1.3 * scale)
    stage.dispatch_event("wheel", {"deltaY": 50, "ctrlKey": True})
    assert camera(drawing)[2] < 1.3 * scale


def test_lines_join_the_boxes_that_the_table_joins_and_cross_no_other_box(opened, tmp_path):
    class Masked(Block):
        def forward(self, x, mask):
            return super().forward(x) * mask

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Masked() for _ in range(5))

        def forward(self, x):
            mask = x.sigmoid()
            for block in self.blocks:
                x = block(x, mask)
            return x

    run = wb.estimate(Model(), (torch.ones(2, 8),))
    _, drawing = opened(run.to_html(tmp_path / "estimate.html"))
    drawing.get_by_role("button", name="Unfold all").click()
    drawing.get_by_role("button", name="Fit").click()
    drawn = drawing.get_by_role("tree").evaluate(GEOMETRY)

    def boxes_at(x, y, margin):
        return [
            name
            for name, left, top, right, bottom in drawn["boxes"]
            if left - margin < x < right + margin and top - margin < y < bottom + margin
        ]

    def sources_of(line):
        """Follows a line back through the borders of groups and the points at which it branches off."""
        (x, y) = line[0]
        if found := boxes_at(x, y, 0.5):
            return set(found)
        joined = [other for other in drawn["lines"] if other[-1] == pytest.approx([x, y], abs=0.1)]
        passing = (o for o in drawn["lines"] if o[0][1] < y < o[-1][1] and any(abs(p[0] - x) < 1 for p in o))
        return set().union(*map(sources_of, joined or [max(passing, key=lambda o: o[-1][1] - o[0][1])]))

    joined = {(s, t) for line in drawn["lines"] for t in boxes_at(*line[-1], 0.5) for s in sources_of(line)}
    edges = run.edges[run.edges.kind != "weight"]
    assert joined == set(zip(edges.source, edges.target, strict=True))
    assert not [point for point in itertools.chain(*drawn["lines"]) if boxes_at(*point, -1)]


def test_a_fused_kernel_is_outlined_under_the_backend_that_made_it(opened, tmp_path):
    def chain(x):
        return (x @ x).sin().cos()

    run = profile(chain, torch.ones(8, 8), backends=("eager", "inductor"), trace=True)
    (kernel,) = re.findall(r"(cpp_fused\w+) = ", run.code("g0.s0", "inductor"))
    app, drawing = opened(run.to_html(tmp_path / "fused.html", source=False))
    expect(drawing.locator(".wb-drawn-kernel .wb-drawn-rim rect")).to_have_count(2)
    drawing.get_by_text(kernel).click()
    expect(app.locator(".wb-chip")).to_contain_text(re.compile(f"{kernel} .* sin, cos"))
    expect(go_to(app, "Trace").locator(".wb-found:visible")).to_contain_text("1 event")
    go_to(app, "Graphs")
    drawing.get_by_label("Traced under").select_option("eager")
    expect(drawing.locator(".wb-drawn-kernel")).to_have_count(0)


def test_names_stay_text_and_unmeasured_nodes_have_no_cost_in_a_narrow_dark_pane(opened, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    model = nn.Sequential()
    model.add_module(name, Block())
    run = wb.estimate(model.append(nn.ReLU()), (torch.ones(2, 8),), name=MARKUP_NAME)
    app, drawing = opened(run.to_html(tmp_path / "names.html"), **NARROW_AND_DARK)
    expect(drawing.get_by_text(name)).to_be_visible()
    assert app.page.evaluate("document.documentElement.scrollWidth") <= 420
    assert drawing.locator("img").count() == 0
    text = drawing.locator(".wb-drawn-node .wb-drawn-title").first
    expect(text).to_have_css("fill", "rgb(228, 230, 233)")
    app.get_by_role("button", name="Light / dark").click()
    expect(text).to_have_css("fill", "rgb(28, 31, 35)")

    unmeasured = profile(Tower(), torch.ones(2, 4), backends=())
    _, drawing = opened(unmeasured.to_html(tmp_path / "unmeasured.html"), **NARROW_AND_DARK)
    expect(drawing).to_contain_text("This run has no costs of nodes.")
    assert not any(
        re.search(r"\b0\b|µs| B", text) for text in drawing.locator(".wb-drawn-cost").all_text_contents()
    )


def test_in_a_notebook_the_drawing_shares_its_selection_with_python(browser, run, tmp_path):
    first, second = node_in(run, "blocks.2.norm"), node_in(run, "blocks.2.linear")
    cells = [
        f"import workbench as wb\nrun = wb.Run({str(run.path)!r})\nrun",
        f"run.show().selection = {{'subgraph': {first.subgraph!r}, 'node': {first.node!r}}}",
        "print(run.show().selection['node'])",
    ]
    with jupyterlab(tmp_path) as lab:
        page = watched_page(browser, lab.origin)
        page.set_default_timeout(90_000)
        lab.open(page, "drawing.ipynb", cells)
        app = lab.run(page, 0).locator(".wb-app")
        settle(page)
        drawing = go_to(app, "Graphs").locator(".wb-drawing")
        lab.run(page, 1)
        expect(item(drawing, first.node)).to_have_attribute("aria-selected", "true")
        for key in ("ArrowUp", "d", "d", "Enter"):  # In JupyterLab, D twice would delete the cell.
            drawing.get_by_role("tree").press(key)
        expect(app.locator(".wb-chip")).to_contain_text(f" {second.node} ")
        expect(lab.run(page, 2)).to_have_text(second.node)
        expect(page.locator(".jp-Notebook .jp-Cell")).to_have_count(len(cells))

        text = item(drawing, second.node).locator(".wb-drawn-title")
        expect(text).to_have_css("fill", "rgb(28, 31, 35)")
        page.set_viewport_size(NARROW_AND_DARK["viewport"])
        lab.command(page, "apputils:change-theme", theme="JupyterLab Dark")
        expect(text).to_have_css("fill", "rgb(228, 230, 233)")
        assert drawing.evaluate("(drawing) => drawing.scrollWidth <= drawing.clientWidth")
        assert page.problems == []
        page.close()
