"""Finds out whether this Python and this machine can run the checks. It installs nothing."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
from importlib.util import find_spec

# The checks need less than the whole package does: no notebook, widget or TensorBoard.
_PACKAGES = ("jinja2", "msgspec", "numpy", "pandas", "pyarrow", "pytest", "rich", "typer")
_OLDEST_TORCH = (2, 11)
# This runs in a process of its own, so that the runner holds no CUDA context.
_DESCRIBE = """
import json, platform, sys, torch
has_gpu = sys.argv[1] == "cuda" and torch.cuda.is_available()
print(json.dumps({
    "python": platform.python_version(),
    "torch": torch.__version__,
    "cuda": torch.version.cuda,
    "gpu": torch.cuda.get_device_name(0) if has_gpu else None,
}))
"""
_HOW_TO_CHOOSE = "Name a Python that has one: make gpu-check PYTHON=/path/to/python"


class UnsuitableError(Exception):
    """The message says what is missing, and what to do about it."""


def describe(device_type: str, limit_s: float) -> dict[str, str | None]:
    """Returns the versions and the GPU's name, or raises if the checks can't run on this type of device."""
    if find_spec("torch") is None:
        raise UnsuitableError(f"{sys.executable} has no torch. {_HOW_TO_CHOOSE}")
    found = _ask_torch(device_type, limit_s)
    version = str(found["torch"])
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise UnsuitableError(
            f"The checks need a torch of {oldest} or newer, not {version}. {_HOW_TO_CHOOSE}"
        )
    if device_type == "cuda" and found["gpu"] is None:
        why = "sees no GPU" if found["cuda"] else f"is no CUDA build. {_HOW_TO_CHOOSE}"
        raise UnsuitableError(
            f"Torch {version} of {sys.executable} {why}\nWithout a GPU, run: make gpu-check DEVICE=cpu"
        )
    if device_type == "cuda" and find_spec("triton") is None:
        raise UnsuitableError(f"The checks need a torch that came with Triton. {_HOW_TO_CHOOSE}")
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        command = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise UnsuitableError(
            f"Some packages are missing. This installs them, and leaves torch alone:\n{command}"
        )
    return found


def _ask_torch(device_type: str, limit_s: float) -> dict[str, str | None]:
    command = [sys.executable, "-c", _DESCRIBE, device_type]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=limit_s, check=False)
    except subprocess.TimeoutExpired:
        raise UnsuitableError(
            f"Torch didn't start within {limit_s:g} s. TIME_FACTOR=3 allows more."
        ) from None
    if done.returncode != 0:
        raise UnsuitableError(f"Torch doesn't start in {sys.executable}:\n{done.stderr.strip()}")
    found: dict[str, str | None] = json.loads(done.stdout.splitlines()[-1])
    return found
