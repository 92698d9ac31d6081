import json

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import distribute_module

import workbench as wb
from benchmarks.sharded_prediction import STRATEGIES, Case
from tests.models import Block, Tower, finding
from tests.prediction.groups import one_rank  # noqa: F401
from tests.processes import Python, on_one_worker

WIDTH = 2**13
LAYER_BYTES = 4 * WIDTH * WIDTH


def layers(count=6):
    with torch.device("meta"):
        return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))), torch.empty(
            1, WIDTH
        )


def rows_of(run, backend):
    return run.memory[run.memory.backend == backend]


def allocated(run, backend, what):
    rows = rows_of(run, backend)
    return rows[(rows.frames == what) & (rows.size_bytes > 0)]


def units_in(run):
    return list(dict.fromkeys(allocated(run, "fsdp", "gathered by FSDP").module.fillna("root")))


@on_one_worker
def test_the_estimate_for_two_ranks_is_the_peak_of_two_real_ones(tmp_path):
    names = ["mlp many adamw", "mlp few checkpointed frozen", "mlp few forward"]
    code = "from benchmarks.sharded_prediction import main; main()"
    first, second = (
        Python(code, "rank", rank, tmp_path, *names, env={"GLOO_SOCKET_IFNAME": "lo"}) for rank in (0, 1)
    )
    with first, second:
        predicted = {name: Case.of(name).predicted_peaks(tmp_path / "store") for name in names}
        for done in (first.wait(), second.wait()):
            assert done.returncode == 0, done.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    measured = {(name, way): max(peaks[name][way] for peaks in ranks) for name in names for way in STRATEGIES}
    assert len(set(measured.values())) == len(names) * len(STRATEGIES)
    assert {(name, way): predicted[name][way] for name, way in measured} == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("world_size", [8, 4096])
def test_each_strategy_holds_its_share_of_a_meta_model(world_size):
    model, x = layers()
    run = wb.estimate(model, x, optimizer="adamw", world_size=world_size)
    assert run.totals.backend.tolist() == run.meta["backends"] == list(STRATEGIES)
    for total in run.totals.itertuples():
        rows, share = rows_of(run, total.backend), 1 if total.backend == "ddp" else world_size
        assert total.peak_bytes == total.predicted_peak_bytes == rows.allocated_bytes.max()
        left = rows.groupby("category").size_bytes.sum() / (6 * LAYER_BYTES / share)
        gradients = 2 if total.backend == "ddp" else 1  # with the buckets
        assert left[["parameters", "gradients", "optimizer state"]].tolist() == pytest.approx(
            [1, gradients, 2], rel=1e-4
        )
    ddp, fsdp, kept = run.totals.peak_bytes
    assert ddp > kept > fsdp
    assert (
        f"{world_size:,} ranks: {ddp / 2**30:.2f} GiB under DDP, {fsdp / 2**30:.2f} GiB"
        in run.meta["headline"]
    )
    assert run.optimizers.parameter_bytes.tolist() == [6 * LAYER_BYTES, 6 * LAYER_BYTES / world_size]
    assert all(weight.is_meta and weight.grad is None for weight in model.parameters())
    assert not dist.is_initialized()


def test_an_estimate_leaves_no_hook_for_torch_compile_to_warn_of():
    wb.estimate(*layers(), world_size=2)
    assert not nn.modules.module._has_any_global_hook()


def test_the_work_is_the_same_for_any_number_of_ranks():
    few, many = (wb.estimate(*layers(), world_size=world_size).memory for world_size in (2, 2**13))
    assert len(few) == len(many)


def test_only_resharding_gathers_twice_and_frees_in_a_forward_step():
    model, x = layers()
    training, inference = (wb.estimate(model, x, backward=b, world_size=4) for b in (True, False))
    assert [len(allocated(training, label, "gathered by FSDP")) for label in STRATEGIES] == [0, 12, 6]
    left = inference.memory.groupby("backend").allocated_bytes.last() / LAYER_BYTES
    assert left[["fsdp", "fsdp-no-reshard"]].tolist() == pytest.approx([6 / 4, 6 / 4 + 6], rel=0.01)


class PassesBiasThrough(nn.Linear):
    def forward(self, x, bias):
        return super().forward(x) + bias, bias


def test_a_tensor_that_blocks_return_unchanged_causes_no_extra_all_gather():
    first, second = PassesBiasThrough(4, 4), PassesBiasThrough(4, 4)
    run = wb.estimate(
        lambda x: second(*first(x, x.sin()))[0], torch.ones(4, requires_grad=True), world_size=2
    )
    assert allocated(run, "fsdp", "gathered by FSDP").module.tolist() == ["0", "1", "1", "0"]


def test_rows_that_dont_divide_are_padded_and_frozen_weights_have_no_gradients():
    model = nn.Linear(3, 10)
    model.bias.requires_grad_(False)
    run = wb.estimate(model, torch.ones(1, 3), optimizer="adamw", world_size=8)
    left = rows_of(run, "fsdp").groupby("category").size_bytes.sum()
    assert left[["parameters", "gradients", "optimizer state"]].tolist() == [4 * (6 + 2), 4 * 6, 4 * (12 + 1)]
    assert allocated(run, "fsdp", "gathered by FSDP").size_bytes.tolist() == [4 * 16 * (3 + 1)]
    assert allocated(run, "ddp", "DDP's buckets").size_bytes.tolist() == [4 * 30]
    assert finding(run, "fsdp-units").severity == "warning"


