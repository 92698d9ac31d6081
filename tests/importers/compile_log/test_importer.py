"""What a made-up log gives: tables, causes, ranks, diffs, checks and reports."""

import json

import pytest
import torch
from typer.testing import CliRunner

import workbench as wb
from tests.compile_logs import TORCH, break_text, compiled, imported, imported_ranks, record
from tests.reports import Report
from workbench import cli
from workbench.analysis.conclusions import conclusions
from workbench.importers.compile_log import fx_text
from workbench.views.pages import compile_log

BREAK = [("dynamo_graph_break_reason", break_text(12))]
FAILURE = {"fail_type": "BackendCompilerFailed", "fail_reason": "backend='mine' raised:\nOSError: no room"}


def workbench(*words):
    return CliRunner().invoke(cli.app, list(map(str, words)))


def test_name_and_store_may_be_positional_and_the_code_is_kept(tmp_path):
    (path := tmp_path / "a.log").write_text(compiled(operations=("sin", "relu")))
    run = wb.import_compile_log(path, "mine", tmp_path / "runs")
    assert (run.name, run.path.parent, run.meta["device"]) == ("mine", tmp_path / "runs", "cuda:0")
    assert run.nodes[["target", "line"]].values.tolist() == [["sin", 11], ["relu", 12]]
    assert "y.relu()" in run.code("g0.s0") and "def fused_sin_relu" in run.code("g0.s0", "inductor")


def test_the_nodes_in_printed_code_are_those_of_the_graph():
    def model(x, y):
        z = -x[0] @ y.T + torch.relu(x).sum(dim=0) ** 2
        z += 1
        return torch.ops.aten.add.Tensor(1 - z, z > 0)

    graphs = []
    torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(*torch.ones(2, 2, 2))
    nodes = [node for node in graphs[0].graph.nodes if node.op.startswith("call")]
    read = fx_text.read(graphs[0].print_readable(print_output=False, include_stride=True))
    assert [(node.name, node.target) for node in read.nodes] == [
        (node.name, getattr(node.target, "__name__", node.target)) for node in nodes
    ]


def test_a_break_is_at_the_users_line_although_that_torch_is_elsewhere(tmp_path):
    inside = (
        '  File "/usr/lib/python3.9/contextlib.py", line 5, in inner\n    f()\n'
        f'  File "{TORCH}/nn/functional.py", line 9, in f\n    print(x)\n'
    )
    text = break_text(12, "y = F.f(x)", inside=inside)
    run = imported(tmp_path, compiled(artifacts=[("dynamo_graph_break_reason", text)]))
    assert run.breaks[["file", "line", "code"]].values.tolist() == [["/cluster/train.py", 12, "y = F.f(x)"]]
    assert run.breaks["hits"].isna().all() and run.cures["outcome"].tolist() == ["untried"]
    assert "(untried)" in run.findings["fix"][0]


def test_a_local_file_with_the_path_that_a_log_names_is_never_read(tmp_path):
    (local := tmp_path / "train.py").write_text("print('zqlocal')\n" * 30)
    reason = [("dynamo_graph_break_reason", break_text(12, file=local))]
    run = imported(
        tmp_path, compiled(file=str(local), artifacts=reason) + compiled("0/1", size=3, file=str(local))
    )
    assert run.breaks["code"].tolist() == ["print(x)"]
    assert "zqlocal" not in Report(run.to_html(tmp_path / "report.html")).everything


