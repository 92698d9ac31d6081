import gzip
import json

import pytest
import torch
from torch_tb_profiler.profiler.data import RunProfileData

import workbench as wb
from tests.models import Tower, finding
from tests.traces import DATA, by_name, needs_data

FILES = json.loads((DATA / "manifest.json").read_text())["files"] if DATA.exists() else []
FACTS = {file["name"]: file["facts"] for file in FILES if file["kind"] == "trace"}


@needs_data
@pytest.mark.parametrize("name", FACTS)
def test_each_real_trace_has_the_figures_of_its_manifest(name):
    run, facts = wb.import_trace(DATA / name), FACTS[name]
    kernels = run.ops[run.ops.kind == "kernel"]
    assert kernels.calls.sum() == (run.events.kind == "kernel").sum() == facts["kernel_count"]
    assert kernels.total_us.sum() == pytest.approx(facts["kernel_total_us"], abs=1e-6)
    assert [(row.name, row.calls, row.total_us) for row in kernels.head(3).itertuples()] == [
        (top["name"], top["count"], pytest.approx(top["total_us"])) for top in facts["top3_kernels"]
    ]
    steps = run.steps.dropna(subset="step")
    assert {f"ProfilerStep#{row.step}": row.duration_us for row in steps.itertuples()} == {
        marker["name"]: pytest.approx(marker["dur_us"]) for marker in facts["cpu_profiler_steps"]
    }
    assert set(run.events.rank_id) == {facts["rank"] or 0}
    assert set(run.events.backend) == {"imported"}
    assert run.events.self_us.min() >= 0
    assert not run.findings.code.str.startswith("trace-").any()
    assert json.loads(gzip.decompress(run.trace_path().read_bytes())) == json.loads(
        gzip.decompress((DATA / name).read_bytes())
    )


@needs_data
def test_the_kernels_of_a_cuda_graph_are_linked_to_its_launch():
    run = wb.import_trace(DATA / "compile/a100_compile_cudagraphs_nccl.json.gz")
    kernels = run.events[run.events.kind == "kernel"]
    launches = run.events.set_index("event").name.reindex(kernels.parent.dropna())
    assert (launches == "cudaGraphLaunch").sum() == 135
    assert kernels.parent.isna().sum() == 705
    assert "can't be linked" in finding(run, "unlinked-kernels").message


@needs_data
def test_python_stacks_give_modules_and_a_driver_launch_gives_its_operator():
    kernels = wb.import_trace(DATA / "diff_bert/h100.json.gz").events.query("kind == 'kernel'")
    assert kernels.op.notna().all()
    assert set(kernels[kernels.name.str.contains("gemm")].op) == {"aten::addmm"}
    assert kernels[kernels.name.str.contains("layer_norm")].module.str.contains(r"LayerNorm_\d+$").all()


@needs_data
def test_a_folder_of_ranks_is_one_run():
    run = wb.import_trace(DATA / "multirank")
    kernels = run.ops[run.ops.kind == "kernel"].groupby("rank_id").calls.sum()
    assert kernels.to_dict() == {n: FACTS[f"multirank/rank-{n}.json.gz"]["kernel_count"] for n in (0, 1)}
    assert "rank 1" in finding(run, "straggler").message.lower()


@needs_data
def test_the_top_finding_of_the_resnet_diff_is_data_loading():
    diff = wb.diff(
        *(DATA / "diff_resnet50" / n for n in ("control_workers0.json.gz", "test_workers4.json.gz"))
    )
    assert diff.findings.code.tolist()[:3] == ["data-loading", "step-time", "kernel-time"]
    measures = diff.summary.set_index("measure")
    assert measures.delta["data loading"] == pytest.approx(-68_000, abs=500)
    assert measures.delta["step time"] == pytest.approx(-35_000, abs=500)
    assert abs(measures.delta["kernel time"]) < 0.01 * measures.a["kernel time"]
    assert (diff.calls.name[0], diff.calls.change[0]) == ("enumerate(DataLoader)", "changed")


@needs_data
def test_tensorboard_sees_the_runtime_calls_and_device_time_of_a_current_trace(tmp_path):
    (log,) = wb.import_trace(DATA / "diff_bert/h100.json.gz").to_tensorboard(tmp_path / "logs").glob("*/*")
    profile = RunProfileData.parse("worker", None, str(log), str(tmp_path))
    assert profile.has_runtime
    assert profile.steps_names == ["6"]
    assert next(op for op in profile.op_list_groupby_name if op.name == "aten::addmm").device_duration > 100


@pytest.mark.parametrize("with_stack", [False, True])
def test_self_times_of_a_fresh_trace_equal_torchs_and_tensorboards(tmp_path, with_stack):
    model, path = Tower(), tmp_path / "fresh.pt.trace.json"
    with torch.profiler.profile(with_stack=with_stack) as profiler:
        for _ in range(3):
            model(torch.randn(5, 4)).sum().backward()
    profiler.export_chrome_trace(str(path))
    run = wb.import_trace(path)

    ops = run.ops[run.ops.kind == "op"].set_index("name")
    averages = [row for row in profiler.key_averages() if row.key in ops.index]
    assert len(averages) == len(ops) > 20
    if with_stack:
        backward = run.events[run.events.name == "aten::native_layer_norm_backward"]
        assert set(backward.module) == {f"Tower_0.Block_{n}.LayerNorm_{n}" for n in range(3)}
        return
    for row in averages:
        found = ops.loc[row.key, ["calls", "total_us", "self_us"]].tolist()
        assert found == pytest.approx([row.count, row.cpu_time_total, row.self_cpu_time_total], abs=0.01)
    theirs = RunProfileData.parse("worker", None, str(path), str(tmp_path)).op_list_groupby_name
    expected = {op.name: op.self_host_duration for op in theirs}
    assert by_name(ops.reset_index(), "self_us") == pytest.approx(expected, abs=1)
