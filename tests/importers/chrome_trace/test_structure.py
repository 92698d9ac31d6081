import json
import random

import pandas as pd
import pytest

import workbench as wb
from tests.models import finding
from tests.traces import by_name, imported, kernel, launch, parents, span, step, text_of

AWKWARD = [
    span("outer", 0, 100),
    span("twin a", 10, 20),
    span("twin b", 10, 20),
    span("instant", 30, 0),
    span("early", 40, 30),
    span("late", 60, 30),
    span("other thread", 10, 5, tid=2),
]


def test_awkward_spans_give_one_tree_in_any_order_and_no_negative_self_time(tmp_path):
    run = imported(tmp_path, AWKWARD)
    assert parents(run) == {
        "outer": None,
        "twin a": "outer",
        "twin b": "twin a",
        "instant": "twin b",
        "early": "outer",
        "late": "outer",
        "other thread": None,
    }
    assert by_name(run.events, "self_us")["outer"] == 100 - 20 - 50
    for seed in range(4):
        shuffled = random.Random(seed).sample(AWKWARD, len(AWKWARD))
        pd.testing.assert_frame_equal(imported(tmp_path, shuffled).events, run.events)


def test_nanoseconds_survive_large_timestamps(tmp_path):
    start = 7_203_669_603_018
    run = imported(tmp_path, [span("a", start + 0.757, 1.001), span("b", start + 0.759, 0.999)])
    assert run.events.start_us.tolist() == [0, 0.002]
    assert by_name(run.events, "self_us") == {"a": 0.002, "b": 0.999}


def test_python_frames_are_parents_but_take_no_self_time_from_an_operator(tmp_path):
    events = [span("outer", 0, 10), span("f.py(1): g", 1, 8, "python_function"), span("inner", 2, 3)]
    run = imported(tmp_path, events)
    assert parents(run)["inner"] == "f.py(1): g"
    assert by_name(run.ops, "self_us") == {"outer": 7, "f.py(1): g": 5, "inner": 3}


def test_a_kernel_has_the_operator_and_step_of_its_launch(tmp_path):
    events = [
        step(3, 0, 50),
        step(4, 50, 50),
        span("aten::mm", 10, 10),
        launch(12, 5),
        kernel("gemm", 70, 9, 5),
    ]
    run = imported(tmp_path, [*events, kernel("orphan", 80, 2, 6)])
    kernels = run.events[run.events.kind == "kernel"].set_index("name")
    assert kernels.loc["gemm", ["op", "step", "device", "stream"]].tolist() == ["aten::mm", 3, "cuda:0", "7"]
    assert kernels.loc["orphan", ["op", "parent", "thread"]].isna().all()
    assert run.ops.set_index("name").loc["aten::mm", ["self_us", "device_us"]].tolist() == [9, 9]


def test_a_launch_on_the_boundary_of_two_operators_goes_by_its_external_id(tmp_path):
    call = span("cudaLaunchKernel", 10, 0, "Runtime", tid="1", correlation=9, **{"external id": 1})
    first, second = (
        span(name, 10 * n, 10, "Operator", **{"External id": n + 1}) for n, name in enumerate("ab")
    )
    run = imported(tmp_path, [first, second, call, kernel("k", 30, 1, 9, "Kernel", "stream 7")])
    assert run.events.op.dropna().tolist() == ["a"]


def test_gpu_time_is_split_with_its_overlap(tmp_path):
    work = [
        kernel("gemm", 10, 30),
        kernel("gemm on another stream", 20, 10, stream=8),
        kernel("ncclDevKernel_AllReduce", 30, 30, stream=9),
        kernel("Memcpy HtoD", 55, 15, cat="gpu_memcpy"),
        kernel("ProfilerStep#1", 10, 60, cat="gpu_user_annotation"),
        kernel("Stream Sync", 0, 90, cat="cuda_sync"),
    ]
    (row,) = imported(tmp_path, [step(1, 0, 100), *work]).steps.itertuples()
    assert (row.compute_us, row.communication_us, row.copy_us) == (30, 30, 15)
    assert (row.overlap_us, row.exposed_communication_us, row.idle_us) == (15, 20, 40)


def test_a_steps_window_lasts_until_its_work_is_done(tmp_path):
    events = [
        step(1, 0, 10),
        step(2, 10, 10),
        launch(1, 1),
        launch(11, 2),
        kernel("k", 5, 20, 1),
        kernel("k", 25, 20, 2),
    ]
    steps = imported(tmp_path, events).steps
    assert steps[["duration_us", "window_us", "compute_us"]].values.tolist() == [[10, 25, 20], [10, 20, 20]]


def test_work_that_was_queued_before_the_recording_is_in_no_step(tmp_path):
    run = imported(
        tmp_path, [step(1, 0, 50), kernel("old", 1, 39, 3), launch(2, 8), kernel("new", 40, 45, 8)]
    )
    assert run.steps[["window_us", "compute_us"]].values.tolist() == [[45, 45]]
    assert wb.diff(run, run).summary.set_index("measure").a["kernel time"] == 45