def test_a_training_function_has_the_estimate_of_its_model_and_optimizer():
    model, x = Tower(width=64), torch.randn(2, 4)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        (loss := model(x).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    step()
    state = optimizer.state[model.head.weight]["exp_avg"].clone()
    own = wb.estimate(step, world_size=4)
    given = wb.estimate(lambda: model(x).sum(), optimizer="adamw", world_size=4)
    assert own.totals.peak_bytes.tolist() == given.totals.peak_bytes.tolist()
    assert rows_of(own, "fsdp").query("category == 'gradients'").size_bytes.sum() == 0
    assert torch.equal(optimizer.state[model.head.weight]["exp_avg"], state)


class Scored(Tower):
    def score(self, x):
        return self.forward(x).sum()


def test_the_units_are_the_repeated_blocks_however_they_are_called():
    model, other, x = Scored(), Tower(), torch.randn(2, 4)
    blocks = ["blocks.0", "blocks.1", "blocks.2"]
    for fn in (model, model.score, torch.compile(model, backend="eager"), lambda x: model(x).relu()):
        assert units_in(wb.estimate(fn, x, world_size=2)) == ["root", *blocks]
    both = wb.estimate(lambda x: model(x) - other(x), x, world_size=2)
    assert "6 × Block, and on each of 2 roots" in finding(both, "fsdp-units").message
    looped = wb.estimate(lambda x: other.blocks[1](other.blocks[0](other.stem(x))), x, world_size=2)
    assert "2 × Block, and on the root" in finding(looped, "fsdp-units").message


def test_units_can_be_named_by_class_path_or_module():
    model, x = Tower(layers=2), torch.randn(2, 4)
    for named, expected in [
        ([Block, "head"], ["root", "blocks.0", "blocks.1", "head"]),
        ("blocks.*.linear", ["root", "blocks.0.linear", "blocks.1.linear"]),
        (model.blocks, ["root", "blocks.0", "blocks.1"]),
        ([model.stem], ["root", "stem"]),
        ([], ["root"]),
    ]:
        assert units_in(wb.estimate(model, x, world_size=2, fsdp_units=named)) == expected


def test_blocks_that_share_a_weight_stay_in_the_root():
    model, x = Tower(), torch.randn(2, 4)
    model.blocks[0].linear.weight = model.blocks[1].linear.weight
    assert units_in(wb.estimate(model, x, world_size=2)) == ["root", "blocks.2"]
    with pytest.raises(wb.WorkbenchError, match=r"blocks\.0 and blocks\.1 share a parameter"):
        wb.estimate(model, x, world_size=2, fsdp_units=Block)


def test_what_fsdp_would_refuse_or_miss_is_pointed_out():
    model, loose = Tower(), nn.Parameter(torch.ones(2))
    model.head.scale = nn.Parameter(torch.tensor(1.0))
    run = wb.estimate(lambda x: model(x) * loose, torch.randn(2, 4), world_size=2)
    assert "head has a parameter without dimensions" in finding(run, "fsdp-refuses").message
    assert "1 parameter outside" in finding(run, "parameters-outside").message


@pytest.mark.parametrize(
    ("fn", "options", "cause"),
    [
        *((Tower(), {"world_size": bad}, "whole number of ranks") for bad in (0, -2, 2.0, "8", True, None)),
        (torch.sin, {"world_size": 2}, "needs a module"),
        (Tower(), {"world_size": 2, "fsdp_units": "blokcs.0"}, "Did you mean 'blocks.0'"),
        (Tower(), {"world_size": 2, "fsdp_units": "blocks"}, "isn't called"),
        (Tower(), {"world_size": 2, "fsdp_units": nn.GRU}, "names a GRU"),
        (Tower(), {"world_size": 2, "fsdp_units": [3]}, "takes modules"),
    ],
)
def test_bad_options_are_refused(fn, options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.estimate(fn, torch.randn(2, 4), **options)


@pytest.mark.usefixtures("one_rank")
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.parallel.DistributedDataParallel,
        lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,))),
        lambda model: FullyShardedDataParallel(model, device_id=torch.device("cpu")),
        lambda model: distribute_module(model, init_device_mesh("cpu", (1,))),
    ],
    ids=["ddp", "fsdp2", "fsdp1", "dtensor"],
)
def test_a_wrapped_model_is_refused(wrap):
    model = wrap(Tower())
    for fn in (model, lambda x: model(x)):
        with pytest.raises(wb.WorkbenchError, match="takes a plain model"):
            wb.estimate(fn, torch.randn(2, 4), world_size=2)


@pytest.mark.usefixtures("one_rank")
def test_without_a_world_size_a_wrapped_model_is_estimated_with_a_warning():
    run = wb.estimate(nn.parallel.DistributedDataParallel(Tower()), torch.randn(2, 4))
    assert run.totals.peak_bytes[0] == wb.estimate(Tower(), torch.randn(2, 4)).totals.peak_bytes[0]
    assert "wrapped-model" in set(run.findings.code)


@pytest.mark.usefixtures("one_rank")
def test_the_users_process_group_gets_no_collective():
    model, group = Tower(), dist.group.WORLD

    def step(x):
        dist.all_reduce(count := torch.tensor(len(x)))
        return model(x).sum() / count

    before = group._get_sequence_number_for_group()
    wb.estimate(step, torch.randn(2, 4), world_size=8)
    assert dist.group.WORLD is group and group._get_sequence_number_for_group() == before
    step(torch.randn(2, 4))
    assert group._get_sequence_number_for_group() > before


@pytest.mark.cuda
def test_on_a_gpu_the_collectives_need_no_scratch():
    run = wb.estimate(Tower().cuda(), torch.randn(2, 4, device="cuda"), world_size=2)
    assert (
        len(allocated(run, "fsdp", "FSDP's all-gather buffer"))
        and allocated(run, "fsdp", "gloo's scratch").empty
    )
