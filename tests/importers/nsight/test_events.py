import gzip
import itertools
import json
import lzma

import pytest
import torch

import workbench as wb
from tests.importers.nsight.exports import (
    call,
    copy,
    imported,
    kernel,
    kernels,
    launched,
    nvtx,
    replay,
    write,
)
from tests.models import finding
from tests.traces import by_name, parents
from workbench.transforms import ranges
from workbench.views import sheets


def test_a_launch_is_matched_by_correlation_id_and_process(tmp_path):
    run = imported(
        tmp_path,
        [
            nvtx("aten::mm, op_id = 1", 0, 10, pid=200),
            *launched("gemm", 1, 5, pid=200),
            nvtx("aten::relu, op_id = 1", 0, 10, pid=100),
            *launched("relu", 2, 5, pid=100, device=1),
            call(3, 6, pid=100),
            kernel("lost", 1010, 1011, 6, pid=200),
            nvtx("load", 0, 5, pid=300),
        ],
    )
    assert kernels(run, "op") == {"gemm": "aten::mm", "relu": "aten::relu", "lost": None}
    assert kernels(run, "parent")["lost"] is None
    assert kernels(run, "rank_id") == {"gemm": 0, "lost": 0, "relu": 1}
    assert kernels(run, "device") == {"gemm": "cuda:0", "lost": "cuda:0", "relu": "cuda:1"}
    assert "rank 0 is process 200, rank 1 is process 100" in finding(run, "rank-unknown").message
    assert "1 process that used no GPU" in finding(run, "processes-left-out").message
    assert "straggler" not in set(run.findings.code)


def test_one_process_may_drive_several_gpus(tmp_path):
    run = imported(tmp_path, [*launched("a", 0, 1), *launched("b", 5, 2, device=3), copy(8, 1, 2, pid=None)])
    assert by_name(run.steps.rename(columns={"device": "name"}), "compute_us") == {"cuda:0": 2, "cuda:3": 2}
    assert run.steps.copy_us.tolist() == [1, 0]
    assert run.meta["ranks"] == [0]


@pytest.mark.parametrize("is_one_file", [True, False])
def test_the_process_that_waits_least_in_collectives_is_the_straggler(tmp_path, is_one_file):
    def rank(number, wait_us):
        owner = {"pid": 100 + number, "device": number}
        collective = kernel("ncclDevKernel_AllReduce", 100 - wait_us, 100, 1, **owner)
        return [nvtx("step 4", 0, 100, pid=100 + number), call(1, 1, pid=100 + number), collective]

    (folder := tmp_path / "job").mkdir()
    if is_one_file:
        write(folder / "all.sqlite", [*rank(0, 60), *rank(1, 5)])
    else:
        write(folder / "b_rank0.sqlite", rank(0, 60))
        (folder / "a_rank1.xz").write_bytes(lzma.compress(write(tmp_path / "plain", rank(1, 5)).read_bytes()))
    run = wb.import_trace(folder)
    assert run.steps.communication_us.tolist() == [60, 5]
    assert finding(run, "straggler").message.startswith("Rank 1 is the straggler")
    assert finding(run, "straggler").rank_id == 1


def test_exports_of_one_name_take_their_ranks_from_their_folders(tmp_path):
    for number in (2, 10):
        (folder := tmp_path / "job" / f"rank{number}").mkdir(parents=True)
        write(folder / "step.sqlite", [kernel(f"k{number}", 0, 1)])
    assert kernels(wb.import_trace(tmp_path / "job"), "rank_id") == {"k2": 2, "k10": 10}
    folder.rename(folder.with_name("rank3"))
    assert kernels(wb.import_trace(tmp_path / "job"), "rank_id") == {"k2": 2, "k10": 3}


def test_the_ranks_of_one_export_for_each_node_are_numbered_through(tmp_path):
    (folder := tmp_path / "job").mkdir()
    for node in range(2):
        rows = [kernel(f"k{2 * node + gpu}", 0, 1, pid=100 + gpu, device=gpu) for gpu in range(2)]
        write(folder / f"node{node}.sqlite", rows)
    assert kernels(wb.import_trace(folder), "rank_id") == {"k0": 0, "k1": 1, "k2": 2, "k3": 3}


