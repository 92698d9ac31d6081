"""Checks whole steps in an estimate for a GPU: devices, autocast regions, optimizers and ranks."""

import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.models import finding, line_of
from tests.prediction.observations import Observations
from workbench.compat import patches

MIB = 2**20
without_cuda = pytest.mark.skipif(
    torch.cuda.is_available(), reason="torch disables autocast only without CUDA"
)


def layers(count=4, device="meta"):
    """Each weight takes 1 MiB."""
    return nn.Sequential(*(nn.Linear(512, 512, bias=False, device=device) for _ in range(count)))


def row(device="meta"):
    return torch.zeros(1, 512, device=device)


def peak(*args, **kwargs):
    return wb.estimate(*args, **{"device": "cuda", **kwargs}).totals.peak_bytes[0]


def held(run, category):
    return run.memory.query("category == @category and size_bytes > 0").size_bytes.sum()


def quiet_autocast(*args, **kwargs):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.autocast(*args, **kwargs)


@pytest.mark.parametrize(
    ("device", "named"), [("cuda", "cuda:0"), ("cuda:1", "cuda:1"), (torch.device("cuda", 2), "cuda:2")]
)
def test_the_run_and_the_users_code_see_the_device(device, named):
    seen = Observations()

    def step(x, lengths):
        for tensor in (x, lengths, x + 1, lengths.cpu(), torch.ones(1), torch.ones(1, device=x.device)):
            seen.add((str(tensor.device), tensor.is_cuda))

    run = wb.estimate(step, (row(), torch.tensor([3])), device=device)
    gpu, host = (named, True), ("cpu", False)
    assert seen.take() == [gpu, gpu, gpu, host, host, gpu]
    assert run.meta["device"] == named and set(run.memory.device) == {named}
    assert named in finding(run, "device-assumed").message


