"""Ctrl-C, and other threads."""

import io
import logging
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import Spy, profile
from workbench.state.tensor_store import StoredBytes

_PACKAGE = wb.__path__[0]


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell starts a background job with the signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def training():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(3, 4)

    def step():
        model(x).sin().sum().backward()
        optimizer.step()

    def state():
        return repr([t.tolist() for t in model.state_dict().values()] + [p.grad for p in model.parameters()])

    return step, state


def torchs_globals():
    return (
        sys.stdout,
        signal.getsignal(signal.SIGINT),
        torch.autograd._engine_run_backward,
        torch._dynamo.eval_frame._callback_from_stance,
        torch.is_grad_enabled(),
        torch._C._len_torch_dispatch_stack(),
        len(nn.modules.module._global_forward_pre_hooks),
    )


@pytest.mark.parametrize(
    "function",
    [
        "first_forward",
        "note_changes",
        "_add_use",
        "capture_tables",
        "write_table",
        "run_subgraphs",
        "guard_all",
        "copy_into",
        "compile_standalone",
        "time_once",
        "restore_thoroughly",
    ],
)
def test_ctrl_c_anywhere_ends_with_an_interrupt_a_stored_run_and_the_state_back(function):
    step, state = training()
    before, pressed = (state(), torchs_globals()), []

    def press(frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_name == function and code.co_filename.startswith(_PACKAGE):
            sys.setprofile(None)
            pressed.append(function)
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(press)
    try:
        with pytest.raises(KeyboardInterrupt):
            profile(step, split="graph")
    finally:
        sys.setprofile(None)
    assert pressed
    assert (state(), torchs_globals()) == before
    assert wb.load(wb.runs().id[0]).meta["status"] in ("incomplete", "complete")


def test_an_interrupt_that_a_backend_swallows_still_ends_the_run():
    def swallowing(gm, examples):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            return gm

    with pytest.raises(KeyboardInterrupt):
        profile(torch.sin, torch.ones(2), backends={"swallowing": swallowing})


def test_a_second_ctrl_c_waits_until_the_state_is_back(monkeypatch):
    step, state = training()
    before, copy_into = state(), StoredBytes.copy_into

    def pressed_again(self, storage):
        signal.raise_signal(signal.SIGINT)
        copy_into(self, storage)

    monkeypatch.setattr(StoredBytes, "copy_into", pressed_again)
    with pytest.raises(KeyboardInterrupt):
        profile(lambda: (step(), signal.raise_signal(signal.SIGINT)))
    assert state() == before


def in_another_thread_while_profiling(work):
    """The thread is older than the run, and does its work while a backend compiles."""
    go = threading.Event()
    thread = threading.Thread(target=lambda: (go.wait(), work()))
    thread.start()

    def backend(gm, examples):
        go.set()
        thread.join()
        return Spy()(gm, examples)

    return profile(torch.sin, torch.ones(2), backends={"waiting": backend})


def test_a_second_thread_is_refused():
    errors = []

    def work():
        with pytest.raises(wb.WorkbenchError, match="is profiling already") as error:
            profile(torch.cos, torch.ones(2))
        errors.append(error)

    assert in_another_thread_while_profiling(work).totals.status.tolist() == ["ok"]
    assert errors


def test_another_threads_logs_and_output_arrive(capsys):
    logger, handler = logging.getLogger("a service"), logging.StreamHandler(sink := io.StringIO())
    logger.addHandler(handler)
    run = in_another_thread_while_profiling(lambda: (logger.error("the disk is full"), print("still alive")))
    logger.removeHandler(handler)
    assert (sink.getvalue(), capsys.readouterr().out) == ("the disk is full\n", "still alive\n")
    assert run.meta["status"] == "complete"
