"""What did ``torch.compile`` do to my model, and what does each piece cost under each backend?

The public names load on first use, so importing the package costs nothing and needs no torch.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.api import capture, estimate, load_thunder, mixed_backend, plan_checkpoints, profile
    from workbench.diffing import compare, diff
    from workbench.errors import WorkbenchError
    from workbench.importers.snapshot import import_snapshot
    from workbench.importers.trace_run import import_trace
    from workbench.record.run import Run
    from workbench.record.store import load, runs
    from workbench.views import figures
    from workbench.views.browser import browse

__all__ = [
    "Run",
    "WorkbenchError",
    "browse",
    "capture",
    "compare",
    "diff",
    "estimate",
    "figures",
    "import_snapshot",
    "import_trace",
    "load",
    "load_thunder",
    "mixed_backend",
    "plan_checkpoints",
    "profile",
    "runs",
]

_HOMES = {
    "Run": "workbench.record.run",
    "WorkbenchError": "workbench.errors",
    "browse": "workbench.views.browser",
    "capture": "workbench.api",
    "compare": "workbench.diffing",
    "diff": "workbench.diffing",
    "estimate": "workbench.api",
    "import_snapshot": "workbench.importers.snapshot",
    "import_trace": "workbench.importers.trace_run",
    "load": "workbench.record.store",
    "load_thunder": "workbench.api",
    "mixed_backend": "workbench.api",
    "plan_checkpoints": "workbench.api",
    "profile": "workbench.api",
    "runs": "workbench.record.store",
}


def __getattr__(name: str) -> Any:
    if name == "figures":
        return importlib.import_module("workbench.views.figures")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)


def load_ipython_extension(shell: Any) -> None:
    """Called by ``%load_ext workbench``."""
    importlib.import_module("workbench.magics").register(shell)
