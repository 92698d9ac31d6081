import functools
import os
import subprocess
import sys

import pytest
import torch

import workbench as wb
from tests.models import Block, Spy, assert_all_ok, distorting, finding, profile, raising, statuses


@pytest.mark.slow
def test_named_backends_have_compile_times_and_generated_code():
    backends = ("eager", "dynamo-eager", "aot_eager", "inductor")
    run = profile(Block(), torch.randn(3, 8), backends=backends)

    assert_all_ok(run)
    assert tuple(run.totals.backend) == backends
    assert run.totals.verdict[0] == "baseline"
    assert (run.totals.compile_s > 0).tolist() == [False, True, True, True]
    assert (run.timings[run.timings.backend == "inductor"].compile_s > 0).all()
    for table in (run.timings, run.totals):
        assert ((table.ratio_low <= table.ratio) & (table.ratio <= table.ratio_high)).all()
    assert "layer_norm" in run.code("g0.s0")
    assert run.code("g0.s0", "eager") == run.code("g0.s0", "dynamo-eager") == run.code("forward")
    assert "aten.native_layer_norm_backward" in run.code("g0.s0", "aot_eager")
    assert run.code("g0.s0", "inductor").count("def call(") == 2
    assert run.meta["backend_startup_s"].keys() == {"inductor"}


@pytest.mark.slow
def test_inductors_code_is_stored_from_a_warm_cache_too():
    runs = [profile(torch.sin, torch.ones(5), backends=("inductor",), end_to_end=False) for _ in range(2)]
    assert "cpp_fused" in runs[1].code("g0.s0", "inductor")
    assert runs[1].timings.compile_cached[0]
    assert "warm start" in finding(runs[1], "compile-cached").message


def test_a_mode_reaches_inductor_and_cuda_graphs_on_the_cpu_are_pointed_out(monkeypatch):
    patches = []

    def compile_fx(gm, example_inputs, config_patches, **options):
        patches.append(config_patches)
        return gm.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    monkeypatch.setattr("workbench.backends.torch_backends._compile_a_first_kernel", lambda device: None)
    run = profile(torch.sin, torch.ones(5), backends=("inductor-max-autotune",))
    assert [each["max_autotune"] for each in patches] == [True, True]
    assert "inductor-max-autotune" in finding(run, "no-cuda-graphs").message


def test_a_backend_that_is_registered_with_dynamo_goes_by_its_name():
    spy = Spy()
    torch._dynamo.register_backend(spy, name="registered_by_a_test")
    assert_all_ok(profile(torch.sin, torch.ones(2), backends="eager, registered_by_a_test"))
    assert spy.seen


def test_a_functions_signature_says_whether_it_takes_example_inputs():
    got = {}

    def alone(gm, verbose=False):
        got["alone"] = verbose
        return gm

    def with_inputs(gm, example_inputs, mode=None):
        got["with inputs"] = [tuple(tensor.shape) for tensor in example_inputs]
        return gm

    backends = {"a": alone, "b": with_inputs, "c": functools.partial(torch.compile, backend="aot_eager")}
    assert_all_ok(profile(torch.sin, torch.ones(2, requires_grad=True), backends=backends))
    assert got == {"alone": False, "with inputs": [(2,)]}


def test_a_backend_that_calls_torch_compile_really_runs_in_the_whole_step_and_in_its_parts():
    spies = []

    def nested(gm):
        spies.append(Spy())
        return torch.compile(gm, backend=spies[-1])

    run = profile(torch.sin, torch.ones(2), backends={"nested": nested})
    assert_all_ok(run)
    whole, part = spies
    assert len(whole.seen) > run.totals.rounds[0]
    assert len(part.seen) > run.timings.rounds[0]


def test_the_first_backend_is_the_baseline_and_the_check_is_still_against_eager():
    run = profile(
        torch.sin, torch.ones(2), backends={"aot": "aot_eager", "wrong": distorting(torch.neg), "e": None}
    )
    assert run.totals.status.tolist() == ["ok", "mismatch", "ok"]
    assert run.totals.verdict[0] == "baseline"


def test_without_a_baseline_there_are_times_but_no_ratios():
    run = profile(torch.sin, torch.ones(2), backends={"broken": raising(ValueError()), "eager": None})
    assert run.totals.step_us.notna().tolist() == [False, True]
    assert run.totals.ratio.isna().all()


