"""Graph breaks, recompiles and compile times as text, ready to read."""

from __future__ import annotations

from collections.abc import Callable

import pandas as pd

from workbench.record.run import Run
from workbench.record.schema import records
from workbench.views.sheets import PLACE, Sheet, count, words


def sections(run: Run) -> dict[str, Sheet]:
    return {"Graph breaks": breaks(run)}


def hide_source(run: Run, hidden: Callable[[pd.DataFrame], pd.DataFrame]) -> None:
    run.breaks = hidden(run.breaks)


def breaks(run: Run) -> Sheet:
    columns = [PLACE, words("Code", "code"), words("Reason", "reason"), words("Explanation", "detail")]
    return Sheet.of([*columns, count("Hits", "hits")], records(run.breaks))
