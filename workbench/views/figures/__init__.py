"""Each figure alone: a function from a run, a diff, a comparison or a plan to a plotly figure.

A point's `customdata` says what it stands for, which is how the workbench links its views.
"""

from workbench.views.figures.allocation import frontier, memory, memory_overlay, prediction
from workbench.views.figures.costs import backends, comparison
from workbench.views.figures.structure import graphs, roofline
from workbench.views.figures.traces import changes, operators, timeline

__all__ = [
    "backends",
    "changes",
    "comparison",
    "frontier",
    "graphs",
    "memory",
    "memory_overlay",
    "operators",
    "prediction",
    "roofline",
    "timeline",
]