def test_no_backends_records_graphs_only():
    run = profile(Block(), torch.randn(3, 8), backends=())
    assert (len(run.graphs), len(run.subgraphs), len(run.timings), len(run.totals)) == (1, 1, 0, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backends": ("eager", "inducter")}, "Did you mean 'inductor'"),
        ({"backends": {"x": "max-autotune"}}, "Did you mean 'inductor-max-autotune'"),
        ({"backends": ("eager", "eager")}, "listed twice"),
        ({"backends": (print,)}, "needs a name or label"),
        ({"backends": {"x": 3}}, "must be a name, None or a function"),
        ({"backend": "inductor"}, "Did you mean 'backends'"),
        ({"split": "modules"}, "Did you mean 'module'"),
        ({"budget_s": "10"}, "budget_s must be a number"),
        ({"rtol": -1}, "rtol must be a number, zero or more"),
        ({"store": __file__}, "isn't a folder"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(options, words, store):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.profile(pytest.fail, **options)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.capture(**options)
    assert not store.exists()


def failing_on_call(number):
    def backend(gm, example_inputs):
        calls = iter(range(1, number))
        return lambda *inputs: gm(*inputs) if next(calls, None) else 1 / 0

    return backend


@pytest.mark.parametrize(
    ("backend", "status", "words"),
    [
        (raising(NotImplementedError("no sin here")), "failed", "NotImplementedError: no sin here"),
        (lambda gm: None, "failed", "NoneType"),
        (failing_on_call(1), "failed", "ZeroDivisionError"),
        (failing_on_call(6), "failed", "ZeroDivisionError"),
        (raising(torch.OutOfMemoryError("CUDA out of memory")), "oom", "out of memory"),
        (lambda gm: lambda *inputs: torch.empty(2**60, dtype=torch.uint8), "oom", "allocate memory"),
        (raising(ModuleNotFoundError("No module named 'tvm'")), "unavailable", "tvm"),
    ],
    ids=["compile", "no callable", "first call", "while timed", "device memory", "host memory", "import"],
)
def test_a_failing_backend_marks_its_own_rows_only(backend, status, words):
    run = profile(Block(), torch.randn(3, 8), backends={"eager": None, "bad": backend, "aot": "aot_eager"})

    assert [statuses(run, label) for label in ("eager", "bad", "aot")] == [{"ok"}, {status}, {"ok"}]
    assert all(words in error for table in (run.timings, run.totals) for error in table.error.dropna())
    assert run.totals[["step_us", "peak_bytes", "compile_s"]].iloc[1].isna().all()
    assert words in finding(run, f"backend-{status}").message
    assert run.meta["status"] == "complete"
    assert "Traceback" in (run.path / "log.txt").read_text()
    with pytest.raises(wb.WorkbenchError, match="generated no code"):
        run.code("g0.s0", "bad")


def test_a_failing_backward_leaves_the_forward_row():
    def no_backward(output):
        output = output.clone()
        output.register_hook(lambda gradient: 1 / 0)
        return output

    run = profile(Block(), torch.randn(3, 8), backends={"eager": None, "half": distorting(no_backward)})
    assert run.timings.status.tolist() == ["ok", "ok", "ok", "failed"]
    assert run.timings.ratio.notna().tolist() == [True, True, True, False]
    assert run.totals.status[1] == "failed"


def test_a_failure_that_dynamo_suppresses_is_not_timed_as_the_backend():
    with torch._dynamo.config.patch(suppress_errors=True):
        run = profile(
            Block(), torch.randn(3, 8), backends={"bad": raising(ValueError("no")), "aot": "aot_eager"}
        )
    assert (statuses(run, "bad"), statuses(run, "aot")) == ({"failed"}, {"ok"})


@pytest.mark.slow
def test_inductor_is_unavailable_without_a_cpp_compiler():
    script = "import torch, workbench as wb; wb.profile(torch.sin, (torch.ones(3),), name='bare')"
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "CXX": "no-such-compiler"}, check=True)
    run = wb.load("bare")
    assert (statuses(run, "eager"), statuses(run, "inductor")) == ({"ok"}, {"unavailable"})
    assert "C++ compiler" in run.totals.error[1]
    assert "no-such-compiler" in finding(run, "backend-unavailable").message


def test_a_graph_that_torch_compile_would_run_eagerly_after_the_backends_error_does_not_fail_the_step():
    def fills(x, mask, row):
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.clone()
        x[mask] = row  # Its backward pass has a shape that depends on the mask.
        return x.sum()

    arguments = torch.ones(3, 2), torch.tensor([True, False, True]), torch.ones(2, requires_grad=True)
    run = profile(fills, *arguments, backends=("eager", "aot_eager"))
    assert run.totals.status.tolist() == ["ok", "ok"]
    assert (
        "a graph of fills" in (message := finding(run, "backend-fallback").message) and "nonzero" in message
    )
