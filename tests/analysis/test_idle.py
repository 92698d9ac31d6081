"""Why a GPU idles: on traces whose gaps are known, and on real ones against a count of microseconds."""

import gzip
import json
import random

import numpy as np
import pytest

import workbench as wb
from tests.traces import DATA, imported, kernel, launch, needs_data, span, step, text_of
from workbench.analysis.idle import idle_table
from workbench.analysis.steps import step_table
from workbench.importers.chrome_trace.damage import Damage
from workbench.importers.chrome_trace.parser import parse_trace
from workbench.session.tables.traces import store_idle
from workbench.views.privacy import without_source


def call(name, ts, dur, correlation=0, tid=1):
    return span(name, ts, dur, "cuda_runtime", tid=tid, correlation=correlation)


def annotation(name, ts, dur):
    return span(name, ts, dur, "user_annotation")


def around(*host):
    """A step of 1,000 µs in which the GPU works for the first 100 and the last 100."""
    first = [span("aten::mm", 0, 2), launch(0, 1), kernel("a", 0, 100, 1)]
    last = [span("aten::mm", 899, 1), launch(899, 2), kernel("b", 900, 100, 2)]
    return [step(0, 0, 1000), *first, *host, *last]


def causes(run):
    return run.idle.groupby("cause").idle_us.sum().loc[lambda sums: sums > 0].to_dict()


def finding(run):
    return run.findings.set_index("code").loc["gpu-idle"]


