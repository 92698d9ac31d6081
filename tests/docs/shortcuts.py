"""Makes the examples cheap, in this process or in one that an example starts."""

import functools
import os

import torch

from workbench import demo
from workbench.backends import torch_backends
from workbench.measure import machine_limits, paired
from workbench.tuning import trial_host, tuner


def make_cheap(patch):
    patch(paired, "PATIENCE_S", 0.0)
    patch(paired, "_ENOUGH_ROUNDS", paired.FEWEST_ROUNDS)
    patch(tuner, "_LONGEST_CONFIRMATION_S", 0)
    if os.environ.get("WORKBENCH_TEST_INDUCTOR"):
        return
    patch(trial_host, "Worker", None)  # A worker would have none of these shortcuts.
    create = torch_backends.create
    patch(torch_backends, "create", lambda name: create("dynamo-eager" if name == "inductor" else name))
    patch(torch._TorchCompileInductorWrapper, "__call__", lambda _, gm, inputs: gm.forward)
    patch(demo, "SmallGPT", functools.partial(demo.SmallGPT, layers=1, width=8))
    patch(demo, "BATCH", 1)
    patch(machine_limits, "_BATCH_US", 1)