def test_the_empty_last_step_of_a_loop_is_left_out_of_the_means(tmp_path):
    work = [
        span("aten::mm", 10, 20),
        span("aten::mm", 110, 20),
        span("cudaDeviceSynchronize", 201, 1, "cuda_runtime"),
    ]
    run = imported(tmp_path, [step(1, 0, 100), step(2, 100, 100), step(3, 200, 4), *work])
    assert run.steps.is_remnant.tolist() == [False, False, True]
    assert run.totals.step_us[0] == 100 and "mean of 2 steps" in run.meta["headline"]
    assert wb.diff(run, run).summary.set_index("measure").a["operator time on the CPU"] == 20


def test_a_step_number_that_comes_again_is_another_step(tmp_path):
    markers = [step(1, 0, 10), {**step(1, 1, 9), "tid": 2}, step(1, 10, 10), step(1, 500, 10)]
    run = imported(tmp_path, [*markers, span("aten::mm", 501, 2)])
    assert run.steps[["step", "duration_us"]].values.tolist() == [[1, 10], [2, 10], [3, 10]]
    assert by_name(run.events, "step")["aten::mm"] == 3


def test_what_a_trace_lacks_is_unknown_and_not_zero(tmp_path):
    cpu = imported(tmp_path, [span("aten::mm", 0, 5)])
    assert cpu.steps[["step", "compute_us", "idle_us", "data_loading_us"]].isna().all(axis=None)
    assert cpu.totals.step_us.isna().all() and cpu.ops.device_us.isna().all()
    assert finding(cpu, "no-steps")
    assert imported(tmp_path, [kernel("alone", 0, 5)]).steps.compute_us.tolist() == [5]


def test_the_legacy_exporters_bare_list_is_cpu_operators(tmp_path):
    events = [{"name": "mul", "ph": "X", "ts": 1.5, "dur": 2, "tid": 1, "pid": "CPU functions", "args": {}}]
    run = imported(tmp_path, json.dumps(events))
    assert run.events[["kind", "name", "device", "duration_us"]].values.tolist() == [["op", "mul", "cpu", 2]]


def test_begin_and_end_events_are_spans(tmp_path):
    halves = [("B", "a", 0), ("B", "b", 1), ("E", "", 3), ("E", "", 9)]
    run = imported(
        tmp_path, [{"ph": ph, "name": name, "ts": ts, "pid": 1, "tid": 1} for ph, name, ts in halves]
    )
    assert by_name(run.ops, "self_us") == {"a": 7, "b": 2}


def write_rank(folder, name, rank, communication_us):
    events = [step(1, 0, 100), kernel("ncclKernel_AllReduce", 90 - communication_us, communication_us)]
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(text_of(events, distributedInfo={"rank": rank, "world_size": "4"}))


def test_the_straggler_is_the_rank_that_the_others_wait_for(tmp_path):
    for rank, communication_us in enumerate((50, 48, 5)):
        write_rank(tmp_path / "job", f"host{9 - rank}.json", rank, communication_us)
    (tmp_path / "job" / "notes.txt").write_text("lr 0.1")
    run = wb.import_trace(tmp_path / "job")
    assert run.steps.rank_id.tolist() == run.totals.rank_id.tolist() == [0, 1, 2]
    assert "Rank 2 is the straggler" in finding(run, "straggler").message
    assert "3 of 4 ranks" in finding(run, "straggler").message
    assert "notes.txt" in finding(run, "trace-skipped").message
    assert run.diff(0, 2).ops.delta_us.tolist() == [-45]


def test_two_traces_of_one_rank_are_refused_and_nothing_is_stored(tmp_path, store):
    for name in ("a.json", "b.json"):
        write_rank(tmp_path / "job", name, 0, 5)
    with pytest.raises(wb.WorkbenchError, match=r"a\.json and b\.json are both of rank 0"):
        wb.import_trace(tmp_path / "job")
    assert not store.exists()


def test_traces_without_a_rank_go_by_their_names(tmp_path):
    (tmp_path / "job").mkdir()
    for name in ("rank_10.json", "rank_2.json"):
        (tmp_path / "job" / name).write_text(text_of([span(name, 0, 1)]))
    assert by_name(wb.import_trace(tmp_path / "job").ops, "rank_id") == {"rank_2.json": 2, "rank_10.json": 10}


def test_files_that_may_be_of_one_process_have_no_straggler(tmp_path):
    (tmp_path / "job").mkdir()
    for number in (1, 2):
        (tmp_path / "job" / f"host_7.{number}.json").write_text(text_of([step(number, 0, 100 * number)]))
    assert set(wb.import_trace(tmp_path / "job").findings.code) == {"rank-unknown"}