def test_copies_replays_and_calls_are_named_as_in_a_profiler_trace(tmp_path):
    rows = [call(0, 1, "cudaMemcpyAsync_v3020"), copy(4096, 2, 5, 1), call(5, 2, "cudaGraphLaunch_v10000")]
    run = imported(tmp_path, [*rows, replay(10, 30, 2)])
    copied, replayed = "Memcpy HtoD (Pageable -> Device)", "CUDA graph replay (graph 4)"
    assert parents(run).items() >= {(copied, "cudaMemcpyAsync"), (replayed, "cudaGraphLaunch")}
    assert by_name(run.ops, "kind")[replayed] == "cuda_graph"
    assert by_name(run.ops, "size_bytes")[copied] == 4096
    assert run.steps[["compute_us", "copy_us", "idle_us"]].to_numpy().tolist() == [[20, 3, 7]]


def test_a_short_name_that_says_too_little_gives_way_to_the_full_one(tmp_path):
    names = {
        "Kernel2": "void cutlass::Kernel2<gemm>()",
        "dispatch": "deep_ep::dispatch()",
        "add": "at::add<f>()",
    }
    run = imported(
        tmp_path, [kernel(short, n, n + 1, full=full) for n, (short, full) in enumerate(names.items())]
    )
    assert run.events.name.tolist() == [names["Kernel2"], names["dispatch"], "add"]
    assert run.steps.communication_us.tolist() == [1]


def test_the_ranges_of_emit_nvtx_become_operators(tmp_path):
    cases = [
        (
            "aten::addmm, seq = 7, op_id = 31, sizes = [[2, 3], []], input_op_ids = [(1,0)]",
            "op",
            "aten::addmm",
        ),
        ("aten::view, op_id = 4", "op", "aten::view"),
        ("aten::mul", "op", "aten::mul"),
        ("MulBackward0, seq = 7, op_id = 9", "op", "MulBackward0"),
        ("MulBackward0, stashed seq=7", "op", "MulBackward0"),
        ("c10d::allreduce_, op_id = 2", "op", "c10d::allreduce_"),
        ("FSDP::all_gather, op_id = 2", "annotation", "FSDP::all_gather"),
        ("Optimizer.step#SGD.step, op_id = 3", "annotation", "Optimizer.step#SGD.step"),
        ("my::range", "annotation", "my::range"),
        ("prefill, seq = 512 tokens", "annotation", "prefill, seq = 512 tokens"),
        ("attention, seq=2048", "annotation", "attention, seq=2048"),
    ]
    run = imported(
        tmp_path, [*(nvtx(case[0], n, n + 1) for n, case in enumerate(cases)), kernel("k", 50, 51)]
    )
    assert run.events[["kind", "name"]].to_numpy().tolist()[:-1] == [[kind, name] for _, kind, name in cases]


def test_each_kind_of_range_holds_the_launches_of_its_thread(tmp_path):
    run = imported(
        tmp_path,
        [
            nvtx("NCCL", 0, None, 75),
            nvtx("epoch", 0, 100, 60),
            nvtx("forward", 10, 50, registered=True),
            nvtx("here", 11, None, 34),
            nvtx("prefetch", 20, 70, 60),
            nvtx("handed over", 21, 40, 60, end_tid=2),
            nvtx("elsewhere", 22, 40, tid=2),
            *launched("inner", 30, 1),
            *launched("outer", 60, 2),
            nvtx("never ends", 200, None),
            *launched("last", 210, 3),
        ],
    )
    assert kernels(run, "ranges") == {"inner": "epoch > forward", "outer": "epoch", "last": "never ends"}
    assert by_name(run.events[run.events.kind == "annotation"], "duration_us") == {
        **{"epoch": 100, "forward": 40, "here": 0, "prefetch": 50},
        **{"handed over": 19, "elsewhere": 18, "never ends": 1012},
    }
    assert "1 NVTX range without an end" in finding(run, "open-ranges").message
    assert sheets.traces.ranges(run, 9).rows[0] == ["epoch", "1", "2.00 µs"]


def test_numbered_ranges_are_steps(tmp_path):
    rows = [nvtx("Iteration_7", 0, 2000), nvtx("step 1", 50, 60), nvtx("Iteration_8", 2000, 5000)]
    rows += [*launched("a", 55, 1), *launched("b", 2100, 2), nvtx("Iteration_9", 5000, None), call(6000, 3)]
    run = imported(tmp_path, rows)
    assert run.steps[["step", "duration_us"]].to_numpy().tolist() == [[7, 2000], [8, 3000]]
    assert kernels(run, "step") == {"a": 7, "b": 8}
    assert kernels(run, "ranges") == {"a": "step 1", "b": None}


