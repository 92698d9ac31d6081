import functools

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import (
    Block,
    Checkpointed,
    Spy,
    assert_all_ok,
    finding,
    line_of,
    needs_thunder,
    profile,
    statuses,
)
from tests.processes import on_one_worker, run_python
from workbench.compat.fx import checkpoints
from workbench.compat.thunder import api as thunder_api
from workbench.compat.thunder import loader as thunder_import

TRACES = [
    f"# Thunder's {which} {phase} trace" for phase in ("forward", "backward") for which in ("first", "last")
]
ON_THE_CPU = ("thunder", "thunder-no-compile", "thunderfx")


@needs_thunder
def test_each_thunder_backend_runs_and_stores_its_four_traces():
    mine = functools.partial(wb.load_thunder().jit, executors=["torch"])
    backends = {"eager": None, **{name: name for name in ON_THE_CPU}, "mine": mine}
    run = profile(Block(), torch.randn(3, 8), backends=backends)

    assert_all_ok(run)
    for label in list(backends)[1:]:
        assert [line for line in run.code("g0.s0", label).splitlines() if line in TRACES] == TRACES


@needs_thunder
def test_no_compile_leaves_out_just_the_executors_that_use_torch_compile():
    defaults = wb.load_thunder().get_default_executors()
    from thunder.executors.torch_compile import TorchCompileExecutor

    expected = [executor for executor in defaults if not isinstance(executor, TorchCompileExecutor)]
    assert thunder_api.executors_without_torch_compile() == expected
    assert len(expected) < len(defaults)


@needs_thunder
def test_thunders_own_use_of_torch_compile_is_not_taken_for_the_users():
    thunder = wb.load_thunder()
    from thunder.executors.torch_compile import torch_compile_ex

    mine = functools.partial(thunder.jit, executors=[torch_compile_ex])
    run = profile(lambda x: x.sin() * x, torch.ones(4, requires_grad=True), backends={"mine": mine})
    assert_all_ok(run)
    assert "TorchCompile0" in run.code("g0.s0", "mine")


@needs_thunder
@on_one_worker
def test_loading_thunder_leaves_torch_as_it_was():
    script = """
import sys, torch, torch._dynamo, workbench as wb
assert "thunder" not in sys.modules
def state():
    owners = (torch.Tensor, torch.autograd.Function, torch.nn.Module)
    return [dict(vars(owner)) for owner in owners], torch._dynamo.config.get_config_copy()
before = state()
assert wb.load_thunder().jit(lambda x: x + 1)(torch.ones(1)) == 2
assert state() == before
"""
    done = run_python(script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ModuleNotFoundError(name="thunder"), "isn't installed"),
        (AttributeError("no align_as"), "no align_as"),
    ],
)
def test_without_thunder_its_rows_are_unavailable_with_cause_and_cure(error, words, monkeypatch):
    def failing():
        raise error

    monkeypatch.setattr(thunder_import, "load_thunder", failing)
    monkeypatch.setattr(thunder_api, "_load_once", thunder_api._load_once.__wrapped__)
    run = profile(Checkpointed(layers=1), torch.randn(3, 16), backends=("eager", "thunder"), split="thunder")

    assert (statuses(run, "eager"), statuses(run, "thunder")) == ({"ok"}, {"unavailable"})
    for text in (finding(run, "backend-unavailable").message, run.subgraphs.reason[0]):
        assert words in text
        assert "pip install lightning-thunder" in text
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.load_thunder()


def with_sinc(x):
    y = x.cos().exp()
    y = torch.sinc(y)
    return y * 2


@needs_thunder
def test_the_thunder_split_gives_node_line_and_reason_and_what_the_cuts_cost():
    run = profile(
        with_sinc, torch.randn(8, requires_grad=True), backends=("eager", "thunderfx"), split="thunder"
    )

    assert_all_ok(run)
    assert run.subgraphs.label.tolist() == ["thunder: cos to exp", "unsupported: sinc", "thunder: mul"]
    line = line_of(with_sinc, "torch.sinc")
    assert run.subgraphs.line[1] == line
    assert (
        f"(sinc) at test_thunder.py:{line}: Thunder would only pass it on to torch" in run.subgraphs.reason[1]
    )
    assert "cpp_fused" in run.code("g0.s1", "thunderfx")
    assert run.contrasts[["kind", "backend", "phase", "status"]].to_numpy().tolist() == [
        ["split", backend, phase, "ok"]
        for backend in ("eager", "thunderfx")
        for phase in ("forward", "backward")
    ]
    assert run.contrasts[["median_us", "against_us", "ratio_low"]].notna().all(axis=None)
    assert list(run.findings.code).count("split-cost") == 2


