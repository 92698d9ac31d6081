import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Tower, assert_all_ok, finding, line_of, profile

ROWS, WIDE = 4096, 256


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, WIDE), nn.Linear(WIDE, 1)

    def forward(self, x):
        hidden = self.up(x).relu()
        return self.down(hidden).sum()


def totals_by_category(run, backend="eager"):
    rows = run.memory[(run.memory.backend == backend) & (run.memory.source == "measured")]
    return rows[rows.size_bytes > 0].groupby("category").size_bytes.sum()


def test_each_backends_timeline_has_categories_owners_and_the_peak_of_totals():
    model, x = Wide(), torch.randn(ROWS, 4)
    run = profile(model, x, backends=("eager", "dynamo-eager", "aot_eager", "inductor"), memory=True)
    assert_all_ok(run)
    weight_bytes = sum(p.nbytes for p in model.parameters())
    for total in run.totals.itertuples():
        sizes = totals_by_category(run, total.backend)
        assert sizes[["parameters", "inputs", "gradients"]].tolist() == [weight_bytes, x.nbytes, weight_bytes]
        alive = run.alive_at_peak(total.backend)
        assert alive.size_bytes.sum() == total.peak_bytes
        saved = alive[alive.category == "activations"].iloc[0]
        assert (saved.size_bytes, saved.line) == (ROWS * WIDE * 4, line_of(Wide.forward, "relu"))
        rows = run.memory[(run.memory.backend == total.backend) & (run.memory.source == "measured")]
        assert rows.time_us.is_monotonic_increasing and rows.allocated_bytes.equals(rows.size_bytes.cumsum())
        assert set(rows[rows.category == "gradients"].module) >= {"up", "down"}


def test_a_training_step_has_its_optimizers_state():
    model = Wide()
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()

    run = profile(step, torch.randn(8, 4), backends=("eager",), memory=True, only="none")
    weight_bytes = sum(p.nbytes for p in model.parameters())
    sizes = totals_by_category(run)
    assert sizes[["gradients", "optimizer state"]].tolist() == [weight_bytes, 2 * weight_bytes + 4 * 4]


@pytest.mark.parametrize("criterion", [torch.abs, nn.Tanh()], ids=["one graph", "two graphs"])
def test_capture_shows_the_optimizer_that_it_saw(criterion):
    model = Wide()
    optimizer = torch.optim.Adam(model.parameters())
    with wb.capture(backends=("eager", "aot_eager"), trace=False) as recording:
        for _ in range(2):
            optimizer.zero_grad()
            criterion(model(torch.randn(2, 4))).backward()
            optimizer.step()
    run, weight_bytes = recording.run, sum(p.nbytes for p in model.parameters())
    for backend in ("eager", "aot_eager"):
        alive = run.alive_at_peak(backend).groupby("category").size_bytes.sum()
        assert alive[["parameters", "optimizer state"]].tolist() == [weight_bytes, 2 * weight_bytes + 16]
    assert set(run.memory[run.memory.category == "optimizer state"].module) == {"up", "down"}
    if criterion is torch.abs:
        assert run.totals.peak_bytes[0] == run.alive_at_peak().size_bytes.sum()
    else:
        assert run.totals.peak_bytes.isna().all() and finding(run, "memory-by-graph")


@pytest.mark.parametrize("together", [False, True])
def test_the_peak_of_calls_that_share_a_backward_pass_is_unknown(together):
    model = Wide()
    with wb.capture(backends=("eager",), trace=False) as recording:
        losses = (model(torch.ones(2, 4)) for _ in range(3))
        for loss in [sum(losses)] if together else losses:
            loss.backward()
    assert recording.run.totals.peak_bytes.isna().all() == together
    assert ("memory-by-graph" in set(recording.run.findings.code)) == together


def test_costs_roll_up_by_module_and_subgraph_with_rates():
    run = profile(Tower(width=16), torch.randn(32, 4), memory=True, trace=True, end_to_end=False)
    modules = run.rollup().set_index("module")
    assert modules.fwd_flops[["blocks.2", "blocks", ""]].tolist() == [2 * 32 * 16 * n for n in (16, 48, 54)]
    assert run.rollup("subgraph").fwd_flops.sum() == modules.fwd_flops[""]
    head = modules.loc["head"]
    assert head.flops_per_s == pytest.approx(
        (head.fwd_flops + head.bwd_flops) / (head.fwd_us + head.bwd_us) * 1e6
    )
    assert head.flops_share == pytest.approx(head.flops_per_s / run.meta["limits"]["flops_per_s"])
    work = run.events[(run.events.backend == "eager") & (run.events.kind == "op") & run.events.nodes.notna()]
    assert modules.loc["", ["fwd_us", "bwd_us"]].sum() == pytest.approx(work.self_us.sum())


def test_a_roll_up_of_views_and_uncounted_work_has_no_flops_rather_than_zero():
    run = wb.estimate(
        nn.Sequential(nn.Flatten(), nn.Sequential(nn.Flatten(), nn.Tanh())), (torch.ones(2, 3, 4),)
    )
    flops = run.rollup().set_index("module").fwd_flops
    assert flops["0"] == 0
    assert flops[["1", ""]].isna().all()


def test_the_chart_of_an_estimate_starts_with_all_that_is_there_before_the_step():
    model, x = Tower(), torch.randn(8, 4)
    figure = wb.figures.memory(wb.estimate(model, (x,), optimizer="adamw"))
    first = {trace.name: trace.y[0] * 2**20 for trace in figure.data}
    assert first["parameters"] == sum(weight.nbytes for weight in model.parameters())
    assert first["optimizer state"] >= 2 * first["parameters"]
    assert (first["inputs"], first["activations"]) == (x.nbytes, 0)


def test_a_snapshot_needs_cuda():
    run = profile(torch.sin, torch.ones(2), snapshot=True, memory=True)
    assert finding(run, "no-snapshot")
    with pytest.raises(wb.WorkbenchError, match="no snapshot"):
        run.write_snapshot("eager", "unused.pickle")


@pytest.mark.cuda
def test_on_a_gpu_a_timeline_has_reserved_memory_and_a_snapshot_is_stored(tmp_path):
    run = profile(Wide().cuda(), torch.randn(ROWS, 4, device="cuda"), memory=True, snapshot=True)
    measured = run.memory[run.memory.source == "measured"]
    assert measured.reserved_bytes.notna().all()
    assert run.alive_at_peak().size_bytes.sum() == pytest.approx(run.totals.peak_bytes[0], rel=0.2)
    assert (
        wb.import_snapshot(run.write_snapshot("eager", tmp_path / "s.pickle")).totals.peak_bytes[0]
        > ROWS * WIDE
    )


@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (16, 64), (64, 16)])
@pytest.mark.parametrize("is_causal", [True, False])
def test_the_rate_of_causal_attention_leaves_out_the_scores_that_it_skips(queries, keys, is_causal):
    inputs = [torch.randn(1, 2, length, 8, requires_grad=True) for length in (queries, keys, keys)]

    def attend(*inputs):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=is_causal)

    (node,) = (
        profile(attend, *inputs, backends=("eager",), trace=True, memory=True).rollup("node").itertuples()
    )
    visible = float(torch.ones(queries, keys).tril().mean()) if is_causal else 1
    assert node.fwd_flops == 2 * 2 * 2 * queries * keys * 8
    done = node.flops_per_s * (node.fwd_us + node.bwd_us) / 1e6
    assert done == pytest.approx(visible * (node.fwd_flops + node.bwd_flops), rel=1e-4)
