"""Reads an estimate's `device=`, and words what the estimate assumes about that device."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from workbench.compat.fake_cuda.attention_choice import Capability
from workbench.compat.fake_cuda.notices import Notice
from workbench.compat.runtime.frames import Place
from workbench.errors import OptionError, WorkbenchError, describe, unknown_name
from workbench.record.memory_history import History
from workbench.record.schema import Finding

DeviceChoice = str | torch.device | None
_LACKS_CUDA = re.compile(
    "compiled with(out)? CUDA|ATen_cuda|dummy base class|requires CUDA|(NVIDIA|CUDA) driver|No CUDA GPUs"
)
_BLOCK_BYTES = 512
"""CUDA's caching allocator rounds each request up to a multiple of this."""


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    name: str
    capability: Capability

    @classmethod
    def at(cls, device: torch.device) -> Gpu:
        """Describes this machine's GPU, or an A100 if there is none at that index."""
        if torch.version.cuda and device.index < torch.cuda.device_count() and torch.cuda.is_available():
            return cls(device, torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device))
        return cls(device, "NVIDIA A100, assumed", (8, 0))

    def finding(self) -> Finding:
        major, minor = self.capability
        message = (
            f"The estimate is for {self.device} ({self.name}), with the kernels that torch picks at compute "
            f"capability {major}.{minor}. It counts what max_memory_allocated does, except the workspaces of "
            "cuBLAS and of cuDNN's convolutions."
        )
        fix = "Leave room for those, for the CUDA context, and for memory that is reserved but not allocated."
        return Finding("device-assumed", "info", message, fix)


CPU_ASSUMED = Finding(
    "device-assumed",
    "warning",
    "Meta tensors have no device, so the estimate assumes the CPU. A GPU runs other kernels, and its peak "
    "may be many times smaller, as for attention with dropout.",
    'Pass device="cuda" to estimate for a GPU, which works on any machine, or device="cpu".',
)


def resolve(choice: DeviceChoice) -> torch.device | None:
    """Returns the CPU, a CUDA device with its index, or None for the device that the tensors are on."""
    if choice is None:
        return None
    if not isinstance(choice, str | torch.device):
        raise OptionError(f'device must be a name such as "cuda:0" or a torch.device, not {choice!r}.')
    try:
        device = torch.device(choice)
    except RuntimeError:
        raise unknown_name("device", choice, ("cpu", "cuda", "cuda:0")) from None
    if device.type not in ("cpu", "cuda"):
        raise OptionError(
            f'An estimate has no model of the device {device.type!r}. Pass "cpu" or "cuda", or leave device '
            "out to use the device that the tensors are on."
        )
    return torch.device("cpu") if device.type == "cpu" else torch.device("cuda", device.index or 0)


@contextlib.contextmanager
def explaining_missing_cuda() -> Iterator[None]:
    try:
        yield
    except (AssertionError, RuntimeError) as error:
        if isinstance(error, WorkbenchError) or not _LACKS_CUDA.search(str(error)):
            raise
        raise WorkbenchError(
            f"The step calls CUDA itself, and this machine has no GPU ({describe(error, limit=120)}). An "
            "estimate models CUDA's tensors and operators, but not its streams, events or generators. Leave "
            "that call out, or estimate on a machine with a GPU."
        ) from error


def in_whole_blocks(history: History) -> History:
    blocks = [
        dataclasses.replace(block, size_bytes=math.ceil(block.size_bytes / _BLOCK_BYTES) * _BLOCK_BYTES)
        for block in history.blocks
    ]
    return dataclasses.replace(history, blocks=blocks)


_INSIDE = "Create the autocast region inside the function that you estimate, where its arguments are known."
_NOTICES = {
    Notice.MATH_ATTENTION: Finding(
        "math-attention",
        "warning",
        "On this GPU, attention runs unfused here, and holds all its scores in memory: {}.",
        "Change the call so that a fused kernel takes it. An H100 tries cuDNN's first, which takes a mask "
        "with grouped queries; sdpa_kernel(SDPBackend.CUDNN_ATTENTION) estimates that.",
    ),
    Notice.MIXED_DEVICES: Finding(
        "device-mixed",
        "warning",
        "This line combines a CPU tensor with GPU tensors, which CUDA refuses. The estimate counts that "
        "tensor on the GPU, but not the CPU tensors that it was computed from.",
        'Create it with device=x.device or device="cuda".',
    ),
    Notice.OTHER_GPU: Finding(
        "device-mixed",
        "warning",
        "This line names {}, but an estimate has one GPU, and counts every GPU's tensors on it.",
        "Pass that GPU as device=, or estimate each GPU's part of the model by itself.",
    ),
    Notice.AUTOCAST_ASSUMED_ON: Finding(
        "autocast-assumed",
        "warning",
        "torch disabled an autocast region because this machine has no CUDA. The estimate assumes that it "
        "is on, with {}, which is wrong if you passed enabled=False.",
        _INSIDE,
    ),
    Notice.AUTOCAST_ASSUMED_OFF: Finding(
        "autocast-assumed",
        "warning",
        "An autocast region was created before the estimate, and is disabled, as all of CUDA's are on this "
        "machine. The estimate leaves it off, which is wrong unless you passed enabled=False.",
        _INSIDE,
    ),
    Notice.CPU_AUTOCAST: Finding(
        "autocast-assumed", "info", "The estimate treats autocast for the CPU as autocast for CUDA."
    ),
}


def finding_for(notice: Notice, detail: str, place: Place) -> Finding:
    template = _NOTICES[notice]
    message = template.message.format(detail)
    return Finding(template.code, template.severity, message, template.fix, place.file, place.line)