SYNC = [span("aten::is_nonzero", 100, 700), span("aten::item", 100, 700)]
SMALL_KERNELS = [span("aten::add", 100, 700), launch(790, 3), kernel("c", 791, 0, 3)]
LOADER = annotation("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 100, 700)


@pytest.mark.parametrize(
    ("host", "cause", "cure"),
    [
        ([LOADER, span("aten::stack", 200, 300)], "data", "num_workers"),
        (
            [annotation("_compile.compile_inner (dynamo_timed)", 100, 700), call("cudaFree", 200, 300)],
            "compile",
            "TORCH_TRACE",
        ),
        ([*SYNC, call("cudaStreamSynchronize", 100, 700)], "sync", "called by aten::is_nonzero"),
        ([call("hipMemcpyWithStream", 100, 700)], "sync", "non_blocking=True"),
        ([call("cudaMalloc", 100, 700)], "sync", "empty_cache"),
        ([span("aten::sort", 100, 700)], "cpu-ops", "such as aten::sort"),
        (SMALL_KERNELS, "launch", "reduce-overhead"),
        ([], "python", "with_stack=True"),
    ],
)
def test_a_gap_goes_to_what_the_host_was_doing_and_gets_its_cure(tmp_path, host, cause, cure):
    run = imported(tmp_path, around(*host))
    expected = {"python": 99, "launch": 1}
    expected[cause] = expected.get(cause, 0) + 700
    assert causes(run) == expected
    assert cure in finding(run).fix
    assert f"{expected[cause] / 800:.0%} of the idle time" in finding(run).message


def test_a_gap_is_not_the_hosts_fault_once_the_next_kernel_is_launched(tmp_path):
    events = [
        step(0, 0, 1000),
        span("aten::mm", 0, 300),
        launch(0, 1),
        kernel("a", 0, 100, 1),
        launch(299, 2),
    ]
    run = imported(tmp_path, [*events, call("cudaStreamSynchronize", 300, 700), kernel("b", 900, 100, 2)])
    assert causes(run) == {"launch": 200, "queued": 600}
    assert run.idle.wait_us.sum() == 700
    assert "doesn't tell" in finding(run).fix


def test_short_pauses_between_queued_kernels_call_for_fusion(tmp_path):
    kernels = [kernel("k", 10 + 5 * n, 2, 1) for n in range(100)]
    run = imported(tmp_path, [span("aten::mm", 0, 2), launch(0, 1, "cudaGraphLaunch"), *kernels])
    assert run.idle.short_gaps_us.sum() == 9 + 99 * 3
    assert "fewer and larger kernels" in finding(run).fix


def test_a_job_that_replays_cuda_graphs_is_not_told_to_use_them(tmp_path):
    run = imported(tmp_path, around(*SMALL_KERNELS, launch(500, 9, "cudaGraphLaunch_v10000")))
    assert "replays CUDA graphs already" in finding(run).fix
    assert "reduce-overhead" not in finding(run).fix


@pytest.mark.parametrize("launches", [[], [launch(0, 1), launch(899, 2)]])
def test_a_trace_without_operators_says_that_it_does_not_tell(tmp_path, launches):
    run = imported(tmp_path, [*launches, kernel("a", 0, 100, 1), kernel("b", 900, 100, 2)])
    assert causes(run)["unknown"] == 800 - bool(launches)
    assert finding(run).fix.startswith("The trace doesn't tell")


def test_a_thread_that_feeds_no_kernels_is_not_blamed(tmp_path):
    run = imported(tmp_path, around(call("cudaEventSynchronize", 100, 700, tid=2)))
    assert causes(run) == {"python": 799, "launch": 1}


def test_each_gpu_has_its_own_gaps_and_its_own_host(tmp_path):
    other = [call("cudaStreamSynchronize", 0, 490, tid=2), call("cudaLaunchKernel", 490, 10, 3, tid=2)]
    run = imported(tmp_path, around(*other, span("k", 500, 500, "kernel", pid=1, tid=7, correlation=3)))
    assert run.idle.groupby(["device", "cause"]).idle_us.sum().to_dict() == {
        ("cuda:0", "launch"): 1,
        ("cuda:0", "python"): 799,
        ("cuda:1", "launch"): 10,
        ("cuda:1", "sync"): 490,
    }


def test_a_wait_has_its_line_and_a_report_without_source_hides_its_range(tmp_path):
    host = [span("secret/train.py(7): log", 100, 750, "python_function"), annotation("my secret", 100, 720)]
    run = imported(tmp_path, around(*host, *SYNC, call("cudaStreamSynchronize", 100, 700)))
    assert (finding(run).file, finding(run).line) == ("secret/train.py", 7)
    assert "inside `my secret`" in finding(run).message
    hidden = without_source(run)
    assert "cudaStreamSynchronize, called by aten::is_nonzero" in finding(hidden).message
    assert "secret" not in hidden.findings.to_csv() + hidden.idle.to_csv()


def test_the_real_steps_of_a_job_get_the_same_split(tmp_path):
    class Writer(dict):
        write_table = dict.__setitem__

    (found,) = store_idle(imported(tmp_path, around(LOADER)).events, tables := Writer())
    assert tables["idle"].query("cause == 'data' and backend == 'observed'").idle_us.sum() == 700
    assert "88% of the idle time loading data" in found.message
    assert "under the profiler" in found.message


@pytest.mark.parametrize("seed", range(12))
def test_the_causes_add_up_to_each_steps_idle_time_in_any_trace(seed):
    pick = random.Random(seed)
    names = {
        "cpu_op": ["aten::to", "record_param_comms", "XBackward0", "autograd::engine::evaluate_function: X"],
        "user_annotation": [LOADER["name"], "nccl:all_reduce", "ProfilerStep#1", "ProfilerStep#2"],
        "python_function": ["a.py(1): f", "nn.Module: A_0", "<built-in method run_backward of x>"],
        "cuda_runtime": ["cudaLaunchKernel", "cudaMemcpyAsync", "cudaDeviceSynchronize"],
        "kernel": ["k"],
    }
    kinds = [*pick.sample(list(names), pick.randint(0, 5)), "kernel"]
    events = []
    for kind in [*pick.choices(kinds, k=pick.choice([0, 5, 80])), "kernel"]:
        times = pick.randrange(3000) + pick.choice([0, 0.125]), pick.choice([0, 1, 30, 400])
        ids = {"correlation": pick.randrange(9), "Sequence number": pick.randrange(3)}
        lane = {"pid": pick.randrange(2) if kind == "kernel" else 9, "tid": pick.randrange(2)}
        events.append(span(pick.choice(names[kind]), *times, kind, **lane, **ids))
    table = parse_trace(iter([text_of(events).encode()]), Damage()).events
    steps = step_table(table)
    idle = idle_table(table, steps).fillna({"step": -1})
    for row in steps.fillna({"step": -1}).itertuples():
        own = idle[(idle.step == row.step) & (idle.device == row.device)]
        assert own.idle_us.sum() == pytest.approx(row.idle_us, abs=0.01)


def counted_microseconds(path):
    """Marks each microsecond of a trace with whole times, and counts the idle ones of each cause."""
    events = [e for e in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"] if e.get("ph") == "X"]
    first = min(e["ts"] for e in events)
    work = sorted((e for e in events if e["cat"].lower().endswith(("kernel", "memcpy", "memset"))), key=start)
    calls = {e["args"]["correlation"]: e for e in events if e["cat"].lower().endswith("runtime")}
    steps = [e for e in events if e["name"].startswith("ProfilerStep#")]

    def during(spans):
        marks = np.zeros(int(max(map(end, events)) - first), bool)
        for each in spans:
            marks[int(each["ts"] - first) : int(end(each) - first)] = True
        return marks

    queued, previous = during([]), first
    for each in work:
        launched = end(calls[c]) if (c := each["args"]["correlation"]) in calls else first
        queued[int(max(previous, launched) - first) : int(each["ts"] - first)] = True
        previous = max(previous, end(each))
    # The steps last until their work is done, and begin when the work from before the recording is.
    in_steps = during([*steps, {"ts": steps[-1]["ts"], "dur": max(map(end, work)) - steps[-1]["ts"]}])
    for each in work:
        if each["args"]["correlation"] not in calls:
            in_steps[: int(end(each) - first)] = False
    idle = in_steps & ~during(work)
    data = during(e for e in events if e["name"].startswith("enumerate(DataLoader)"))
    pageable = [calls.get(e["args"]["correlation"]) for e in work if "Pageable" in e["name"]]
    sync = during([*filter(None, pageable), *(e for e in calls.values() if "Synchronize" in e["name"])])
    in_calls = during(
        e
        for e in events
        if e["cat"].lower().endswith(("runtime", "cpu_op", "operator")) and "#" not in e["name"]
    )
    counts = {}
    for cause, marks in {"queued": queued, "data": data, "sync": sync, "launch": in_calls}.items():
        counts[cause], idle = (idle & marks).sum(), idle & ~marks
    return {**counts, "python": idle.sum()}


def start(event):
    return event["ts"]


def end(event):
    return event["ts"] + event["dur"]


@needs_data
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["compile/a100_compile_cudagraphs_nccl", "diff_resnet50/control_workers0", "diff_resnet50/test_workers4"],
)
def test_the_split_of_a_real_trace_equals_a_count_of_its_microseconds(name):
    run, expected = wb.import_trace(DATA / f"{name}.json.gz"), counted_microseconds(DATA / f"{name}.json.gz")
    found = causes(run)
    found["launch"] += found.pop("cpu-ops", 0)
    margin_us = 0.001 * sum(expected.values())
    assert {cause: found.get(cause, 0) for cause in expected} == pytest.approx(expected, abs=margin_us)
    by_step = run.idle.groupby("step").idle_us.sum()
    assert by_step.tolist() == pytest.approx(run.steps.idle_us.tolist())


@needs_data
def test_the_job_with_cuda_graphs_has_its_blocking_copy_and_its_collectives_named():
    run = wb.import_trace(DATA / "compile/a100_compile_cudagraphs_nccl.json.gz")
    # The five copies take 138,788, 146,934, 145,633, 146,630 and 146,638 µs.
    assert "waits for 145 ms of a step in cudaMemcpyAsync, called by aten::to" in finding(run).message
    assert "the next kernel had been launched already" in finding(run).message
    assert "non_blocking=True" in finding(run).fix
    assert "reduce-overhead" not in finding(run).fix
    kernels = run.events[run.events.name.str.startswith("ncclKernel")].dropna(subset="parent")
    assert kernels.op.str.startswith("c10d::").all()
    assert 65536 * 384 * 4 in set(kernels.query("op == 'c10d::_reduce_scatter_base_'").size_bytes)
    assert run.ops.set_index("name").device_us["record_param_comms"] == 0
