"""A line that ends in `# here` is the one that the finding must name."""

import linecache
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import workbench as wb
from tests.models import line_of, profile
from workbench.analysis.conclusions import conclusions
from workbench.measure.non_finite.tracer import NonFiniteTracer
from workbench.options import Options
from workbench.session.non_finite import first_non_finite
from workbench.session.session import Session
from workbench.watch import samples

INF, LOWEST = math.inf, torch.finfo(torch.float32).min
LATER = torch.ones(3, 3).triu(1).bool()


def leaf(*values):
    return torch.tensor(values, requires_grad=True)


def findings_of(run):
    assert "replay-failed" not in set(run.findings.code)
    return list(run.findings[run.findings.code == "non-finite"].itertuples())


def is_marked(finding):
    return linecache.getline(finding.file, finding.line).rstrip().endswith("# here")


def found_in(fn, *args, **options):
    """The findings of a session that stores no run."""
    session = Session(Options(backends=(), **options))
    try:
        session.capture_call(fn, args, {})
        return first_non_finite(session)
    finally:
        session.close()


def traced(fn, x):
    """The first origin in the output or the gradient, without Dynamo."""
    with NonFiniteTracer([("x", x)]) as tracer:
        output = fn(x)
        if output.requires_grad:
            output.backward(torch.ones_like(output))
    return tracer.first_in([("output", output), ("gradient", x.grad)])


def log_of_zero(x):
    doubled = x * 2
    return doubled.log().sum()  # here


def norm_of_zero(x):
    squares = (x * x).sum(-1)
    norms = squares.sqrt()  # here
    return norms.sum()


def overflow(x):
    scores = x.half() @ x.half()  # here
    return scores.float().softmax(-1)


def masked_row(x):
    scores = x.masked_fill(torch.ones(3, 3).triu().bool(), -INF)
    return scores.softmax(-1)  # here


def hidden(x):
    roots = x.sqrt()  # here
    return torch.where(x > 0, roots, 0).sum()


def hidden_in_a_checkpoint(x):
    return checkpoint(hidden, x * 2, use_reentrant=False)


def in_a_loop(x):
    for _ in range(3):
        x = x.log()  # here
    return x


def after_a_removed_one(x):
    cleaned = (x / x).nan_to_num()
    return (cleaned - 2).sqrt()  # here


@torch.compiler.disable
def untraced(y):
    return y / (y - y)  # here


def between_graphs(x):
    return untraced(x * 2) + 1


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())  # here
        return root

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (2 * ctx.saved_tensors[0])


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (log_of_zero, leaf(1.0, 0.0, 3.0), ["node `log`", "logarithm of 0", "1 of 3 values, first at [1]"]),
        (
            norm_of_zero,
            leaf([1.0, 2.0], [0.0, 0.0]),
            ["backward of sqrt (node `norms`", "div(1, 0)", "(float32[2], 0 there)", "gradient of `x`"],
        ),
        (overflow, torch.full((3, 3), 200.0), ["float16 ends at 65504", "all 200", "becomes NaN in softmax"]),
        (masked_row, torch.ones(3, 3), ["wholly masked", "3 of 9", "comes from masked_fill at"]),
        (
            hidden,
            leaf(1.0, -4.0),
            ["negative number", "`x` (float32[2], -4 there)", "discards it with where"],
        ),
        (hidden_in_a_checkpoint, leaf(1.0, -4.0), ["-8 there", "discards it with where"]),
        (in_a_loop, torch.tensor([2.0, 100.0]), ["node `x_2`", f"{math.log(math.log(2)):.4g} there"]),
        (after_a_removed_one, torch.tensor([0.0, 1.0]), ["comes from sqrt", "-2 there"]),
        (between_graphs, torch.ones(2), ["div (in no graph): a division by 0"]),
        (lambda x: Root.apply(x).sum(), leaf(0.0, 1.0), ["the backward of Root"]),
    ],
)
def test_the_finding_names_the_line_the_node_and_the_inputs(fn, x, words):
    (finding,) = found_in(fn, x)
    assert is_marked(finding) and [word for word in words if word not in finding.message] == []


