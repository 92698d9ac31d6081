"""Whatever happens to a process, a disk or a file, finished runs stay whole, and others say why not."""

import contextlib
import errno
import itertools
import shutil
import signal
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.models import finding, profile
from tests.processes import Python, on_one_worker, run_python
from tests.traces import span, text_of
from workbench.record import schema

FULL = {"backends": ("eager", "aot_eager"), "trace": True, "memory": True}
KILLED = """
import os, pathlib, signal, sys, torch
from tests.models import profile
from workbench.measure import paired
paired.PATIENCE_S, renames, replace = 0, [], pathlib.Path.replace
def fatal(path, target):
    renames.append(target)
    if sum(each.name == sys.argv[1] for each in renames) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(path, target)
pathlib.Path.replace = fatal
profile(lambda x: x.sin(), torch.ones(2), name="victim", trace=True, memory=True)
"""


def profiled(name, **options):
    return profile(lambda x: x.sin(), torch.ones(2, requires_grad=True), name=name, **FULL, **options)


def read_whole(run, scratch):
    """Reads everything that the run's manifest lists."""
    tables = {name: getattr(run, name) for name in schema.TABLES}
    for subgraph, stored in run._manifest["code"].items():
        for backend in (None, *stored["backends"]):
            assert run.code(subgraph, backend)
        run.write_repro(subgraph, "eager", scratch / "repro.py")
    if run._manifest["traces"]:
        run.to_tensorboard(scratch / "logs")
    return tables


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return profiled("finished", store=tmp_path_factory.mktemp("original"))


@pytest.fixture
def finished(original, store):
    run = wb.Run(shutil.copytree(original.path, store / original.id))
    yield run
    assert contents(run.path) == contents(original.path)


def test_a_run_opens_with_its_results_so_far_before_each_file_rename(store, tmp_path, monkeypatch):
    """A copy of the store at that moment is what a kill there would leave, half-written file included."""
    copies, replace = [], Path.replace

    def copying(path, target):
        copies.append(shutil.copytree(store, tmp_path / f"copy {len(copies)}"))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copying)
        whole = profiled("victim")
    assert len(copies) > 30 and wb.runs(copies[0]).empty
    measured = []
    for copy in copies[1:]:
        run = wb.load("victim", copy)
        assert run.meta["status"] == "incomplete" and run.findings.code[0] == "incomplete"
        measured.append(run.timings.median_us.count() + run.totals.step_us.count())
    assert measured == sorted(measured) and measured[-1] == len(whole.timings) + len(whole.totals)
    for copy in copies[1::6]:
        read_whole(run := wb.load("victim", copy), tmp_path)
        assert "This run is incomplete" in run._repr_html_()


@on_one_worker
@pytest.mark.parametrize(("file", "nth", "steps"), [("totals.parquet", 1, 0), ("events.parquet", 1, 2)])
def test_a_killed_process_leaves_an_incomplete_run(finished, store, tmp_path, request, file, nth, steps):
    done = run_python(KILLED, file, nth, cwd=request.config.rootpath)
    assert done.returncode == -signal.SIGKILL, done.stderr
    run = wb.load("victim")
    assert "killed" in finding(run, "incomplete").message
    assert read_whole(run, tmp_path)["totals"].step_us.count() == steps
    assert wb.runs().status.tolist() == ["incomplete", "complete"]


@pytest.mark.parametrize("room", [0, 3, 12, 20, 28])
def test_a_full_disk_is_named_and_leaves_what_was_written(finished, store, tmp_path, monkeypatch, room):
    count, open_ = itertools.count(), Path.open

    def filling(path, mode="r", *args, **options):
        if "w" in mode and store in path.parents and next(count) >= room:
            open_(path, "wb").close()
            raise OSError(errno.ENOSPC, "No space left on device")
        return open_(path, mode, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", filling)
        with pytest.raises(wb.WorkbenchError, match=r"Can't write .*: No space left"):
            profiled("victim")
    assert not list(store.rglob("*.partial"))
    assert wb.runs().status.tolist() == ["incomplete"] * bool(room) + ["complete"]
    if room:
        read_whole(wb.load("victim"), tmp_path)


@on_one_worker
def test_eight_processes_write_to_one_store_while_each_lists_it(tmp_path):
    (trace := tmp_path / "trace.json").write_text(text_of([span("aten::mm", 0, 5)]))
    code = """
import pathlib, sys, time, warnings, workbench as wb
wb.import_trace, wb.runs
pathlib.Path(f"ready {sys.argv[1]}").touch()
while len(list(pathlib.Path().glob("ready *"))) < 8:
    time.sleep(0.01)
warnings.filterwarnings("error", "Can't read")
for n in range(3):
    wb.import_trace("trace.json", name=f"{sys.argv[1]} {n}")
    assert set(wb.runs().status) == {"complete"}
"""
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(Python(code, n, cwd=trace.parent)) for n in range(8)]
        assert [writer.wait().stderr for writer in writers] == [""] * 8
    assert sorted(wb.runs().name) == [f"{writer} {n}" for writer in range(8) for n in range(3)]
    assert {wb.load(run_id).ops.self_us[0] for run_id in wb.runs().id} == {5}


def test_each_damaged_file_is_named_and_stops_no_listing(finished, store, tmp_path):
    victim = Path(shutil.copytree(finished.path, store / "victim"))
    files = [path for path in victim.rglob("*.*") if path.name != "log.txt"]
    assert {path.suffix for path in files} == {".json", ".parquet", ".txt", ".gz"}
    for path in files:
        content = path.read_bytes()
        path.write_bytes(content[: len(content) // 2] + b"\xff")
        with pytest.raises(wb.WorkbenchError, match=path.name):
            read_whole(wb.Run(victim), tmp_path)
        assert wb.load(finished.id).path == finished.path
        path.write_bytes(content)


def test_a_flipped_bit_in_a_stored_number_is_an_error(finished, tmp_path):
    victim = Path(shutil.copytree(finished.path, tmp_path / "victim"))
    content = bytearray((path := victim / "tables" / "totals.parquet").read_bytes())
    content[content.index(finished.totals.ratio[1].tobytes()[1:5])] ^= 1
    path.write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=r"totals\.parquet"):
        _ = wb.Run(victim).totals
