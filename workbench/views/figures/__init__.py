"""The charts. Each is a function that takes a run, diff, comparison or plan and returns a plotly figure.

A point's `customdata` holds its click target, which the workbench uses to link its views.
"""

from workbench.views.figures.allocation import frontier, memory, memory_overlay, prediction
from workbench.views.figures.costs import backends, comparison
from workbench.views.figures.real_steps import observed
from workbench.views.figures.structure import graphs, roofline
from workbench.views.figures.sweeps import sweep
from workbench.views.figures.traces import changes, operators, timeline
from workbench.views.figures.variants import candidates

__all__ = [
    "backends",
    "candidates",
    "changes",
    "comparison",
    "frontier",
    "graphs",
    "memory",
    "memory_overlay",
    "observed",
    "operators",
    "prediction",
    "roofline",
    "sweep",
    "timeline",
]
