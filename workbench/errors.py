"""The errors that the workbench raises, and helpers for their messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence

from workbench.units import ranks_named


class WorkbenchError(Exception):
    """Base of every error that the workbench raises."""


class OptionError(WorkbenchError, ValueError):
    """An option, backend or name that can't be used."""


class UnavailableError(WorkbenchError):
    """This machine lacks something that a backend needs. The message says what, and how to fix it."""


class NotApplicableError(WorkbenchError):
    """A variant is left out of a comparison, for the reason in the message."""


class OtherRankError(WorkbenchError):
    """Something can't be measured on this rank, because another rank failed or took a different path."""

    loss: RankLostError | None = None
    """The error to report if this one ends the run."""

    @classmethod
    def failed_on(cls, rank: int, cause: str | None) -> OtherRankError:
        error = cls(f"it failed on rank {rank}: {cause}")
        error.loss = RankLostError([rank], f"ended on {cause}")
        return error


class RankLostError(WorkbenchError):
    """A rank has died or left, which ends the run on all ranks."""

    def __init__(self, ranks: Sequence[int], why: str) -> None:
        super().__init__(ranks, why)
        self.ranks, self.why = list(ranks), why

    def __str__(self) -> str:
        return f"The run can't continue: {ranks_named(self.ranks)} {self.why.rstrip('.')}."


class DeviceLostError(WorkbenchError):
    """A kernel has failed in a way that ends the process's CUDA context."""

    def __init__(self, cause: str, activity: str | None = None) -> None:
        super().__init__(cause, activity)
        self.cause, self.activity = cause, activity

    def __str__(self) -> str:
        when = f" while the workbench was {self.activity}" if self.activity else ""
        return (
            f"The GPU failed{when} ({self.cause}). This process can no longer use the GPU or read the "
            "tensors "
            "on it. Restart the process, or the notebook's kernel."
        )


def unknown_name(kind: str, name: object, known: Iterable[str]) -> OptionError:
    """Builds the error for a name that isn't among `known`, and suggests the closest known name."""
    choices = list(dict.fromkeys(known))
    nearest = difflib.get_close_matches(str(name), choices, n=1, cutoff=0.4)
    message = f"Unknown {kind} {name!r}."
    if nearest:
        message += f" Did you mean {nearest[0]!r}?"
    if choices:
        message += f" Choose from: {', '.join(choices[:12])}{', ...' if len(choices) > 12 else '.'}"
    return OptionError(message)


def describe(error: BaseException, *, limit: int = 400) -> str:
    """Formats an exception as one line for a table: its type and the start of its message."""
    text = " ".join(str(error).strip().split("\n\n")[0].split())
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