def test_phases_add_up_to_torchs_total_and_a_later_backward_has_its_own(tmp_path):
    context = {"frame_id": 0, "frame_compile_id": 0}

    def span(name, start_s, end_s):
        edges = ({"name": name, "ph": ph, "ts": at_s * 1e6} for ph, at_s in (("B", start_s), ("E", end_s)))
        return "".join(record("chromium_event", {}, json.dumps(edge), **context) for edge in edges)

    *body, metrics = compiled().splitlines(keepends=True)
    forward = span("backend_compile", 10, 11) + span("code_gen", 10.5, 10.75)
    backward = span("entire_backward_compile", 20, 22) + span("compile_file", 20, 21.5)
    end = record("bwd_compilation_metrics", {"backward_cumulative_compile_time_us": 2e6}, **context)
    run = imported(tmp_path, "".join([*body, forward, metrics, backward, end]))
    assert run.compiles[["scope", "phase", "compile_s"]].values.tolist() == [
        ["capture", "tracing", 0.5],
        ["capture", "backend", 0.75],
        ["capture", "codegen", 0.25],
        ["backward", "backend", 0.5],
        ["backward", "kernel_build", 1.5],
    ]
    assert conclusions(run)[0].text == "Compiling took 3.50 s, 43% of it for building kernels."


def test_an_id_that_repeats_after_a_reset_is_no_recompile(tmp_path):
    run = imported(tmp_path, compiled() + compiled(size=5) + compiled("0/1", size=3))
    assert len(run.graphs) == 3 and run.recompiles[["old", "new"]].values.tolist() == [["[5]", "[3]"]]


def test_a_miss_names_the_parts_in_which_its_key_is_new(tmp_path):
    def miss(inputs, autotune, status="full_miss"):
        parts = [
            "[g] gm: f",
            f"[{inputs}] example_inputs[0]: t",
            f"[{autotune}] inductor_config[max_autotune]: 1",
        ]
        return [("fx_graph_cache_miss", {"cache_status_detailed": status, "components": parts})]

    lookups = [miss("a", "b"), miss("c", "b"), miss("c", "d"), miss("c", "d", "guard_miss")]
    run = imported(tmp_path, "".join(compiled(f"0/{n}", artifacts=each) for n, each in enumerate(lookups)))
    assert run.caches["reason"].tolist() == [
        "no entry has this key",
        "its key differs from that of compile 0/0 in the inputs",
        "its key differs from that of compile 0/1 in inductor_config[max_autotune]",
        "an entry has this key, but its guards on sizes fail",
    ]


def schedule(*names):
    return [
        ("inductor_collective_schedule", [f"torch.ops._c10d_functional.{name}_.default" for name in names])
    ]


@pytest.mark.parametrize(
    ("odd", "said", "line"),
    [
        (
            compiled(operations=("sin", "relu")) + compiled("0/1", ("sin", "relu"), size=3),
            "after 1 equal compile: on rank 1, forward recompiled (compile 0/1) because the shape of `x` "
            "changed, but on ranks 0 and 2, nothing more was compiled.",
            10,
        ),
        (compiled(operations=("sin", "cos")), "has cos on rank 1 where it has relu on ranks 0 and 2.", 12),
        (
            compiled(operations=("sin", "relu"), artifacts=schedule("broadcast", "all_reduce")),
            "runs broadcast, all_reduce on rank 1, but all_reduce, broadcast on ranks 0 and 2.",
            10,
        ),
        (
            compiled(operations=("sin",), artifacts=[("dynamo_graph_break_reason", break_text(15))]),
            "There is a graph break on rank 1 alone: print() can't go into a graph.",
            15,
        ),
    ],
    ids=["recompile", "operation", "collectives", "break"],
)
def test_the_rank_that_compiled_something_else_is_named_with_where_it_parts(tmp_path, odd, said, line):
    usual = compiled(operations=("sin", "relu"), artifacts=schedule("all_reduce", "broadcast"))
    run = imported_ranks(tmp_path, [usual, odd, usual])
    (finding,) = run.findings.query("code == 'ranks-differ'").itertuples()
    assert finding.message.endswith(said) and (finding.rank_id, finding.line) == (1, line)
    assert run.ranks["program"].tolist() == ["A", "B", "A"]