@needs_thunder
def test_a_region_stays_whole_under_thunder_and_other_backends_get_the_original():
    spy = Spy()
    backends = {"eager": None, "thunder": "thunder", "thunderfx": "thunderfx", "spy": spy}
    run = profile(Checkpointed(), torch.randn(256, 16), backends=backends, split="graph", end_to_end=False)

    assert_all_ok(run)
    assert "checkpoint-fallback" not in set(run.findings.code)
    # ThunderFX moves every recomputation to the start of the backward pass, so that all are alive at once.
    found = run.findings[run.findings.code == "checkpoint-no-saving"]
    if torch.__version__ < "2.13":  # There, a region that is run as it is may have no checkpoint.
        found = found[~found.message.str.contains("under spy:")]
    (no_saving,) = found.itertuples()
    assert ("under thunderfx:" in no_saving.message, "fusion_type" in no_saving.fix) == (True, True)
    for label in ("thunder", "thunderfx"):
        assert "linear(" in run.code("g0.s0", label).partition(TRACES[-1])[2], (
            "backward recomputes the forward"
        )
    body = checkpoints.body_of(checkpoints.regions_of(spy.graphs[0])[0])
    assert torch.sin in [node.target for node in body.graph.nodes]


@needs_thunder
@pytest.mark.parametrize("backend", ["thunder", "thunderfx"])
def test_a_region_with_an_unsupported_operation_falls_back_whole_and_says_so(backend):
    model = Checkpointed(inner=torch.sinc, layers=1)
    run = profile(model, torch.randn(4, 16), backends=("eager", backend), split="graph")

    assert_all_ok(run)
    note = finding(run, "checkpoint-fallback")
    assert ("sinc" in note.message, note.line) == (True, line_of(Checkpointed.region, "self.inner"))
    thunders, _, inductors = run.code("g0.s0", backend).partition("# AOT ID")
    assert ("tanh" in thunders, "tanh" in inductors, "sum" in thunders) == (False, True, True)


@needs_thunder
def test_every_region_can_be_sent_to_inductor():
    backend = "thunderfx-checkpoint-fallback"
    run = profile(
        Checkpointed(layers=2), torch.randn(4, 16), backends=(backend,), split="graph", end_to_end=False
    )
    assert_all_ok(run)
    assert "tanh" not in run.code("g0.s0", backend).partition("# AOT ID")[0]


@needs_thunder
def test_a_custom_autograd_function_keeps_its_own_backward():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    x = torch.randn(4, requires_grad=True)
    run = profile(lambda x: Doubling.apply(x) + 1, x, backends=("eager", "thunderfx"))
    assert_all_ok(run)
    assert ("function-fallback" in set(run.findings.code)) == ("# AOT ID" in run.code("g0.s0", "thunderfx"))


@needs_thunder
def test_dropout_and_symbolic_sizes_under_thunder():
    model = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5))
    assert_all_ok(
        profile(model, torch.randn(32, 16), backends=("eager", "thunder", "thunderfx"), dynamic=True)
    )


def hugging_face_model(family):
    transformers = pytest.importorskip("transformers")
    common = {"vocab_size": 64, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
    if family == "llama":
        sizes = {
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes, **common))
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=2, n_embd=32, n_head=4, **no_dropout, **common)
    )


@needs_thunder
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_hugging_face_models_have_eagers_gradients_under_all_cpu_backends(family, checkpointing):
    model = hugging_face_model(family).train()
    if checkpointing:
        model.gradient_checkpointing_enable()
    backends = ("eager", "dynamo-eager", "aot_eager", "inductor", *ON_THE_CPU)
    options = {"split": "checkpoint", "only": "checkpoint *"} if checkpointing else {"split": "module"}
    if (family, checkpointing) == ("gpt2", False):
        options["only"] = "transformer.h.*"  # Llama has an embedding and a head too.
    # Llama's layers set a global variable, which Dynamo allows in a region only with this.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        run = profile(model, torch.randint(64, (2, 16)), backends=backends, end_to_end=False, **options)

    assert run.subgraphs.label.str.startswith("checkpoint").sum() == 2 * checkpointing
    measured = run.timings[run.timings.status != "skipped"]
    assert (measured.status == "ok").all(), measured.to_string()
    assert tuple(measured[measured.phase == "backward"].backend.unique()) == backends
    assert set(measured.check) <= {"reference", "elementwise", "rounding"}


@needs_thunder
@pytest.mark.skipif(torch.cuda.is_available(), reason="this is about machines without a GPU")
def test_thunders_cuda_graphs_are_unavailable_without_a_gpu():
    run = profile(torch.sin, torch.ones(2), backends=("thunder-cudagraph",))
    assert "need a GPU" in finding(run, "backend-unavailable").message


@needs_thunder
@pytest.mark.cuda
def test_every_thunder_backend_on_a_gpu():
    backends = ("eager", *ON_THE_CPU, "thunder-cudagraph")
    run = profile(Checkpointed().cuda(), torch.randn(64, 16, device="cuda"), backends=backends)
    assert_all_ok(run)
    assert "CUDAGraph" in run.code("g0.s0", "thunder-cudagraph")


@needs_thunder
def test_a_cache_that_starts_empty_runs_and_an_error_in_the_interpreter_hangs_nothing():
    def grow(x, dtype):
        return torch.cat([torch.tensor([], dtype=dtype), x], dim=-2)

    assert_all_ok(profile(grow, torch.ones(2, 2), torch.float32, backends=("eager", "thunder")))
    run = profile(grow, torch.ones(2, 2), torch.float64, backends=("eager", "thunder"))
    assert "IndexError" in finding(run, "backend-failed").message
