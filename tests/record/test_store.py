import json
import shutil

import pandas as pd
import pytest

import workbench as wb
from tests.traces import span, text_of
from workbench.record import schema
from workbench.record.writer import RunWriter

PROMISED_COLUMNS = {
    "graphs": "graph function file line calls nodes",
    "subgraphs": "graph subgraph label reason shapes calls nodes fingerprint measured_as",
    "timings": "graph subgraph backend phase status error max_error median_us ratio ratio_low ratio_high "
    "verdict compile_s peak_bytes",
    "totals": "backend status error step_us parts_us ratio ratio_low ratio_high verdict compile_s peak_bytes "
    "predicted_peak_bytes",
    "breaks": "file line reason hits cost_us",
    "recompiles": "function guard limit_hit compile_s",
    "events": "backend event parent kind name start_us duration_us step device thread stream "
    "subgraph phase nodes",
    "ops": "backend kind name calls total_us self_us",
    "memory": "backend source device time_us allocation size_bytes allocated_bytes reserved_bytes category "
    "module file line",
    "nodes": "graph subgraph node target module file line fwd_flops bwd_flops fwd_us bwd_us fwd_in_bytes "
    "fwd_tmp_bytes fwd_out_bytes bwd_tmp_bytes bwd_out_bytes",
    "findings": "code severity message fix file line",
}


def stored(store, name="run"):
    writer = RunWriter(store, name, {"backends": ["eager"]})
    writer.write_table("graphs", schema.make_table("graphs", [{"graph": "g0", "calls": 2}]))
    writer.update(status="complete")
    return wb.Run(writer.folder)


@pytest.mark.parametrize("name", PROMISED_COLUMNS)
def test_every_table_has_its_columns_even_when_empty(name, store):
    columns = set(getattr(stored(store), name).columns)
    assert columns >= {"rank_id", *PROMISED_COLUMNS[name].split()}
    assert not columns & set(dir(pd.DataFrame))


def test_runs_are_listed_newest_first_and_load_by_name_id_or_folder(store, tmp_path):
    old, other, new = stored(store, "a"), stored(store, "b"), stored(store, "a")
    assert wb.runs().id.tolist() == [new.id, other.id, old.id]
    assert (wb.load("a").id, wb.load(old.id).id) == (new.id, old.id)

    moved = shutil.move(other.path, tmp_path / "elsewhere")
    assert schema.records(wb.load(moved).graphs) == [
        {"graph": "g0", "function": None, "file": None, "line": None, "calls": 2, "nodes": None, "rank_id": 0}
    ]


def test_the_store_is_the_argument_then_the_variable_then_the_working_directory(store, tmp_path, monkeypatch):
    for folder, name in (
        (tmp_path / "given", "given"),
        (store, "variable"),
        (tmp_path / "workbench-runs", "here"),
    ):
        stored(folder, name)
    monkeypatch.chdir(tmp_path)
    assert (wb.runs(store="given").name[0], wb.runs().name[0]) == ("given", "variable")
    monkeypatch.delenv("WORKBENCH_STORE")
    assert wb.runs().name[0] == "here"


@pytest.mark.parametrize("name", ["../../outside", "a/b", "naïve 名前", "x" * 400])
def test_any_name_stays_inside_the_store(name, store):
    run = stored(store, name)
    assert run.path.parent == store
    assert wb.load(name).id == run.id


def test_an_unknown_run_gets_the_nearest_name(store):
    with pytest.raises(wb.WorkbenchError, match="holds no runs"):
        wb.load("baseline")
    stored(store, "baseline")
    with pytest.raises(wb.WorkbenchError, match="Did you mean 'baseline'"):
        wb.load("basline")


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b'{"format": 1}', b"\xff\xfe\x00"])
def test_a_damaged_manifest_is_named_and_does_not_stop_the_listing(content, store):
    good, bad = stored(store), stored(store)
    (bad.path / "manifest.json").write_bytes(content)
    with pytest.warns(UserWarning, match=bad.id):
        assert wb.runs().id.tolist() == [good.id]
    with pytest.raises(wb.WorkbenchError, match=r"manifest\.json"):
        wb.load(bad.id)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_again_opens(encoding, store):
    manifest = stored(store, "naïve").path / "manifest.json"
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()), indent=4, ensure_ascii=False), encoding, newline="\r\n"
    )
    assert wb.load("naïve").graphs.calls[0] == 2


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b"PAR1"), lambda path: path.unlink()])
def test_a_damaged_or_lost_table_is_named(damage, store):
    run = stored(store)
    damage(run.path / "tables" / "graphs.parquet")
    with pytest.raises(wb.WorkbenchError, match=r"graphs\.parquet"):
        _ = run.graphs


def test_a_newer_format_is_refused_with_advice(store):
    run = stored(store)
    (run.path / "manifest.json").write_text('{"format": 999}')
    with pytest.raises(wb.WorkbenchError, match="Upgrade"):
        wb.load(run.id)


def test_a_run_or_a_trace_can_be_named_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = stored(tmp_path / "kept")
    (tmp_path / "t.json").write_text(text_of([span("aten::mm", 0, 5)]))
    assert wb.load(f"~/kept/{run.id}").path == run.path
    assert wb.diff("~/t.json", "~/t.json").ops.calls_a.tolist() == [1]
    with pytest.raises(wb.WorkbenchError, match="Unknown run"):
        wb.load("~no such user")
