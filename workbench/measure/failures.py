"""Maps an exception from a backend to the status and error text of its rows."""

from __future__ import annotations

import torch

from workbench.compat.fx.graph_meta import is_about_dynamic_sizes
from workbench.compat.inductor.compilers import underlying_error
from workbench.errors import OtherRankError, RankLostError, UnavailableError, describe
from workbench.measure.whole_step import NotRunError
from workbench.record.schema import DYNAMIC_SIZES_ERROR, Status
from workbench.state import interrupts

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


def classify(error: BaseException) -> tuple[Status, str]:
    """The status that the error gives, and its text for the `error` column."""
    interrupts.check()
    error = underlying_error(error)
    if isinstance(interrupt := error.__cause__ or error.__context__, KeyboardInterrupt):
        raise interrupt  # Thunder's interpreter turns an interrupt into an error of its own
    if isinstance(error, RankLostError):
        raise error
    if isinstance(error, OtherRankError):
        return "skipped", str(error)
    if isinstance(error, UnavailableError):
        return "unavailable", str(error)
    if isinstance(error, NotRunError):
        return "failed", str(error)
    if isinstance(error, ImportError):
        return "unavailable", describe(error)
    if is_about_dynamic_sizes(error):
        return "failed", f"{DYNAMIC_SIZES_ERROR} ({describe(error)})."
    says_so = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    if says_so or isinstance(error, MemoryError | torch.OutOfMemoryError):
        return "oom", describe(error)
    return "failed", describe(error)