@pytest.mark.parametrize(
    ("device", "cause"),
    [("cdua", "Did you mean 'cuda'"), ("cuda:x", "Unknown device"), ("mps", "no model of"), (0, "not 0")],
)
def test_an_unknown_device_is_refused_with_the_cause(device, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.estimate(layers(), row(), device=device)


def test_a_meta_model_is_said_to_be_estimated_on_the_cpu_unless_that_was_asked_for():
    default, asked = wb.estimate(layers(), row()), wb.estimate(layers(), row(), device="cpu")
    assert 'device="cuda"' in finding(default, "device-assumed").fix
    assert default.totals.peak_bytes[0] == asked.totals.peak_bytes[0]
    for run in (asked, wb.estimate(layers(1, "cpu"), row("cpu"))):
        assert run.meta["device"] == "cpu" and "device-assumed" not in set(run.findings.code)


@pytest.mark.parametrize("home", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_it_makes_no_difference_where_the_model_is(home):
    assert peak(layers(2, home), row(home), optimizer="adamw") == peak(layers(2), row(), optimizer="adamw")


def test_each_allocation_is_rounded_up_to_512_bytes():
    assert peak(lambda x, y: x.sum() + y, (torch.zeros(129), torch.zeros(3))) == 1024 + 3 * 512


@pytest.mark.parametrize(
    ("make", "gpu_mib"),
    [
        (lambda x: torch.zeros(MIB, device="cuda"), 4),
        (lambda x: torch.zeros(MIB, device=0), 4),
        (lambda x: torch.zeros(MIB).cuda(), 4),
        (lambda x: torch.zeros(MIB).pin_memory().to("cuda", torch.float16, non_blocking=True), 2),
        (lambda x: torch.zeros(MIB).to(device=torch.cuda.current_device()), 4),
        (lambda x: torch.zeros(MIB).type_as(x), 4),
        (lambda x: torch.zeros(MIB).to(x), 4),
        (lambda x: torch.zeros_like(torch.zeros(MIB), device="cuda"), 4),
        (lambda x: torch.zeros(MIB, pin_memory=True) + 1, 0),
        (lambda x: x.cuda().to("cuda:0"), 0),
        (lambda x: x.cpu() * 2, 0),
        (lambda x: x.cpu().cuda(), 1),
        (lambda x: x.to("cpu") * 2, 1),
        (lambda x: torch.cuda.synchronize(), 0),
    ],
)
def test_only_what_is_on_the_gpu_counts(make, gpu_mib):
    run = wb.estimate(lambda x: (x.view(-1), make(x)), torch.empty(MIB // 4), device="cuda")
    assert run.totals.peak_bytes[0] == (1 + gpu_mib) * MIB
    assert "device-mixed" not in set(run.findings.code)


@without_cuda
@pytest.mark.parametrize("call", [lambda: torch.Generator("cuda"), torch.cuda.current_stream])
def test_a_call_that_needs_a_real_gpu_is_explained(call):
    with pytest.raises(wb.WorkbenchError, match="calls CUDA itself"):
        wb.estimate(lambda: call(), device="cuda")


def test_a_default_device_is_followed():
    def step():
        with torch.device("cuda"), torch.cuda.device(0), torch.cuda.nvtx.range("step"):
            return torch.zeros(MIB)

    assert peak(step) == 4 * MIB


def test_a_cpu_tensor_that_meets_gpu_tensors_counts_and_is_reported():
    def step(x):
        bias = torch.zeros(MIB)
        return x + bias

    run = wb.estimate(step, torch.empty(MIB), device="cuda")
    assert run.totals.peak_bytes[0] == 12 * MIB
    assert finding(run, "device-mixed").line == line_of(step, "x + bias")


def test_code_that_names_a_second_gpu_is_reported():
    run = wb.estimate(lambda x: x.to("cuda:1") + 1, row(), device="cuda")
    assert "cuda:1" in finding(run, "device-mixed").message


def test_activations_that_are_saved_on_the_host_dont_count():
    def step(x):
        for _ in range(8):
            x = x.sin()
        return x.sum()

    def offloaded(x):
        with torch.autograd.graph.save_on_cpu():
            return step(x)

    x = torch.empty(MIB // 4, requires_grad=True)
    assert peak(step, x) // MIB == 10 and peak(offloaded, x) // MIB == 5


def result_dtypes(step_around):
    """Returns the dtypes of a product and of its softmax, which only CUDA's autocast makes float32."""
    seen = Observations()

    def products(x):
        seen.add((y := x @ x.T).dtype, y.softmax(0).dtype)

    run = wb.estimate(step_around(products), row("cpu"), device="cuda")
    return seen.take(), run


@pytest.mark.parametrize("name", [lambda x: "cuda", lambda x: x.device.type, lambda x: "cpu"])
def test_autocast_inside_the_step_is_cudas(name):
    def around(products):
        def step(x):
            with torch.autocast(name(x), torch.bfloat16):
                products(x)
                with torch.autocast(x.device.type, enabled=False):
                    products(x)
                products(x)
            products(x)

        return step

    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*autocast")
        seen, _ = result_dtypes(around)
    assert seen == [torch.bfloat16, torch.float32, torch.float32, torch.float32] * 2


@pytest.mark.parametrize(
    ("device", "dtype"), [("cuda", torch.float16), ("cuda", torch.bfloat16), ("cpu", torch.bfloat16)]
)
def test_autocast_around_the_estimate_is_cudas(device, dtype):
    with quiet_autocast(device, dtype):
        flags = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        seen, run = result_dtypes(lambda products: products)
        assert (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")) == flags
    assert seen == [dtype, torch.float32]
    assert ("autocast-assumed" in set(run.findings.code)) == (not flags[1])


@without_cuda
@pytest.mark.parametrize(
    ("settings", "dtype", "said"),
    [
        ({"dtype": torch.bfloat16}, torch.bfloat16, "is on"),
        ({"enabled": False}, torch.float32, "leaves it off"),
    ],
)
def test_an_autocast_decorator_that_torch_disabled_is_reported(settings, dtype, said):
    seen, run = result_dtypes(quiet_autocast("cuda", **settings))
    assert seen[0] == dtype and said in finding(run, "autocast-assumed").message


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_on_the_gpu_under_the_same_autocast(reentrant):
    seen, model = Observations(), layers(1)

    def block(x):
        y = model(x + torch.ones(1, device="cuda"))
        seen.add((x.device.type, y.dtype, y.softmax(0).dtype))
        return y.sin()

    def step(x):
        with torch.autocast("cuda", torch.bfloat16):
            loss = checkpoint(block, x, use_reentrant=reentrant).sum()
        loss.backward()

    wb.estimate(step, row().requires_grad_(), device="cuda")
    assert seen.take() == [("cuda", torch.bfloat16, torch.float32)] * 2


@pytest.mark.parametrize(
    ("make", "temporary_mib", "gpu_counts"),
    [
        # foreach takes the square roots of all second moments at once.
        (torch.optim.AdamW, 4, 0),
        # One weight at a time needs a root and a quotient, while the last quotient is still alive.
        (lambda weights: torch.optim.AdamW(weights, foreach=False), 3, 0),
        (lambda weights: torch.optim.AdamW(weights, fused=True), 0, 4),
    ],
    ids=["default", "single", "fused"],
)
@pytest.mark.parametrize("is_in_step", [False, True])
def test_an_optimizers_temporaries_and_step_counts(make, temporary_mib, gpu_counts, is_in_step):
    model = layers()
    optimizer = make(model.parameters())

    def step(x):
        model(x).sum().backward()
        optimizer.step()

    run = wb.estimate(*((step, row()) if is_in_step else (model, row(), None, make)), device="cuda")
    assert run.totals.peak_bytes[0] // MIB == 4 * 4 + temporary_mib
    assert held(run, "optimizer state") == 8 * MIB + gpu_counts * 512
    assert not optimizer.state and "device-mixed" not in set(run.findings.code)


def test_fused_sgd_needs_only_its_momentum():
    optimizer = lambda weights: torch.optim.SGD(weights, momentum=0.9, fused=True)  # noqa: E731
    assert peak(layers(), row(), optimizer=optimizer) // MIB == 3 * 4


def test_an_optimizer_that_has_stepped_keeps_its_counts_on_the_host():
    model = layers(2, "cpu")
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        model(x).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step(row("cpu"))
    run = wb.estimate(step, row("cpu"), device="cuda")
    assert held(run, "optimizer state") == 4 * MIB
    assert "_foreach_norm" in set(run.nodes.uncounted)
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


def test_adafactor_steps_one_weight_at_a_time_as_it_does_on_a_gpu():
    single = peak(layers(), row(), optimizer=lambda weights: torch.optim.Adafactor(weights, foreach=False))
    assert peak(layers(), row(), optimizer="adafactor") == single


def test_ranks_on_gpus_have_no_gloo_copies_and_step_their_shards_with_foreach():
    run = wb.estimate(layers(), row(), optimizer="adamw", world_size=4, device="cuda:1")
    peaks = run.totals.set_index("backend").peak_bytes
    assert peaks["ddp"] // MIB == 4 * (4 + 1 + 1)  # The buckets and foreach's roots are a copy each.
    assert "gloo-scratch" not in set(run.findings.code) and not run.memory.frames.str.contains("gloo").any()
    assert set(run.memory.device) == {"cuda:1"} and not (run.memory.size_bytes % 512).any()
    assert run.memory.query("backend == 'fsdp' and category == 'optimizer state'").size_bytes.sum() == 2 * MIB


@pytest.mark.parametrize(
    "fn",
    [
        torch.vmap(torch.func.grad(lambda v: v.sin().sum())),
        lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
    ids=["vmap", "cond"],
)
def test_transforms_and_conditions_take_what_they_do_on_the_cpu(fn):
    x = torch.randn(512, 512)
    assert peak(fn, x) == pytest.approx(peak(fn, x, device="cpu"), rel=0.01)


def test_a_recurrent_layers_buffers_are_said_to_be_unknown():
    run = wb.estimate(nn.GRU(4, 4), torch.randn(3, 2, 4), device="cuda")
    assert "cuDNN" in finding(run, "workspace-unknown").message


def ordinary_behaviour():
    x = torch.ones(4, 4, requires_grad=True)
    with torch.autocast("cpu"):
        dtypes = (x @ x).softmax(0).dtype, torch.is_autocast_enabled("cuda")
    return x.device, dtypes, F.dropout(x).grad_fn.name()


def torchs_state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    kernels = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastIPU")
    return ordinary_behaviour(), str(keys), kernels, torch.get_autocast_dtype("cuda"), patches.active()


def test_nothing_is_left_behind_even_by_a_step_that_fails():
    def step(x):
        torch.autocast("cuda", torch.bfloat16).__enter__()
        raise ZeroDivisionError

    before = torchs_state()
    with pytest.raises(ZeroDivisionError):
        wb.estimate(step, row(), device="cuda")
    assert torchs_state() == before


def test_other_threads_stay_on_the_cpu_meanwhile():
    seen = Observations()

    def step(x):
        (thread := threading.Thread(target=lambda: seen.add(ordinary_behaviour()))).start()
        thread.join()

    wb.estimate(step, row(), device="cuda")
    assert seen.take() == [ordinary_behaviour()]


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_the_estimate_is_close_to_max_memory_allocated(autocast, fused):
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True, norm_first=True)
    model = nn.Sequential(nn.Embedding(8192, 512), nn.TransformerEncoder(layer, 4), nn.Linear(512, 8192))
    tokens = torch.randint(8192, (8, 1024))

    def step(tokens, optimizer):
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    estimated = peak(step, (tokens, torch.optim.AdamW(model.parameters(), fused=fused)))
    tokens, optimizer = tokens.cuda(), torch.optim.AdamW(model.cuda().parameters(), fused=fused)
    step(tokens, optimizer)
    # What else is allocated now, such as cuBLAS's workspaces, is no part of the estimate.
    other_bytes = torch.cuda.memory_allocated() - 3 * sum(p.nbytes for p in model.parameters())
    torch.cuda.reset_peak_memory_stats()
    step(tokens, optimizer)
    assert estimated == pytest.approx(torch.cuda.max_memory_allocated() - other_bytes, rel=0.05)
