"""Words the results of one comparison, for showing them as soon as they exist."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from workbench import units


def verdict_lines(title: str, rows: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """`rows` have the columns of `timings`. The first backend is the baseline."""
    for row in rows:
        base = next(other for other in rows if other["phase"] == row["phase"])
        where = title if row["phase"] == "step" else f"{title}, {row['phase']}"
        if row["status"] != "ok":
            yield f"{where}: {row['backend']} has status {row['status']}: {row['error']}"
        elif row.get("verdict") not in (None, "baseline"):
            ratio = units.ratio(row["ratio"], row["ratio_low"], row["ratio_high"])
            times = f"{units.duration(row['median_us'])} against {units.duration(base['median_us'])}"
            verdict = f"{row['backend']} is {_WORDS[row['verdict']]} {base['backend']}"
            yield f"{where}: {verdict}, {times}, ratio {ratio}"
        elif row.get("verdict") is None or all(other["backend"] == row["backend"] for other in rows):
            yield f"{where}: {row['backend']} takes {units.duration(row['median_us'])}"


_WORDS = {
    "faster": "faster than",
    "slower": "slower than",
    "same": "as fast as",
    "unclear": "not clearly different from",
}
