"""Describes the machine and the software that a run was measured on."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

_GPU_FIELDS = {
    "driver": "driver_version",
    "sm_clock_mhz": "clocks.sm",
    "max_sm_clock_mhz": "clocks.max.sm",
    "memory_clock_mhz": "clocks.mem",
    "power_limit_w": "power.limit",
}


def describe_machine(device: torch.device) -> dict[str, Any]:
    gpu = {"gpu": describe_gpu(device)} if device.type == "cuda" else {}
    return {**describe_device(device), **describe_software(uses_gpu=bool(gpu)), **gpu}


def describe_software(*, uses_gpu: bool = False) -> dict[str, Any]:
    versions: dict[str, Any] = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "workbench": _version_of("dynamo-workbench"),
    }
    if uses_gpu:
        triton = importlib.import_module("triton") if importlib.util.find_spec("triton") else None
        versions.update(triton=triton and triton.__version__, cudnn=torch.backends.cudnn.version())
    return {
        "versions": versions,
        "platform": f"{platform.system()} {platform.machine()}",
        "threads": torch.get_num_threads(),
        # The working directory's repository is assumed to hold the model.
        "git_commit": _output_of("git", "rev-parse", "HEAD"),
    }


def describe_device(device: torch.device) -> dict[str, str]:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else _processor_name()
    return {"device": str(device), "device_name": name if device.type in ("cpu", "cuda") else device.type}


def describe_gpu(device: torch.device) -> dict[str, Any]:
    """Asks nvidia-smi for the driver, the present clocks and the power limit. What it doesn't say is None."""
    # nvidia-smi numbers the GPUs differently, and ignores CUDA_VISIBLE_DEVICES.
    gpu = f"--id=GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = f"--query-gpu={','.join(_GPU_FIELDS.values())}"
    values = (_output_of("nvidia-smi", gpu, query, "--format=csv,noheader,nounits") or "").split(", ")
    found: dict[str, Any] = dict.fromkeys(_GPU_FIELDS)
    for name, value in zip(_GPU_FIELDS, values, strict=False):
        if value[:1].isdigit():
            found[name] = value if name == "driver" else float(value)
    return found


def _version_of(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _processor_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _output_of(*command: str) -> str | None:
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=5)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return answer.stdout.strip() if answer.returncode == 0 else None
