"""A run as the output of a notebook cell."""

from __future__ import annotations

import json

from IPython.display import display

from workbench.record.run import Run
from workbench.views import figures, report, terminal


def display_run(run: Run) -> None:
    """Two plain outputs, not a widget, so that a saved notebook shows them without a kernel."""
    display({"text/html": report.summary_html(run), "text/plain": terminal.summary_text(run)}, raw=True)
    run = run.rank()
    compares = len(run.meta["backends"]) > 1 and not run.graphs.empty
    if compares or len(run.memory):
        figure = figures.backends(run) if compares else figures.memory(run)
        # As plotly's own type, which the front end draws with the one copy of plotly.js that it has.
        chart = {**json.loads(figure.to_json()), "config": report.PLOT_CONFIG}
        display({"application/vnd.plotly.v1+json": chart}, raw=True)
