"""The rows of a run with variants, grouped by the points of its sweep."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench import units
from workbench.record.run import StoredRun
from workbench.record.schema import CHECKS, records

if TYPE_CHECKING:
    import pandas as pd

Row = Mapping[str, Any]
_LONGEST_LABEL = 80


@dataclass(frozen=True)
class Point:
    values: Mapping[str, Any]
    """The value of each swept name."""
    rows: Mapping[str, Row]
    """Each variant's row, without the swept columns."""


class VariantResults:
    """`totals` maps each label to its row. A run without a sweep has no `points`."""

    def __init__(self, totals: pd.DataFrame, sweep: pd.DataFrame, meta: Mapping[str, Any]) -> None:
        self.labels: list[str] = meta["backends"]
        self.baseline = self.labels[0]
        self.benchmark: Row = meta["benchmark"]
        self.tune: Row = meta.get("tune") or {}
        self.names: list[str] = self.benchmark["sweep"]
        self.totals: dict[str, Row] = {row["backend"]: row for row in records(totals)}
        by_values: dict[tuple[Any, ...], dict[str, Row]] = {}
        for row in records(sweep):
            values = tuple(row.pop(name) for name in self.names)
            by_values.setdefault(values, {})[row["backend"]] = row
        self.points = [Point(dict(zip(self.names, at, strict=True)), rows) for at, rows in by_values.items()]

    @classmethod
    def of(cls, run: StoredRun) -> VariantResults:
        return cls(run.totals, run.sweep, run.meta)

    @property
    def winner(self) -> Row | None:
        """The row that `tune` chose, which needn't have the lowest ratio."""
        return self.totals.get(self.tune["winner"]) if self.tune else None

    @property
    def finalists(self) -> list[str]:
        """Of a tuned run: the baseline, default torch.compile and the winner."""
        labels = (self.baseline, self.tune["default"], self.tune["winner"])
        return [label for label in dict.fromkeys(labels) if label in self.totals]

    @property
    def metric_name(self) -> str:
        name = self.benchmark["metric"]
        return units.shortened(name, _LONGEST_LABEL) if name else "metric"

    @property
    def items(self) -> str | None:
        """The product of swept names that `items_per_s` counts, unless the user gave the count."""
        return None if (items := self.benchmark["items"]) == "items" else items

    def rows_of(self, label: str, status: str = "ok") -> list[Row]:
        """The variant's rows with this status, at all points."""
        groups = [point.rows for point in self.points] or [self.totals]
        return [rows[label] for rows in groups if label in rows and rows[label]["status"] == status]

    def points_where(self, label: str, status: str) -> list[Point]:
        return [each for each in self.points if label in each.rows and each.rows[label]["status"] == status]

    @property
    def wrong(self) -> list[str]:
        """A wrong result at one point counts against a variant at all of them."""
        return [label for label in self.labels if self.rows_of(label, "mismatch")]

    def weakest_check(self, label: str) -> str:
        """Where the baseline didn't run there is nothing to check against, and no verdict to doubt."""
        rows = self.rows_of(label)
        checks = (row["check"] or "unchecked" for row in [r for r in rows if r["ratio"] is not None] or rows)
        return min(checks, key=CHECKS.index, default="unchecked")

    def values_of(self, name: str) -> list[Any]:
        """Numbers come in rising order, and other values in the order of the sweep."""
        values = list(dict.fromkeys(point.values[name] for point in self.points))
        return sorted(values) if self.is_numeric(name) else values

    def is_numeric(self, name: str) -> bool:
        return all(
            type(value := point.values[name]) in (int, float) and math.isfinite(value)
            for point in self.points
        )

    def called(self, label: str) -> str:
        """The variant's name within a sentence."""
        if self.tune and label == self.baseline:
            return "the code as it stands"
        if self.tune and label == self.tune["default"]:
            return "default torch.compile"
        return units.shortened(label, _LONGEST_LABEL)
