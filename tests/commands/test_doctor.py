import re
import subprocess
import sys

import pytest
import torch

from workbench import cli
from workbench.commands import backend_trials
from workbench.compat import assumptions

WITHOUT_A_PRIVATE_CLASS = """
import sys, torch._dynamo.guards
from workbench import cli
from workbench.compat import assumptions

del torch._dynamo.guards.DeletedGuardManagerWrapper
some = [each for each in assumptions.load() if each.name.startswith(("dynamo.cache", "runtime.sequence"))]
assumptions.load = lambda: some
cli.main()
"""


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command with three of the assumptions, since tests/compat runs them all."""
    wanted = ("runtime.sequence_numbers", "runtime.version_counter", "thunder.checkpoints")
    some = [assumption for assumption in assumptions.load() if assumption.name.startswith(wanted)]
    monkeypatch.setattr(assumptions, "load", lambda: some)
    monkeypatch.setitem(sys.modules, "thunder", None)

    def call(*words, code=0):
        monkeypatch.setattr(sys, "argv", ["workbench", "doctor", *words])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        out, err = capsys.readouterr()
        assert exit.value.code == code, out + err
        return out + err

    return call


def crash(*args):
    raise RuntimeError("torch has changed")


def test_says_how_many_passed_and_what_was_skipped(doctor):
    text = doctor("--backends", "eager")
    assert "Assumptions about private API: 2 passed, 1 skipped." in text
    assert "Skipped, because Thunder isn't installed: thunder.checkpoints_can_be_converted" in text
    assert re.search(r"eager +ok", text) and "Failed" not in text


def test_broken_private_api_is_named_with_its_feature_and_keeps_the_exit_status(doctor, monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_unsafe_set_version_counter")
    text = doctor("--backends", "eager", code=0)
    assert "1 passed, 1 failed, 1 skipped." in text
    assert "Failed: runtime.version_counter_can_be_rewound" in text
    assert "Feature lost: restoring your tensors after a run" in text
    assert re.search("Reason: AttributeError.*_unsafe_set_version_counter", text)


@pytest.mark.parametrize(("words", "code"), [((), 0), (("--backends", "eager"), 1)])
def test_crash_of_the_backend_trials_fails_only_with_backends(doctor, monkeypatch, words, code):
    monkeypatch.setattr(backend_trials, "try_backends", crash)
    text = doctor(*words, code=code)
    assert "2 passed" in text and "The backends couldn't be tried: RuntimeError: torch has changed" in text


def test_backends_are_tried_even_if_the_assumptions_cannot_be_loaded(doctor, monkeypatch):
    monkeypatch.setattr(assumptions, "load", crash)
    text = doctor("--backends", "eager")
    assert "couldn't be checked: RuntimeError: torch has changed" in text and re.search(r"eager +ok", text)


def test_unknown_backend_is_bad_input(doctor):
    assert "Did you mean 'eager'?" in doctor("--backends", "eagre", code=2)


@pytest.mark.slow
def test_failed_assumption_is_printed_when_the_workbench_cannot_be_imported():
    command = [sys.executable, "-c", WITHOUT_A_PRIVATE_CLASS, "doctor"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "Failed: dynamo.cache_entry_can_be_invalidated" in done.stdout
    assert "Feature lost: leaving your own compiled code and recompile limits as they were" in done.stdout
    assert "The backends couldn't be tried: ImportError" in done.stdout
