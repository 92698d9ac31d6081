"""A new torch fails here first. The id of the failed test names the private API that has changed."""

import os
import subprocess
import sys

import pytest
import torch
import torch._dynamo

from workbench.compat import assumptions, patches
from workbench.compat.assumptions import Assumption
from workbench.compat.assumptions.registry import expect

ALL = assumptions.load()


def outcomes_of(prefix):
    return [assumption.run() for assumption in ALL if assumption.name.startswith(prefix)]


@pytest.mark.parametrize("assumption", ALL, ids=lambda assumption: assumption.name)
def test_assumption_holds(assumption):
    outcome = assumption.run()
    if outcome.status == "skipped":
        pytest.skip(outcome.reason)
    if outcome.status == "failed":
        assumption.check()  # This raises the error again, with its traceback.
    assert outcome.status == "passed", f"{outcome.reason}. Feature lost: {assumption.feature}."


def test_names_are_unique_and_every_patch_target_has_one():
    names = [assumption.name for assumption in ALL]
    assert len(set(names)) == len(names)
    assert {f"patches.{target.module}.{target.path}" for target in patches.TARGETS} <= set(names)


def test_checks_leave_no_state_behind_and_run_no_compiler(monkeypatch):
    def state():
        dynamo = torch._dynamo
        return {
            "counters": {name: dict(counts) for name, counts in dynamo.utils.counters.items()},
            "next compile id": dynamo.convert_frame.FRAME_COUNTER,
            "shape history": repr(dynamo.pgo._CODE_STATE),
            "settings": (dynamo.config.get_config_copy(), torch._inductor.config.get_config_copy()),
            "generated modules": list(torch._inductor.codecache.PyCodeCache.modules),
            "patch targets": [vars(target.owner).get(target.name) for target in patches.TARGETS],
            "generator": torch.get_rng_state().tolist(),
            "process group": torch.distributed.is_initialized(),
            "excepthook": sys.excepthook,
            "environment": dict(os.environ),
            "hooks": dict(torch.nn.modules.module._global_forward_hooks_with_kwargs),
        }

    outcomes_of("patches."), outcomes_of("thunder.executors")  # Imports may change state, but only once.
    commands, start = [], subprocess.Popen.__init__

    def note_command(self, command, *args, **kwargs):
        commands.append(str(command))
        start(self, command, *args, **kwargs)

    monkeypatch.setattr(subprocess.Popen, "__init__", note_command)
    before = state()
    outcomes_of("")
    assert state() == before
    assert not [command for command in commands if "++" in command]


def test_checks_keep_the_users_compiled_code():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    compiled(torch.ones(2))
    outcomes_of("dynamo.reset_code")
    compiled(torch.ones(2))
    assert len(graphs) == 1


def test_missing_module_fails_only_the_checks_that_use_it(monkeypatch):
    import torch.fx._lazy_graph_module

    monkeypatch.setitem(sys.modules, "torch.fx._lazy_graph_module", None)
    monkeypatch.delattr(torch.fx, "_lazy_graph_module")
    (lazy,), (other,) = outcomes_of("dynamo.lazy_graph"), outcomes_of("runtime.sequence_numbers")
    assert (lazy.status, other.status) == ("failed", "passed")
    assert "_lazy_graph_module" in lazy.reason


def test_changed_behaviour_fails_although_the_name_exists(monkeypatch):
    monkeypatch.setattr(torch._C._autograd, "_get_sequence_nr", lambda: -5)
    (outcome,) = outcomes_of("runtime.sequence_numbers")
    assert outcome.status == "failed" and "expected [-5, -4, -3]" in outcome.reason


def test_missing_patch_target_fails_unless_it_is_optional(monkeypatch):
    for target, status in ((patches.RUN_BACKWARD, "failed"), (patches.IS_IN_DISPATCH_MODE, "skipped")):
        with monkeypatch.context() as patch:
            patch.delattr(target.owner, target.name, raising=False)
            assert [outcome.status for outcome in outcomes_of(f"patches.{target}")] == [status]


def test_absent_packages_are_skipped_with_the_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "thunder", None)
    monkeypatch.setattr(torch.distributed, "is_available", lambda: False)
    assert {(o.status, o.reason) for o in outcomes_of("thunder.")} == {("skipped", "Thunder isn't installed")}
    distributed = outcomes_of("distributed.") + outcomes_of("patches.torch.distributed")
    assert {(o.status, "torch.distributed" in o.reason) for o in distributed} == {("skipped", True)}


def test_checks_that_compile_are_skipped_while_dynamo_is_disabled(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert {outcome.status for outcome in outcomes_of("dynamo.")} == {"passed", "skipped"}


def test_interrupt_is_not_reported_as_a_failed_assumption():
    def interrupted():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Assumption("name", "feature", interrupted).run()
    assert Assumption("name", "feature", lambda: expect(False, "why")).run().reason == "why"
