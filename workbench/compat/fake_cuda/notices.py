"""Names the moments at which an estimate for a GPU has something to tell the user."""

from __future__ import annotations

import enum
from typing import Protocol


class Notice(enum.Enum):
    MATH_ATTENTION = enum.auto()
    """No fused kernel takes an attention call. The detail says why."""
    MIXED_DEVICES = enum.auto()
    """An operator got a CPU tensor together with GPU tensors."""
    OTHER_GPU = enum.auto()
    """The code names a second GPU. The detail is its name."""
    AUTOCAST_ASSUMED_ON = enum.auto()
    """torch has disabled an autocast that the user probably wanted. The detail is its dtype."""
    AUTOCAST_ASSUMED_OFF = enum.auto()
    CPU_AUTOCAST = enum.auto()


class Notify(Protocol):
    def __call__(self, notice: Notice, detail: str = "") -> None: ...
