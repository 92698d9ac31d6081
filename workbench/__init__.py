"""What did ``torch.compile`` do to my model, and what does each subgraph cost under each backend?

The public names load on first use, so importing the package costs nothing and needs no torch.
"""

from __future__ import annotations

import importlib
import random
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.api.backends import load_thunder, mixed_backend
    from workbench.api.benchmarking import benchmark, variant
    from workbench.api.diffs import compare, diff
    from workbench.api.estimate import estimate
    from workbench.api.importing import import_compile_log, import_snapshot, import_trace
    from workbench.api.max_batch import max_batch
    from workbench.api.planning import plan_checkpoints
    from workbench.api.profiling import capture, profile
    from workbench.api.run import Run
    from workbench.api.store import load, runs
    from workbench.api.tuning import tune
    from workbench.errors import WorkbenchError
    from workbench.views import figures
    from workbench.views.browser import browse

__all__ = [
    "Run",
    "WorkbenchError",
    "benchmark",
    "browse",
    "capture",
    "compare",
    "diff",
    "estimate",
    "figures",
    "import_compile_log",
    "import_snapshot",
    "import_trace",
    "load",
    "load_thunder",
    "max_batch",
    "mixed_backend",
    "plan_checkpoints",
    "profile",
    "runs",
    "tune",
    "variant",
]

_HOMES = {
    "Run": "workbench.api.run",
    "WorkbenchError": "workbench.errors",
    "benchmark": "workbench.api.benchmarking",
    "browse": "workbench.views.browser",
    "capture": "workbench.api.profiling",
    "compare": "workbench.api.diffs",
    "diff": "workbench.api.diffs",
    "estimate": "workbench.api.estimate",
    "import_compile_log": "workbench.api.importing",
    "import_snapshot": "workbench.api.importing",
    "import_trace": "workbench.api.importing",
    "load": "workbench.api.store",
    "load_thunder": "workbench.api.backends",
    "max_batch": "workbench.api.max_batch",
    "mixed_backend": "workbench.api.backends",
    "plan_checkpoints": "workbench.api.planning",
    "profile": "workbench.api.profiling",
    "runs": "workbench.api.store",
    "tune": "workbench.api.tuning",
    "variant": "workbench.api.benchmarking",
}


def _imported(module: str) -> Any:
    """Some of torch's dependencies draw from Python's generator when they are imported."""
    state = random.getstate()
    try:
        return importlib.import_module(module)
    finally:
        random.setstate(state)


def __getattr__(name: str) -> Any:
    if name == "figures":
        return _imported("workbench.views.figures")
    if name in _HOMES:
        return getattr(_imported(_HOMES[name]), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Called by ``%load_ext workbench``."""
    _imported("workbench.commands.magics").register(shell)
