import html.parser
import json
import re

import pytest
import torch

import workbench as wb
from tests.models import Tower, broken, profile, raising
from workbench import units

HOSTILE = "</script><a href='x'>std::vector<int> \"名\" $x$"


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text, self.scripts = [], [], "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        if self.cdata_elem == "script":
            self.scripts.append(data)
        elif self.cdata_elem is None:
            self.text += data


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    tower = Tower()
    backends = {"eager": None, HOSTILE: "aot_eager", "bad": raising(OSError(f"can't open {__file__}"))}
    options = {"name": HOSTILE, "store": tmp_path_factory.mktemp("store"), "end_to_end": False}
    return profile(lambda x: tower(broken(x)), torch.randn(3, 4), backends=backends, **options)


def test_the_report_is_one_file_that_names_no_other(run, tmp_path):
    page = Page(run.to_html(tmp_path / "report.html"))
    assert list(tmp_path.iterdir()) == [tmp_path / "report.html"]
    assert page.addresses == ["data:,"]
    for expected in (run.meta["headline"], "blocks.0 ×3", "torch._dynamo.graph_break()", "aten.addmm"):
        assert expected in page.text


def test_the_users_text_stays_text(run, tmp_path):
    page = Page(run.to_html(tmp_path / "report.html"))
    assert "a" not in page.tags
    assert page.tags.count("script") == 2
    assert f"{HOSTILE} · {run.id}" in page.text
    figure = json.loads(re.search(r"\{\.\.\.(.*), config:", page.scripts[-1])[1])
    assert "<" not in figure["data"][0]["name"]
    assert html.unescape(figure["data"][0]["name"]) == HOSTILE
    assert "<a href" not in run._repr_html_()


def test_without_source_the_report_has_no_code_and_no_paths(run, tmp_path):
    text = run.to_html(tmp_path / "bare.html", source=False).read_text()
    for secret in ("models.py", "test_report.py", "aten.addmm", "GraphModule"):
        assert secret not in text
    assert "can&#39;t open [path]" in text
    assert run.graphs.file.notna().all()


def test_the_chart_shows_each_ratio_with_its_interval_and_says_what_failed(run):
    figure = wb.figures.backends(run)
    bars, total = figure.data[0], run.totals.iloc[1]
    assert (
        len(bars.x)
        == 1 + (run.timings.subgraph.isin(run.subgraphs.measured_as) & (run.timings.backend == "bad")).sum()
    )
    assert (bars.x[0] - bars.error_x.arrayminus[0], bars.x[0] + bars.error_x.array[0]) == pytest.approx(
        (total.ratio_low, total.ratio_high)
    )
    assert "estimate" in figure.layout.yaxis.ticktext[0]
    assert "bad: failed" in [note.text for note in figure.layout.annotations]


def test_a_run_without_measurements_has_a_report_too(tmp_path):
    run = profile(lambda n: n, 1, backends=())
    assert "No graph was captured" in Page(run.to_html(tmp_path / "empty.html")).text


def test_an_unwritable_report_path_is_named(run, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="Can't write the report"):
        run.to_html(tmp_path)


def test_a_long_list_is_cut_between_names():
    names = ["aten::mul ×16", "aten::sum ×5", "aten::view"]
    assert units.listed(names, 39) == ", ".join(names)
    assert units.listed(names, 38) == "aten::mul ×16, aten::sum ×5, …"


def test_units():
    times = [units.duration(value) for value in (0.5, 12.34, 999.7, 45_600, 2.5e6, None)]
    assert times == ["0.50 µs", "12.3 µs", "1.00 ms", "45.6 ms", "2.50 s", "–"]
    assert [units.size(value) for value in (0, 1536, 3 * 2**30)] == ["0 B", "1.50 KiB", "3.00 GiB"]