@pytest.mark.parametrize(
    ("fn", "operator", "cause"),
    [
        (lambda x: (x - x) / (x - x), "div", "0 divided by 0"),
        (lambda x: x + LATER * -INF, "mul", "0 times infinity"),
        (lambda x: x + math.nan, "add", "a constant in the code"),
        (lambda x: (x * 200).exp(), "exp", "an overflow, as float32 ends at 3.4028e+38"),
        (lambda x: (x * -1e5).half(), "to_copy", "an overflow, as float16 ends at 65504"),
        (lambda x: (x * 200).sigmoid().neg().log1p(), "log1p", "the logarithm of 0"),
        (lambda x: (x.detach() * 200 * LATER)[1].softmax(0).log(), "log", "the logarithm of 0"),
        (lambda x: (x * 2).acos(), "acos", "acos of a number that isn't between -1 and 1"),
        (lambda x: x[x > 5].mean(), "mean", "a reduction over no elements"),
        (lambda x: x.masked_fill(LATER, -INF) * ~LATER, "mul", "arithmetic on the infinity of a mask"),
        (lambda x: x.clone().sub_(2).sqrt_(), "sqrt", "the square root of a negative number"),
        (
            lambda x: functional.cross_entropy(x, torch.full((3,), -100)),
            "nll_loss_forward",
            "a mean over no targets, as all are ignored",
        ),
        (
            lambda x: functional.cross_entropy(x.masked_fill(LATER, -INF), torch.tensor([2, 1, 1])),
            "nll_loss_forward",
            "arithmetic on the infinity of a mask",
        ),
    ],
)
def test_the_cause_is_read_from_the_operands(fn, operator, cause):
    origin = traced(fn, torch.ones(3, 3, requires_grad=True)).origin
    assert (origin.call.operator, origin.cause.words) == (operator, cause)


def in_a_buffer(x):
    buffer = torch.empty(2, 3, 3)
    buffer[0] = x.masked_fill(LATER, -INF)
    return buffer


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.masked_fill(LATER, -INF),
        lambda x: x.masked_fill(LATER, -INF).log_softmax(-1),
        lambda x: torch.where(LATER, -INF, x),
        lambda x: torch.where(LATER, torch.tensor(-INF), x),
        lambda x: x + torch.full((3, 3), -INF).triu(1),
        lambda x: x + (torch.ones(3, 3) * -INF).triu(1),
        lambda x: x + LATER * LOWEST + LATER * LOWEST,
        lambda x: (x + LATER * -1e9).half(),
        lambda x: x + (~LATER).float().log(),
        lambda x: torch.addmm(torch.zeros(3, 3).masked_fill(LATER, -INF), x, x),
        lambda x: functional.pad(x, (0, 1), value=-INF),
        lambda x: x.masked_fill(LATER, INF).cummin(0).values,
        lambda x: (x.detach() * 0 / 0).nan_to_num().masked_fill(LATER, -INF),
        in_a_buffer,
    ],
)
def test_an_infinity_that_a_mask_puts_there_is_no_finding(fn):
    x = torch.randn(3, 3, requires_grad=True)
    assert fn(x).isinf().any() and traced(fn, x) is None


def test_uninitialized_memory_is_no_finding(monkeypatch):
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    torch.use_deterministic_algorithms(True)  # This fills empty tensors with NaN.
    try:
        assert torch.empty(3).isnan().all() and found_in(lambda x: torch.empty(3) + x, torch.ones(3)) == []
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_unused_part_of_a_cache_is_no_finding():
    def fill(cache, x):
        return cache.index_copy_(0, torch.tensor([0]), x)

    assert found_in(fill, torch.full((3, 2), math.nan), torch.ones(1, 2)) == []


def test_a_weight_that_was_nan_already_is_named():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight.data[1, 2] = math.nan
    (finding,) = found_in(model, torch.ones(2, 3))
    assert "is in `1.weight` before the step" in finding.message and "first at [1, 2]" in finding.message


def test_a_nan_in_the_loss_alone_is_found():
    def loss(output):
        return output.sum() + torch.ones(1).neg().sqrt().sum()  # here

    (finding,) = found_in(nn.Linear(3, 3), torch.ones(2, 3), loss=loss)
    assert is_marked(finding) and finding.message.endswith("It reaches the loss.")


@pytest.mark.slow
def test_a_nan_that_the_optimizer_makes_is_found_and_the_weights_are_put_back():
    model = nn.Linear(3, 3).half()
    optimizer, before = torch.optim.Adam(model.parameters(), foreach=True), model.weight.detach().clone()

    @torch.compiler.disable
    def train(x):
        model(x).sum().backward()
        optimizer.step()  # here
        optimizer.zero_grad()

    (finding,) = found_in(train, torch.zeros(2, 3).half())
    assert is_marked(finding) and "0 divided by 0" in finding.message and torch.equal(model.weight, before)


