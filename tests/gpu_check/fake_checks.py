"""Checks that end in each way that the runner must handle."""

import os
import signal
import subprocess
import sys
import time

from gpu_check import rows


def passes(device):
    yield rows.equal("the device", "cpu", device.type)
    yield rows.needs_cuda("a kernel")
    yield rows.timed(rows.near("a time", 100, 900, 0.1, str), device.type)


def fails(device):
    yield rows.at_most("a size", 1, 2, str)


def raises(device):
    yield rows.equal("before", 1, 1)
    raise ValueError("no good\nand a second line")


def is_killed(device):
    yield rows.equal("before", 1, 1)
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)


def exits_quietly(device):
    yield rows.equal("before", 1, 1)
    sys.exit(0)


def gives_nothing(device):
    return []


def hangs(device):
    """It and its child hold the pipe open for as long as either lives."""
    pipe = os.open(os.environ["PIPE"], os.O_WRONLY)
    subprocess.Popen(["sleep", "600"], stdout=pipe)
    yield rows.equal("before", 1, 1)
    os.write(pipe, b"started")
    time.sleep(600)


def shows_its_store(device):
    yield rows.holds("the store", "any", os.environ["WORKBENCH_STORE"], True)