def test_other_shapes_a_cut_log_and_a_launcher_make_no_rank_differ(tmp_path):
    whole = compiled() + compiled("1/0", ("cos",))
    (tmp_path / "job").mkdir()
    texts = {"rank_0": whole[:-20], "rank_1": whole, "rank_2": compiled(size=9) + compiled("1/0", ("cos",))}
    for name, text in {**texts, "launcher": record("str", ["a.py", 0])}.items():
        (tmp_path / "job" / f"{name}.log").write_text(text)
    run = wb.import_compile_log(tmp_path / "job")
    assert run.ranks[["program", "status"]].values.tolist() == [["A", "incomplete"], *[["A", "complete"]] * 2]
    assert run.findings["code"].tolist() == ["log-partial"]


def test_logs_that_were_joined_are_told_apart_by_rank_although_their_pids_are_equal(tmp_path):
    run = imported(tmp_path, compiled(rank=2) + compiled(operations=("cos",), rank=3))
    assert run.nodes[["rank_id", "target"]].values.tolist() == [[2, "sin"], [3, "cos"]]
    assert "+        cos" in run.diff(2, 3).code["text"][0]


def test_a_diff_and_a_check_of_two_logs_name_what_is_new(tmp_path):
    before, after = tmp_path / "before.log", tmp_path / "after.log"
    before.write_text(compiled())
    after.write_text(
        compiled(operations=("cos",), artifacts=BREAK) + compiled("0/1", size=3) + compiled("1/0", **FAILURE)
    )
    found = dict(wb.diff(before, after).findings[["code", "message"]].values.tolist())
    assert found.keys() >= {"break-added", "recompiles-changed", "graphs-changed"}
    assert "outputs-not-compared" not in found
    assert found["compile-time"] == "Compile time: from 1.50 s to 4.50 s (+200.0%)."
    assert found["failures-changed"] == "forward now fails to compile: OSError: no room"
    worse = workbench("check", before, after, "--format", "json")
    failed = [check["code"] for check in json.loads(worse.stdout)["checks"] if check["outcome"] == "failed"]
    assert (worse.exit_code, failed) == (1, ["graph-break", "recompile", "dynamo-error"])
    assert workbench("check", "after", "before").exit_code == 0


def test_a_check_fails_when_ranks_no_longer_compile_the_same(tmp_path):
    imported_ranks(tmp_path, [compiled()] * 2, "before")
    imported_ranks(tmp_path, [compiled(), compiled(operations=("cos",))], "after")
    result = workbench("check", "before", "after")
    assert result.exit_code == 1 and "Rank 1 didn't compile the same as rank 0" in result.stdout


def test_a_logs_text_stays_text_and_is_hidden_without_source(tmp_path):
    secret = "zq</script><img src=x>"
    file, bypass = f"/{secret}/a.py", {"cache_bypass_reason": secret}
    artifacts = [
        ("dynamo_graph_break_reason", break_text(12, secret, file)),
        ("dynamo_graph_break_reason", f"Graph Break Reason: {secret}"),
        ("aotautograd_cache_bypass", bypass),
    ]
    first = compiled(file=file, artifacts=artifacts)
    again = compiled("0/1", file=file, artifacts=[("recompile_reasons", f"0/0: mode == '{secret}'")])
    failed = compiled("1/0", file=file, fail_type="TypeError", fail_reason=secret)
    gave_up = compiled("2/0", file=file, fail_type="Unsupported", fail_reason=secret)
    run = imported_ranks(tmp_path, [f"{first}{secret}\n", first + again + failed + gave_up])
    for subject in (run, run.diff(0, 1)):
        report = Report(subject.to_html(tmp_path / "report.html"))
        assert "zq<" in report.everything and "x" not in report.addresses
        assert "zq<" not in Report(subject.to_html(tmp_path / "hidden.html", source=False)).everything


def test_a_report_says_whose_code_it_has_no_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_log, "_MOST_CODE_IN_A_REPORT", 100)
    run = imported(tmp_path, compiled() + compiled("1/0", ("cos",)))
    text = Report(run.to_html(tmp_path / "report.html")).everything
    assert "fused_sin" in text and "fused_cos" not in text and "code of the last 1 graph" in text