def test_without_steps_the_advice_is_an_nvtx_range(tmp_path):
    assert "torch.cuda.nvtx.range" in finding(imported(tmp_path, launched("k", 0, 1)), "no-steps").fix


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        ([call(0, 9, "cuInit"), *launched("k", 90_000, 1)], "--capture-range=cudaProfilerApi"),
        ([nvtx("aten::mm", 0, 1), *launched("k", 90_000, 1)], "with torch.profiler and with_stack=True"),
    ],
)
def test_the_cure_of_an_idle_gpu_fits_a_recording_of_nsight(tmp_path, rows, advice):
    assert advice in finding(imported(tmp_path, rows), "gpu-idle").fix


def test_times_since_1970_keep_their_nanoseconds(tmp_path):
    shift = "UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET start = start + {0}, end = end + {0}".format(17 * 10**17)
    run = imported(tmp_path, [kernel("a", 0.001, 0.004), kernel("b", 0.008, 0.009)], shift)
    assert run.events[["start_us", "duration_us"]].to_numpy().tolist() == [[0, 0.003], [0.007, 0.001]]


def test_the_stored_trace_has_an_arrow_from_each_launch_and_the_full_names(tmp_path):
    run = imported(tmp_path, [call(1, 9), kernel("add", 5, 7, 9, full="void add<float>()")])
    events = json.loads(gzip.decompress(run.trace_path().read_bytes()))["traceEvents"]
    assert [(e["ph"], e["id"], e["ts"]) for e in events if e["ph"] in "sf"] == [("s", 9, 0), ("f", 9, 4)]
    assert [e["args"]["full name"] for e in events if e.get("cat") == "kernel"] == ["void add<float>()"]


def test_a_diff_counts_the_time_of_replays(tmp_path):
    eager = imported(tmp_path, [call(0, 1), kernel("gemm", 5, 55, 1)], name="a.sqlite")
    diff = wb.diff(eager, write(tmp_path / "b.sqlite", [call(0, 1), replay(5, 35, 1)]))
    assert by_name(diff.ops, "delta_us") == {
        "gemm": -50,
        "CUDA graph replay (graph 4)": 30,
        "cudaLaunchKernel": 0,
    }
    assert diff.summary.set_index("measure").delta["kernel time"] == -20


def test_the_same_export_is_stored_once(tmp_path):
    path = write(tmp_path / "step.sqlite", launched("k", 0, 1))
    assert wb.import_trace(path).id == wb.import_trace(path).id


@pytest.fixture
def recorded(monkeypatch):
    """The rows of an export of the ranges that the workbench emits. Each range launches one kernel."""
    rows, started, clock = [], [], itertools.count(0, 10)

    def push(name):
        started.append((name, now := next(clock)))
        rows.extend(launched(f"in {name}", now + 1, now + 1))

    def pop():
        rows.append(nvtx(*started.pop(), next(clock)))

    listener = ranges._Nvtx(push, pop, lambda name: rows.append(nvtx(name, next(clock), None, 34)))
    monkeypatch.setattr(ranges, "_nvtx", lambda: listener)
    return rows


@pytest.mark.slow
def test_the_ranges_of_a_profile_lead_back_to_its_subgraphs_and_nodes(tmp_path, recorded):
    def layer(x, weight):
        product = x @ weight
        return product.tanh()

    inputs = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    wb.profile(layer, inputs, backends="eager", memory=False, end_to_end=False)
    work = imported(tmp_path, recorded).events.query("kind == 'kernel'").dropna(subset="nodes")
    assert work[["subgraph", "phase", "nodes"]].to_numpy().tolist() == [
        ["g0.s0", "forward", "product"],
        ["g0.s0", "forward", "tanh"],
        ["g0.s0", "backward", "tanh"],
        ["g0.s0", "backward", "product"],
    ]
    assert (
        work.ranges.iloc[0]
        == "graph g0 > subgraph g0.s0 (layer) > backend eager > phase forward > node product"
    )


def test_a_fused_kernel_leads_back_to_all_its_nodes(tmp_path, recorded):
    with ranges.renaming({"add": "add_1"}), ranges.named("subgraph g1.s2 (a (b))", outermost=True):
        for callee, nodes in [("triton_poi_0", ["add", "relu"]), ("kernels.mm", ["linear"]), ("seeds", [])]:
            ranges.push_call(callee, nodes, False)
            ranges.pop()
        with ranges.named("node detach (detach.default)"):
            pass
    with ranges.named("node of the user's", outermost=True), ranges.named("node x", ["x"]):
        pass
    run = imported(tmp_path, recorded)
    assert {name: nodes for name, nodes in kernels(run, "nodes").items() if nodes} == {
        "in kernel triton_poi_0": "add_1,relu",
        "in node linear (kernels.mm)": "linear",
    }
    assert kernels(run, "subgraph")["in kernel seeds"] == "g1.s2"
    assert not run.events.name.str.startswith("next range").any()
    assert run.findings.empty
