import gc
import gzip
import json
import shutil
import weakref

import pytest

import workbench as wb
from tests.traces import imported, span

pytestmark = pytest.mark.xdist_group("views")


def ask(widget, kind, *arguments):
    """Sends a request as the front end does, and returns the answer or the error."""
    answers = []
    widget.send = lambda message, buffers=None: answers.append((message, buffers))
    widget._handle_custom_msg({"id": 1, "kind": kind, "arguments": arguments}, [])
    ((message, buffers),) = answers
    return message.get("error") or json.loads(gzip.decompress(buffers[0]))


def test_a_run_has_one_widget_with_a_small_state_that_does_not_keep_the_run_alive(run):
    run = wb.Run(run.path)
    widget, gone = run.show(), weakref.ref(run)
    assert run.show() is widget
    assert len(json.dumps(widget.get_state())) < 10_000
    del run
    gc.collect()
    assert gone() is None


def test_the_widget_of_a_diff_or_a_comparison_does_not_keep_its_runs_alive(run):
    run = wb.Run(run.path)
    gone, _widgets = weakref.ref(run), [run.diff().show(), wb.compare([run]).show()]
    del run
    gc.collect()
    assert gone() is None


def test_a_selection_from_python_is_completed_and_drops_stale_fields(run):
    widget, node = wb.Run(run.path).show(), run.nodes.iloc[-1]
    assert set(widget.selection.values()) == {None}
    widget.selection = {"node": node.node}
    assert [widget.selection[key] for key in ("run", "subgraph", "line")] == [
        run.id,
        node.subgraph,
        node.line,
    ]
    other = run.subgraphs.iloc[-2]
    widget.selection = {**widget.selection, "subgraph": other.label}
    assert [widget.selection[key] for key in ("subgraph", "node", "line")] == [other.subgraph, None, None]


@pytest.mark.parametrize(
    "wrong", [{"subgrap": "g0.s0"}, {"subgraph": "g9"}, {"node": "sinn"}, {"backend": "x"}]
)
def test_a_selection_of_what_the_run_lacks_is_refused(run, wrong):
    with pytest.raises(wb.WorkbenchError, match="Unknown"):
        run.show().selection = wrong


def test_a_damaged_table_breaks_only_its_view_and_is_named(run, store):
    shutil.copytree(run.path, store / run.id)
    (store / run.id / "tables" / "memory.parquet").write_bytes(b"junk")
    widget = wb.load(run.id).show()
    tabs = dict(ask(widget, "document", ask(widget, "hello")["firstPage"])["tabs"])
    assert "memory.parquet" in ask(widget, "document", tabs["Memory"])
    assert ask(widget, "document", tabs["Backends"])[0]["type"] == "choice"


def test_a_new_name_and_tags_persist_and_leave_the_manifest_unchanged(tmp_path):
    a, b = (imported(tmp_path, [span("aten::mm", 0, 5)], name) for name in ("a.json", "b.json"))
    manifest, browser = (a.path / "manifest.json").read_bytes(), wb.browse()
    ask(browser, "rename", a.id, " ../名 ")
    ask(browser, "tag", [a.id], ["old", " "])
    ask(browser, "tag", [a.id, b.id], ["gpu "])
    assert wb.runs()[["name", "tags"]].to_numpy().tolist() == [["b", "gpu"], ["../名", "old,gpu"]]
    assert (wb.load("../名").id, wb.load(a.id).tags) == (a.id, ("old", "gpu"))
    assert (a.path / "manifest.json").read_bytes() == manifest
    assert "can't be empty" in ask(browser, "rename", a.id, " ")


def test_delete_removes_only_runs_in_the_store_and_does_not_follow_symlinks(run, tmp_path, store):
    own, browser = imported(tmp_path, [span("aten::mm", 0, 5)]), wb.browse()
    shutil.copytree(run.path, tmp_path / "outside")
    (store / "link").symlink_to(tmp_path / "outside")
    assert "no longer in the store" in ask(browser, "delete", [own.id, "../outside"])
    assert len(wb.runs()) == 2
    assert ask(browser, "delete", [own.id, "link"]) is None
    assert list(store.iterdir()) == []
    assert wb.Run(tmp_path / "outside").totals.equals(run.totals)


@pytest.mark.parametrize("text", ["{", "[]", '{"name": 3}', '{"tags": "a"}'])
def test_damaged_labels_are_named(tmp_path, text):
    run = imported(tmp_path, [span("aten::mm", 0, 5)])
    (run.path / "labels.json").write_text(text)
    (error,) = ask(wb.browse(), "runs")["errors"]
    assert "labels.json" in error
