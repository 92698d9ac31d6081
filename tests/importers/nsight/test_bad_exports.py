import contextlib
import gzip
import os
import random
import shlex
import sqlite3

import pandas as pd
import pytest

import workbench as wb
from tests.importers.nsight.exports import CALLS, KERNELS, NVTX, call, imported, kernel, launched, nvtx, write
from tests.models import finding
from workbench.importers import limits as file_limits
from workbench.importers.chrome_trace import limits
from workbench.importers.nsight import database, export

ROWS = [nvtx("forward", 0, 10), *launched("gemm", 1, 1)]
MANY = [row for number in range(1, 300) for row in launched("gemm", 5 * number, number)]
ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT x AS id, x AS value FROM n"


def refusal(path):
    with pytest.raises(wb.WorkbenchError) as raised:
        wb.import_trace(path)
    assert str(raised.value).startswith(f"Can't import {path}: ")
    assert wb.runs().empty
    return str(raised.value)


@pytest.mark.parametrize(
    ("rows", "script", "cause"),
    [
        ([], "", "has no CUDA tables"),
        (ROWS[:1], "", "has NVTX ranges, but no CUDA tables"),
        (ROWS, f"DELETE FROM {KERNELS}", "calls of CUDA, but no kernel"),
        ([], "DROP TABLE StringIds; CREATE TABLE customers (name)", "not an export of Nsight Systems"),
        (ROWS, f"DROP TABLE {KERNELS}; CREATE VIEW {KERNELS} AS {ENDLESS}", f"{KERNELS} is a view"),
        (ROWS, f"DROP TABLE StringIds; CREATE VIEW stringids AS {ENDLESS}", "StringIds is a view"),
        (ROWS, f"CREATE VIEW TARGET_INFO_GPU AS {ENDLESS}", "TARGET_INFO_GPU is a view"),
        (ROWS, f"ALTER TABLE {KERNELS} ADD gridX AS (zeroblob(1e9))", "has a computed column"),
        (ROWS, f"ALTER TABLE {CALLS} RENAME nameId TO other", f"{CALLS} has no column nameId"),
        (ROWS, f"UPDATE {KERNELS} SET start = 'soon'", "KERNEL.start holds text in place of a whole number"),
        (ROWS, f"UPDATE {KERNELS} SET end = NULL", "KERNEL.end holds NULL"),
        (ROWS, f"UPDATE {CALLS} SET globalTid = 1.5", "RUNTIME.globalTid holds a fraction"),
        (ROWS, f"UPDATE {NVTX} SET text = x'00ff'", "EVENTS.text holds bytes in place of text"),
        (ROWS, "DELETE FROM StringIds WHERE value = 'gemm'", "which isn't in StringIds"),
        (ROWS, "DROP TABLE StringIds", "which isn't in StringIds"),
        (ROWS, f"UPDATE {KERNELS} SET end = 9223372036854775807", "more than 11 days"),
        (
            [*ROWS, *(nvtx("deep", n, 3000 - n, tid=2) for n in range(1001))],
            "",
            "nested more than 1,000 deep",
        ),
        ([kernel("k", 0, 1, pid=pid + 1) for pid in range(257)], "", "more than 256 of its processes"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_unusable_database_is_refused_with_its_cause(tmp_path, rows, script, cause):
    assert cause in refusal(write(tmp_path / "step.sqlite", rows, script))


@pytest.mark.parametrize(
    ("module", "limit", "value", "cause"),
    [
        (limits, "EVENTS", 500, "more than 500 events"),
        (file_limits, "TEXT_BYTES", 2**16, "GiB of text"),
    ],
)
def test_past_a_limit_of_size_an_export_is_refused(tmp_path, monkeypatch, module, limit, value, cause):
    monkeypatch.setattr(module, limit, value)
    assert cause in refusal(write(tmp_path / "step.sqlite", MANY))


def test_a_statement_that_takes_too_many_steps_is_stopped(tmp_path):
    with pytest.raises(file_limits.UnreadableError, match="far more steps"):  # noqa: SIM117
        with database.opened(write(tmp_path / "step.sqlite", MANY)) as opened:
            list(opened.rows(f"SELECT sum(a.start) FROM {CALLS} a, {CALLS} b, {CALLS} c, {CALLS} d"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda whole: whole[:-4096], "cut short, after"),
        (lambda whole: b"", "it is empty"),
        (lambda whole: bytes(16) + whole[16:], "it isn't an SQLite database"),
        (lambda whole: whole[:40], "cut short, after 40"),
        (lambda whole: whole[:-4096] + bytes(4096), "the database is damaged"),
        (lambda whole: whole[:100] + b"\xff" * 3996 + whole[4096:], "the database is damaged"),
        (lambda whole: gzip.compress(whole)[:-99], "the gzip stream is cut short"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, change, cause):
    path = write(tmp_path / "step.sqlite", MANY)
    path.write_bytes(change(path.read_bytes()))
    assert cause in refusal(path)


@pytest.mark.slow
def test_random_damage_gives_a_run_or_a_clear_error(tmp_path):
    whole, rng = (
        write(path := tmp_path / "step.sqlite", ROWS, "PRAGMA page_size = 512; VACUUM").read_bytes(),
        random.Random(0),
    )
    used, refused = [at for at, byte in enumerate(whole) if byte and at > 15], 0
    for _ in range(25):
        damaged = bytearray(whole)
        for at in rng.sample(used, 4):
            damaged[at] = rng.randrange(256)
        path.write_bytes(damaged)
        try:
            assert wb.import_trace(path).events.duration_us.min() >= 0
        except wb.WorkbenchError:
            refused += 1
    assert refused


def test_a_database_that_is_being_written_is_refused(tmp_path):
    path = write(tmp_path / "step.sqlite", MANY, "PRAGMA journal_mode = WAL")
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.execute(f"DELETE FROM {KERNELS} WHERE correlationId > 1")
        assert "a program is writing it" in refusal(path)
    assert (wb.import_trace(path).events.kind == "kernel").sum() == 1


def test_an_event_that_ends_before_it_starts_is_dropped(tmp_path):
    run = imported(tmp_path, [*ROWS, kernel("backwards", 9, 3), nvtx("backwards", 0.5, 0.2)])
    assert run.events.name.tolist() == ["forward", "cudaLaunchKernel", "gemm"]
    assert "2 events were dropped" in finding(run, "trace-repaired").message


def test_a_bad_export_among_good_ones_is_left_out_and_named(tmp_path):
    (folder := tmp_path / "job").mkdir()
    write(folder / "rank0.sqlite", [])
    write(folder / "rank1.sqlite", ROWS)
    run = wb.import_trace(folder)
    assert run.meta["ranks"] == [1]
    assert f"{folder / 'rank0.sqlite'}: this export" in finding(run, "trace-skipped").fix


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_nothing_is_written_to_or_beside_the_export(tmp_path, journal):
    (folder := tmp_path / "a b?mode=rwc#%41'é").mkdir()
    path = write(folder / f"{'x' * 225}?vfs=none.sqlite", ROWS, f"PRAGMA journal_mode = {journal}")
    before = path.read_bytes()
    os.utime(folder, ns=(0, 0))
    folder.chmod(0o555)
    try:
        assert len(wb.import_trace(path).events) == 3
    finally:
        folder.chmod(0o755)
    assert (path.read_bytes(), folder.stat().st_mtime_ns) == (before, 0)


def test_nothing_of_the_recorder_reaches_the_run_or_its_report(tmp_path):
    secret = "hunter2"
    planted = {
        "META_DATA_CAPTURE (name, value)": f"'PROCESS_0:ENVIRONMENT_VARIABLE', 'TOKEN={secret}'",
        "META_DATA_EXPORT (name, value)": f"'EXPORT_PARAM_INPUT_PATH_ABS', '/home/{secret}'",
        "EXPORT_META_DATA (name, value)": f"'EXPORT_PRODUCT_VERSION', '{secret}'",
        "TARGET_INFO_SYSTEM_ENV (name, value)": f"'Hostname', '{secret}'",
        "TARGET_INFO_GPU (name, uuid)": f"'H100', '{secret}'",
        "PROCESSES (pid, name)": f"100, 'python --token {secret}'",
        "ProcessStreams (filenameId, contentId)": "900, 901",
        "ThreadNames (nameId, globalTid)": f"901, {call(0, 0)[1]['globalTid']}",
    }
    script = "".join(
        f"CREATE TABLE {table}; INSERT INTO {table} VALUES ({row});" for table, row in planted.items()
    )
    script += f"INSERT INTO StringIds VALUES (900, '/tmp/{secret}.log'), (901, 'password: {secret}');"
    names = [nvtx(f"thread {secret}", 0, None, 39), nvtx(f"domain {secret}", 0, None, 75, registered=True)]
    run = imported(tmp_path, [*ROWS, *names], script)
    texts = []
    for file in filter(os.path.isfile, run.path.rglob("*")):
        content = file.read_bytes()
        is_table = content.startswith(b"PAR1")
        content = pd.read_parquet(file).to_csv().encode() if is_table else content
        texts.append((gzip.decompress(content) if file.suffix == ".gz" else content).decode())
    # A report is made from the run's folder alone.
    assert sum("gemm" in text for text in texts) >= 3
    assert not any(secret in text for text in texts)
    assert run.meta["device_name"] == "H100"


def test_any_text_is_kept_as_a_name(tmp_path):
    name = '"},{"ph":"X"\\ </script>\n${x}\u2028é'
    script = f"INSERT INTO {NVTX} (start, end, eventType, globalTid, text) SELECT 1, 2, 59, globalTid, "
    script += f"CAST(x'62ff64' AS TEXT) FROM {CALLS}"
    run = imported(tmp_path, [nvtx(name, 0, 10), *launched(name, 1, 1), kernel("x" * 9999, 0, 1)], script)
    assert set(run.events.name) == {name, "b\ufffdd", "cudaLaunchKernel", "x" * export.NAME_CHARACTERS}


@pytest.mark.parametrize("name", ["my job's $(step).nsys-rep", "-old.qdrep", "renamed"])
def test_for_a_report_the_error_gives_the_command_that_exports_it(tmp_path, name):
    (path := tmp_path / name).write_bytes(b"NVIDIA Tegra Profiler Report" if name == "renamed" else b"?")
    words = shlex.split(refusal(path).splitlines()[-1])
    report = f"{path}.nsys-rep" if name == "renamed" else str(path)
    assert words[-7:] == [
        "nsys",
        "export",
        "--type",
        "sqlite",
        "--output",
        f"{tmp_path / path.stem}.sqlite",
        report,
    ]
    assert words[:-7] == (["cp", str(path), report, "&&"] if name == "renamed" else [])


def test_a_folder_of_reports_gets_a_command_for_each(tmp_path):
    (folder := tmp_path / "job").mkdir()
    (folder / "a.nsys-rep").write_bytes(b"?")
    (folder / "b.nsys-rep.gz").write_bytes(gzip.compress(b"NVIDIA Tegra Profiler Report"))
    first, second = refusal(folder).splitlines()[1:]
    assert shlex.split(first)[-2:] == [str(folder / "a.sqlite"), str(folder / "a.nsys-rep")]
    assert second.startswith("Unpack b.nsys-rep.gz, and run: nsys export")
    assert "No such file" in refusal(tmp_path / "absent.nsys-rep")
