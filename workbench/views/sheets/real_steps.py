"""The table of a watched job's real steps."""

from __future__ import annotations

import itertools

from workbench import units
from workbench.analysis.observed import typical_step
from workbench.analysis.run import AnalyzedRun
from workbench.record.schema import STEP_PHASES, records
from workbench.views.sheets.columns import Column, Row, Sheet, size, time
from workbench.views.step_groups import step_groups

_LETTERS = dict(zip(STEP_PHASES, "DFBOC·", strict=True))
_BAR_WIDTH = 30


def steps(run: AnalyzedRun, most: int, *, with_bars: bool = False) -> Sheet:
    """More than `most` steps are averaged in groups. `with_bars` draws the split in letters."""
    table = run.rank().observed
    if (typical := typical_step(records(table))) is None:
        return Sheet([], [], [])
    rows = step_groups(table, most)
    full_us = min(max(row["wall_us"] for row in rows), 2 * typical.wall_us) or 1

    def bar(row: Row) -> str:
        scale = _BAR_WIDTH / max(full_us, row["wall_us"])
        ends = [0, *(round(scale * us) for us in itertools.accumulate(row[f"{p}_us"] for p in STEP_PHASES))]
        letters = "".join(
            letter * (end - start)
            for letter, (start, end) in zip(_LETTERS.values(), itertools.pairwise(ends), strict=True)
        )
        return letters + ("»" if row["wall_us"] > full_us else "")

    columns = [
        Column("Real step", lambda row: row["title"] + ("*" if row["profiled"] else ""), False),
        time("Time", "wall_us"),
        *([Column("Split", bar, numeric=False)] if with_bars else []),
        *(time(phase.capitalize(), f"{phase}_us") for phase in STEP_PHASES if table[f"{phase}_us"].any()),
        size("Peak", "peak_bytes"),
        size("At end", "end_bytes"),
    ]
    return Sheet.of(columns, rows)


def legend(run: AnalyzedRun, most: int) -> str:
    """Explains the table of `steps`."""
    table, job = run.rank().observed, run.meta["job"]
    notes = [f"The job made {units.counted(job['steps'], 'step')}, and each ends at {job['step_end']}."]
    if len(table) > most:
        notes.append("A row for several steps has their mean times.")
    if table["profiled"].any():
        notes.append("* This ran under the profiler, which slows it down, so it doesn't count as typical.")
    return " ".join(notes)
