"""Files as they arrive: compressed, archived, misnamed, and mixed in a job's folder."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import tarfile
import threading
import zipfile

import pytest
from typer.testing import CliRunner

import workbench as wb
from tests.importers.memory_snapshot.test_importer import SNAPSHOT
from tests.models import finding
from tests.traces import imported, span, step, text_of
from workbench import cli
from workbench.importers import limits
from workbench.importers.files import zstd


def trace(rank=0, count=3):
    events = [step(1, 0, 10 * count), *(span(f"op{n * 7919}", 10 * n, 5) for n in range(count))]
    return text_of(events, distributedInfo={"rank": rank}).encode()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


COMPRESSIONS = {
    "gzip": gzip.compress,
    "zstd": zstd.compress,
    "bzip2": lambda content: bz2.compress(content, 1),
    "xz": lzma.compress,
    "zip": lambda content: zipped({"inner": content, "__MACOSX/._inner": b"\0"}),
}


def run_import(*words):
    return CliRunner().invoke(cli.app, ["import", *map(str, words)])


@pytest.mark.parametrize("compression", COMPRESSIONS)
def test_the_compression_and_the_kind_are_told_by_content(tmp_path, compression):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "a.pickle").write_bytes(COMPRESSIONS[compression](trace()))
    (tmp_path / "job" / "b.json").write_bytes(COMPRESSIONS[compression](pickle.dumps(SNAPSHOT)))
    assert wb.import_trace(tmp_path / "job").ops.query("kind == 'op'").self_us.tolist() == [5] * 3
    assert wb.import_snapshot(tmp_path / "job" / "b.json").meta["imported"] == "snapshot"
    with pytest.raises(wb.WorkbenchError, match=r"holds a memory snapshot\. Use wb\.import_snapshot"):
        wb.import_trace(tmp_path / "job" / "b.json")


@pytest.mark.parametrize("compression", ["zstd", "bzip2", "xz"])
def test_a_stream_that_is_cut_short_gives_the_events_before_the_cut(tmp_path, compression):
    content = COMPRESSIONS[compression](trace(count=3000))
    run = imported(tmp_path, content[: len(content) * 3 // 4])
    assert 0 < len(run.events) < 3000
    assert f"{compression} stream is cut short" in finding(run, "trace-partial").message


@pytest.mark.parametrize("archive", [zipped, tarred])
def test_an_archive_is_a_folder_and_nothing_is_written_outside_it(tmp_path, monkeypatch, archive):
    (scratch := tmp_path / "scratch" / "inner").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    members = {"job/rank0/t.json": trace(0), "../../job/rank1/t.json.gz": gzip.compress(trace(1))}
    run = imported(tmp_path, archive(members), "my job.zip")
    assert (run.name, run.meta["ranks"]) == ("my job", [0, 1])
    assert list((tmp_path / "scratch").rglob("*")) == [scratch]


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        (["rank3/t.json", "rank12/t.json"], [3, 12]),
        (["node0/rank_2/t.json", "node1/rank_9/t.json"], [2, 9]),
        (["worker0/rank4.json", "worker0/rank6.json"], [4, 6]),
        (["node0/local_rank5/t.json", "node1/local_rank5/t.json"], [0, 1]),
    ],
)
def test_traces_without_a_rank_take_it_from_their_folders_unless_each_node_counts_anew(
    tmp_path, names, ranks
):
    for number, name in enumerate(names):
        (file := tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text_of([span(f"op{number}", 0, 5)]))
    run = wb.import_trace(tmp_path / "job")
    assert run.ops[["rank_id", "name"]].values.tolist() == [[ranks[0], "op0"], [ranks[1], "op1"]]
    assert run.findings.query("code == 'rank-unknown'").message.is_unique


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (zipped({"a": trace()})[:-30], "zip archive is cut short"),
        (tarred({"a": trace(count=3000)})[:-900], "gzip stream is cut short"),
        (zipped({"model/data.pkl": b"", "model/version": b"3"}), "written by torch.save"),
        (zipped({"a": b" " * 2**20, "b": b""}), "300 times its size, which is the limit"),
        (zipped({"a.json": b"{}", "b.txt": b"text"}), "no file in it is a trace"),
        (zipped({}), "holds no files"),
    ],
    ids=["zip", "tar", "checkpoint", "expansion", "other-files", "empty"],
)
def test_a_bad_archive_is_named_with_its_cause(tmp_path, monkeypatch, content, cause):
    monkeypatch.setattr(limits, "ANY_EXPANSION_BYTES", 2**19)
    with pytest.raises(wb.WorkbenchError, match=cause) as raised:
        imported(tmp_path, content, "arrived")
    assert str(raised.value).startswith(f"Can't import {tmp_path / 'arrived'}") and wb.runs().empty


def test_a_jobs_folder_gives_a_run_for_each_kind_and_an_error_loses_no_other(tmp_path):
    content = {
        "traces/rank0.json": trace(0),
        "traces/rank1.json.zst": zstd.compress(trace(1)),
        "traces/rank2.json": b"",
        "oom.pickle": pickle.dumps(SNAPSHOT),
        "twice/a.json": trace(0),
        "twice/b.json": trace(0),
        "config.json": b'{"lr": 0.1}',
        "state.pkl": pickle.dumps([1]),
    }
    for name, data in content.items():
        (tmp_path / "job" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "job" / name).write_bytes(data)

    done = run_import(tmp_path / "job", "--html", tmp_path / "report.html")
    assert done.exit_code == 1 and "both of rank 0" in done.stderr
    assert "Left out, as of no known kind: config.json, state.pkl" in done.stderr
    assert sorted(wb.runs().name) == ["job-oom", "job-traces"]
    assert wb.load("job-traces").meta["ranks"] == [0, 1]
    assert "rank2.json" in finding(wb.load("job-traces"), "trace-skipped").message
    assert len(list(tmp_path.glob("report-job-*.html"))) == 2


def test_a_store_inside_the_folder_is_not_imported(tmp_path):
    (tmp_path / "trace.json").write_bytes(trace())
    assert [run_import(tmp_path).exit_code for _ in range(2)] == [0, 0]
    assert len(wb.runs()) == 1


def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(gzip.compress(trace()),), daemon=True).start()
    assert len(wb.import_trace(pipe).events) == 4
