"""Logs from other people's jobs, against the figures of their manifest, which another parser gave."""

import json
import re

import pytest

import workbench as wb
from tests.compile_logs import messages
from tests.traces import DATA
from workbench.importers.compile_log import records
from workbench.importers.compile_log.damage import Damage
from workbench.views.sheets import compiles

JOBS = DATA / "jobs"
LOGS = JOBS / "torch_trace"
FILES = json.loads((JOBS / "manifest.json").read_text())["files"] if LOGS.exists() else []
FACTS = {file["name"]: file["facts"] for file in FILES if file["kind"] == "torch_trace"}
pytestmark = pytest.mark.skipif(not FACTS, reason="the real logs are absent")


@pytest.mark.parametrize("name", FACTS)
def test_a_log_gives_the_figures_of_the_manifest(name):
    facts, run, damage = FACTS[name], wb.import_compile_log(JOBS / name), Damage()
    read = list(records.read([(JOBS / name).read_bytes()], damage))
    frames = run.frames.dropna(subset="compile_id")
    with_payload = [record for record in read if record.envelope.has_payload]
    found = {
        "records": len(read),
        "unparsable_lines": damage.other_lines + damage.malformed,
        "payloads": len(with_payload),
        "payload_md5_mismatches": damage.failed_digests,
        "strings": sum(record.envelope.interned is not None for record in read),
        "torch_version": [run.meta["versions"]["torch"]] if "torch" in run.meta["versions"] else [],
        "compile_ids": list(dict.fromkeys(frames["compile_id"])),
        "dynamo_starts": len(frames),
        "recompiles": len(run.recompiles),
        "graph_breaks": len(run.breaks),
        "restarts": frames["restarts"].sum(),
        "failures": len(messages(run, "dynamo-error")),
        "output_codes": frames["triton_kernels"].count(),
        "triton_kernels": frames["triton_kernels"].sum(),
        "backward_compiles": frames["backward_s"].count(),
    }
    assert found == {key: facts[key] for key in found}
    assert run.meta["ranks"] == (facts["ranks"] or [0]) and run.meta["status"] == "complete"
    assert len(messages(run, "log-damaged")) == bool(facts["payload_md5_mismatches"])
    if facts["total_compile_s"] is None:
        assert run.frames["compile_s"].isna().all()
    else:
        for table in (run.frames, run.compiles):
            assert table["compile_s"].sum() == pytest.approx(facts["total_compile_s"], abs=1e-5)


def test_breaks_of_2024_are_at_the_lines_between_the_graphs():
    run = wb.import_compile_log(LOGS / "breaks_2024.log")
    assert run.nodes["line"].tolist() == [9550, 9552, 9554]
    assert run.breaks[["line", "cause"]].values.tolist() == [[9551, "explicit"], [9553, "explicit"]]


def test_cache_lookups_keep_their_order_and_torchs_reason():
    caches = wb.import_compile_log(LOGS / "cache_hit_miss_2.6.log").caches
    assert caches.query("cache == 'inductor'")["result"].tolist() == ["miss", "hit", "miss"]
    assert (
        caches.query("result == 'bypass'")["reason"].str.contains("target flex_attention").tolist()
        == [True] * 3
    )


def test_the_rank_from_another_job_is_named_and_keeps_the_rank_in_its_name():
    run = wb.import_compile_log(LOGS / "diverging_ranks")
    assert run.ranks[["rank_id", "program", "graphs"]].values.tolist() == [
        [0, "A", 4],
        [1, "A", 4],
        [5, "B", 2],
    ]
    (message,) = messages(run, "ranks-differ")
    assert message.startswith("Rank 5 didn't compile the same as ranks 0 and 1. They part after 2 equal")
    assert "name says rank 5 and its records say rank 1" in messages(run, "log-rank")[0]
    assert set(run.recompiles["cause"]) == {"shared-wrapper"}
    assert not messages(wb.import_compile_log(LOGS / "two_ranks"), "ranks-differ")


def test_the_code_of_aotinductor_is_kept_although_it_has_no_compile_id():
    run = wb.import_compile_log(LOGS / "provenance_aoti_2.9.log")
    assert "aoti_runtime/interface.h" in run.code("g0.s0", "inductor")


def test_the_table_of_phases_has_the_autotuning_of_first_calls():
    path = LOGS / "diverging_ranks" / "dedicated_log_torch_trace_rank_0.log"
    logged_us = re.findall(
        r'\{"compilation_metrics.*"runtime_triton_autotune_time_us": (\d+)', path.read_text()
    )
    *_, last = compiles.phases(wb.import_compile_log(path)).rows
    assert last[0] == "first calls" and last[-1] == f"{sum(map(int, logged_us)) / 1000:.0f} ms"
