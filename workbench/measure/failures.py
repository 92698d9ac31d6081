"""Maps an exception from a backend to the status and error text of its rows."""

from __future__ import annotations

import torch

from workbench.compat.fx.graph_meta import is_about_dynamic_sizes
from workbench.compat.inductor.compilers import underlying_error
from workbench.errors import NotApplicableError, OtherRankError, RankLostError, UnavailableError, describe
from workbench.measure.device_health import require_working_gpu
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
    require_working_gpu()
    if isinstance(error, OtherRankError | NotApplicableError):
        return "skipped", str(error)
    if isinstance(error, UnavailableError):
        return "unavailable", str(error)
    if isinstance(error, NotRunError):
        return "failed", str(error)
    if isinstance(error, ImportError):
        return "unavailable", describe(error)
    if is_about_dynamic_sizes(error):
        return "failed", f"{DYNAMIC_SIZES_ERROR} ({describe(error)})."
    return "oom" if is_out_of_memory(error) else "failed", describe(error)


def is_out_of_memory(error: BaseException) -> bool:
    error = underlying_error(error)
    says_so = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)