@pytest.mark.slow
def test_an_overflow_that_a_grad_scaler_handles_is_no_finding():
    model = nn.Linear(3, 3)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")

    @torch.compiler.disable
    def train(x):
        scaler.scale(model(x).half().float().sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    assert found_in(train, torch.ones(2, 3)) == []
    train(torch.ones(2, 3))
    assert not model.weight.grad.isfinite().all()


def test_a_healthy_step_is_never_traced(monkeypatch):
    monkeypatch.setattr(NonFiniteTracer, "__init__", None)
    assert found_in(lambda x: x.masked_fill(LATER, -INF).softmax(-1), torch.ones(3, 3)) == []


@pytest.mark.slow
def test_a_nan_inside_a_cond_has_the_line_of_the_cond():
    def branch(x):
        return torch.cond(x.sum() > 0, lambda x: (-x).log(), lambda x: x.sin(), (x,))  # here

    (finding,) = found_in(branch, torch.ones(2))
    assert is_marked(finding) and "node `cond`" in finding.message


def test_the_summary_doesnt_call_a_step_with_nan_fine():
    run = wb.profile(hidden, (leaf(1.0, -4.0),), backends=("eager", "aot_eager"), trace=False, memory=False)
    (finding,) = findings_of(run)
    said = {each.topic: each.text for each in conclusions(run)}
    assert finding.severity == "error" and is_marked(finding)
    assert said["Results"].startswith("The results hold NaN or infinity even in eager; apart from that, the")
    assert said["Next"].startswith("Remove the first NaN or infinity: make the operator's input safe")


class Distance(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3, bias=False)

    def forward(self, x):
        return self.layer(x).pow(2).sum(-1).sqrt()  # here


def captured_job(bad_step, **options):
    model = Distance()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with wb.capture(backends=(), trace=False, memory=False, **options) as recording:
        for step in range(4):
            optimizer.zero_grad()
            model(torch.randn(2, 3) * (step != bad_step)).mean().backward()
            optimizer.step()
    return findings_of(recording.run)


@pytest.mark.slow
def test_a_job_says_which_step_to_sample_and_that_step_gives_the_line():
    (unlocated,) = captured_job(bad_step=2)
    assert "The loss of step 3" in unlocated.message and "steps='2:3'" in unlocated.fix
    (finding,) = captured_job(bad_step=2, steps="2:3")
    assert is_marked(finding) and "the backward of sqrt (node `sqrt`" in finding.message
    assert captured_job(bad_step=None) == []


@pytest.mark.cuda
def test_the_line_of_a_backward_fault_is_found_on_a_gpu():
    (finding,) = found_in(norm_of_zero, torch.zeros(2, 2, device="cuda", requires_grad=True))
    assert is_marked(finding)


@pytest.mark.slow
def test_weights_that_the_job_spoilt_later_arent_blamed(monkeypatch):
    monkeypatch.setattr(samples, "MOST_WEIGHT_BYTES", 0)
    (finding,) = captured_job(bad_step=2)
    assert "The loss of step 3" in finding.message and "too large to copy" in finding.message


def naive_softplus(gm, example_inputs):
    for node in gm.graph.find_nodes(op="call_function", target=functional.softplus):
        node.target = log_of_one_plus_exp
    gm.recompile()
    return gm.forward


def log_of_one_plus_exp(x):
    return (1 + x.exp()).log()


def smoothed(x):
    doubled = x * 2
    smooth = functional.softplus(doubled)  # here
    return smooth + 1


def test_an_infinity_that_only_a_backend_produces_has_its_line_and_its_input():
    x, backends = torch.tensor([1.0, 50.0, -2.0]), {"naive": naive_softplus}
    run = wb.profile(smoothed, (x,), backends=backends, trace=False, memory=False, end_to_end=False)
    (finding,) = run.findings[run.findings.severity == "error"].itertuples()
    assert finding.code == "backend-mismatch" and is_marked(finding)
    assert "The first, at [1], is inf in place of 100." in finding.message
    assert "`doubled` (float32[3], from -4 to 100, and 100 at that index)" in finding.message


def test_a_loss_module_that_a_job_calls_directly_has_the_line_of_that_call():
    logits, criterion = torch.ones(2, 3, requires_grad=True), nn.CrossEntropyLoss()
    with wb.capture(backends=(), trace=False, memory=False) as recording:
        criterion(logits, torch.tensor([-100, -100])).backward()  # here
    (finding,) = findings_of(recording.run)
    assert is_marked(finding) and "`target` (int64[2], all -100)" in finding.message


@pytest.mark.parametrize(("scale", "codes"), [(300, ["overflow"]), (3, [])])
def test_an_overflow_in_float16_is_found_although_a_norm_turns_it_into_zeros(scale, codes):
    def normalized(x):
        mask = torch.full_like(x, torch.finfo(x.dtype).min).triu(1)
        variance = x.pow(2).mean(-1, keepdim=True)
        return x * variance.rsqrt(), (x + mask + mask).softmax(-1)

    x = torch.full((2, 2), scale, dtype=torch.float16)
    assert normalized(x)[0].any() != bool(codes)
    found = profile(normalized, x, backends=()).findings.query("code in ('overflow', 'non-finite')")
    assert (found.code.tolist(), found.line.tolist()) == (codes, [line_of(normalized, "pow")] * len(codes))
