"""Breaks, recompiles and failures with DTensors, FSDP and DDP, as the first of two ranks sees them."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard

import workbench as wb
from tests.dynamo.helpers import captured, first_of_two_ranks
from tests.models import Tower, finding, line_of


@pytest.fixture(scope="module")
def mesh():
    with first_of_two_ranks() as mesh:
        yield mesh


def double(x):
    return x * 2


def sharded(mesh, *local_shape):
    return DTensor.from_local(torch.ones(local_shape), mesh, [Shard(0)])


def test_a_dtensors_guard_has_its_global_size_and_placement(mesh):
    calls = [(sharded(mesh, rows, 3),) for rows in (4, 8)]
    run = captured(double, *calls)
    assert run.recompiles[["cause", "argument", "old", "new"]].to_numpy().tolist() == [
        ["shape", "x", "[8, 3] Shard(dim=0), local [4, 3]", "[16, 3] Shard(dim=0), local [8, 3]"]
    ]
    assert "dynamic=True" in finding(run, "recompile").fix
    assert captured(double, *calls, dynamic=True).recompiles.empty


def test_a_new_placement_is_cured_by_unwrapping(mesh):
    tensors = [sharded(mesh, 4), DTensor.from_local(torch.ones(4), mesh, [Replicate()])]
    run = captured(double, *zip(tensors))
    assert run.recompiles[["cause", "argument", "new"]].to_numpy().tolist() == [
        ["placement", "x", "[4] Replicate(), local [4]"]
    ]
    assert "to_local()" in finding(run, "recompile").fix
    assert captured(double, *[(tensor.to_local().detach(),) for tensor in tensors]).recompiles.empty


def test_dtensors_of_varying_dimensions_are_cured_by_unwrapping_and_flattening(mesh):
    tensors = [sharded(mesh, 4), sharded(mesh, 3, 2)]
    assert "to_local().view(-1)" in finding(captured(double, *zip(tensors)), "recompile").fix
    flat = [(tensor.to_local().view(-1).detach(),) for tensor in tensors]
    assert captured(double, *flat, dynamic=True).recompiles.empty


def test_a_view_of_a_dtensor_parameter_fails_at_the_users_line_and_detaching_cures_it(mesh):
    parameters = [nn.Parameter(sharded(mesh, *shape)) for shape in ((4, 3), (6, 5, 2))]
    compiled = torch.compile(double, backend="eager", dynamic=True)

    def update(parameter):
        compiled(parameter.view(-1))

    with pytest.raises(AssertionError, match="root tracer") as raised, wb.capture(backends=()) as recording:
        nn.ReLU()(torch.ones(2))
        update(parameters[0])
    found = finding(recording.run, "dynamo-error")
    assert (found.file, found.line, len(recording.run.graphs)) == (__file__, line_of(update, "view"), 1)
    assert "p.view(-1).detach()" in found.fix
    assert f"{__file__}:{found.line}" in raised.value.__notes__[0]

    cured = captured(double, *[(parameter.view(-1).detach(),) for parameter in parameters], dynamic=True)
    assert (cured.graphs.calls.tolist(), len(cured.findings)) == ([2], 0)


def test_fsdps_breaks_are_expected(mesh):
    model = Tower(layers=1)
    fully_shard(model.blocks[0], mesh=mesh)
    run = captured(fully_shard(model, mesh=mesh), (torch.ones(2, 4),))
    assert set(run.breaks.cause) == {"fsdp"}
    assert line_of(Tower.forward, "block(x)") in set(run.breaks.line)
    assert set(run.findings[run.findings.code == "graph-break"].severity) == {"info"}


def test_ddps_breaks_are_expected_and_the_models_own_are_not(mesh):
    class Printing(nn.Linear):
        def forward(self, x):
            print("here")
            return super().forward(x)

    run = captured(nn.parallel.DistributedDataParallel(Printing(2, 2)), (torch.ones(2),))
    assert set(run.breaks.cause) == {"ddp", "print"}
    warnings = run.findings[run.findings.severity == "warning"]
    assert warnings.line.tolist() == [line_of(Printing.forward, "print")]
