import base64
import importlib
import re
import xml.etree.ElementTree as ET

import pytest
import torch

import workbench as wb
from tests.models import Checkpointed, line_of, profile, raising
from tests.reports import MARKUP_NAME, Report
from tests.traces import imported, span, step
from workbench.views.pages import trace

pytestmark = pytest.mark.xdist_group("views")


def test_the_report_is_one_file_that_refers_to_no_other_file(run, tmp_path):
    report = Report(run.to_html(tmp_path / "report.html"))
    assert list(tmp_path.iterdir()) == [tmp_path / "report.html"]
    assert [address[:5] for address in report.addresses] == ["data:", "data:"]
    assert run.meta["headline"] in report.text
    assert "a" not in report.tags
    assert f"{MARKUP_NAME} · {run.id}" in report.text
    for expected in ("blocks.0 ×3", "torch._dynamo.graph_break()", "aten.addmm", "self.norm(self.linear(x))"):
        assert expected in report.everything


def test_without_source_no_report_has_code_or_paths(run, tmp_path):
    for subject in (run, run.diff(), wb.compare([run])):
        text = Report(subject.to_html(tmp_path / "redacted.html", source=False)).everything
        for secret in (
            "models.py",
            "reports.py",
            "aten.addmm",
            "GraphModule",
            "self.linear",
            "y.cos()",
        ):
            assert secret not in text
    assert "OSError: [hidden" in text and "can't open" not in text
    assert run.graphs.file.notna().all()


def test_without_source_a_traces_python_frames_are_gone_and_its_operators_stay(tmp_path):
    frame = span("/home/me/secret.py(7): train", 5, 50, "python_function")
    run = imported(tmp_path, [step(1, 0, 100), frame, span("aten::mm", 10, 30)])
    for subject in (run, wb.diff(run, run)):
        assert "secret" in Report(subject.to_html(tmp_path / "full.html")).everything
        redacted = Report(subject.to_html(tmp_path / "redacted.html", source=False)).everything
        assert "secret" not in redacted and "aten::mm" in redacted


def test_a_checkpointed_region_has_its_source_and_a_failed_backend_leaves_a_chart(tmp_path):
    backends = {"eager": None, "bad": raising(OSError())}
    run = profile(Checkpointed(layers=1), torch.ones(2, 16), backends=backends, end_to_end=False)
    report = Report(run.to_html(tmp_path / "report.html"))
    (subgraph,) = report.documents[f"index/{run.id}/0"]["subgraphs"]
    assert [place["line"] for place in subgraph["inner"]] == [line := line_of(Checkpointed.region, "tanh")]
    assert line in run.sources.line.tolist()
    assert "Where the time goes" in report.everything


def test_the_summary_has_its_chart_as_an_image_with_the_names_as_typed(run):
    (encoded,) = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', run._repr_html_())
    image = ET.fromstring(base64.b64decode(encoded))
    texts = [element.text for element in image if element.tag.endswith("text")]
    assert MARKUP_NAME in texts and "bad: failed" in texts
    assert f"{run.totals.ratio[1]:.2f}" in texts
    assert len(encoded) < 20_000


def test_a_run_keeps_the_source_as_it_was_and_only_the_functions_that_ran(tmp_path, monkeypatch):
    file = tmp_path / "edited_model.py"
    file.write_text(
        "KEY = 'a secret'\n\n\n\ndef model(x):\n    y = x.sin()  # 名\n    return y + 1\n", "utf-8"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = profile(importlib.import_module("edited_model").model, torch.ones(2), backends=())
    file.write_text("something else\n" * 9)
    own = wb.load(run.id).sources.query("file == @file.as_posix()")
    assert own[["line", "text"]].to_numpy().tolist() == [
        [5, "def model(x):"],
        [6, "    y = x.sin()  # 名"],
        [7, "    return y + 1"],
    ]
    text = Report(run.to_html(tmp_path / "report.html")).everything
    assert "def model(x):" in text and "a secret" not in text and "something else" not in text


def test_a_huge_trace_leaves_out_and_counts_its_shortest_events(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "_MOST_EVENTS", 2)
    run = imported(tmp_path, [span(f"op{n}", 10 * n, n) for n in (3, 1, 4, 2, 5)])
    documents = Report(run.to_html(tmp_path / "report.html")).documents
    (drawn,) = (document for address, document in documents.items() if address.startswith("events/"))
    assert [name for name, _ in drawn["labels"]] == ["op4", "op5"]
    assert "3 shortest events" in drawn["note"]


def test_a_run_without_measurements_has_a_report_too(tmp_path):
    run = profile(lambda n: n, 1, backends=())
    assert "No graph was captured" in Report(run.to_html(tmp_path / "empty.html")).text


def test_a_path_or_a_plan_that_cant_be_used_is_named(run, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="Can't write the report"):
        run.to_html(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="plan_checkpoints"):
        run.show(plan="2GiB")
