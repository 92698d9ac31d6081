"""The blocks that views are made of. `app/blocks.js` draws each by its `type`."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import plotly.graph_objects as go

from workbench import units
from workbench.views.click_targets import click_target
from workbench.views.figures import style
from workbench.views.pages.site import Site
from workbench.views.sheets.columns import Row, Sheet

Block = dict[str, Any]
View = list[Block]


def note(text: str) -> Block:
    return {"type": "note", "text": text}


def heading(text: str, about: str = "") -> Block:
    return {"type": "heading", "text": text, "about": about}


def chart(figure: go.Figure, label: str) -> Block:
    """A figure without data becomes a note that says why it is empty."""
    if not figure.data:
        return note(figure.layout.annotations[0].text)
    return {"type": "chart", "label": label, "figure": json.loads(figure.to_json())}


def table(sheet: Sheet, *, folded: bool = False) -> Block:
    def value(column: Any, row: Row) -> float | None:
        found = column.value and column.value(row)
        return found if found is not None and math.isfinite(found) else None

    columns = [
        {"title": c.title, "numeric": c.numeric, "sorts": not c.numeric or c.value is not None}
        for c in sheet.columns
    ]
    targets = [click_target(row, folded=folded) for row in sheet.records]
    return {
        "type": "table",
        "columns": columns,
        "rows": sheet.rows,
        "values": [[value(column, row) for column in sheet.columns] for row in sheet.records],
        "clickTargets": [found if found.keys() & {"subgraph", "file", "op"} else None for found in targets],
    }


def section(title: str, sheet: Sheet, about: str = "", *, otherwise: str = "", folded: bool = False) -> View:
    """A heading and a table. Without rows, the note `otherwise` replaces the table, or nothing is shown."""
    if sheet.rows:
        return [heading(title, about), table(sheet, folded=folded)]
    return [heading(title), note(otherwise)] if otherwise else []


def fold(title: str, blocks: View) -> Block:
    return {"type": "fold", "title": title, "blocks": blocks}


def folds(sheets: Mapping[str, Sheet]) -> View:
    return [fold(title, [table(sheet)]) for title, sheet in sheets.items() if sheet.rows]


def findings(rows: Sequence[Row], shown: int) -> View:
    def block(part: Sequence[Row]) -> Block:
        texts = [{key: row[key] for key in ("severity", "message", "fix", "place", "cost")} for row in part]
        return {
            "type": "findings",
            "rows": texts,
            "clickTargets": [click_target(row) if row["file"] else None for row in part],
        }

    rest = rows[shown:]
    view = [block(rows[:shown])] if rows else []
    if rest:
        view.append(fold(units.counted(len(rest), "more finding"), [block(rest)]))
    return view


def control(label: str, options: Iterable[str], selected: int = 0) -> dict[str, Any]:
    return {"label": label, "options": list(options), "selected": selected}


def choice(
    site: Site,
    controls: Sequence[Mapping[str, Any]],
    offered: Iterable[tuple[int, ...]],
    make: Callable[..., View],
    otherwise: str = "",
) -> Block:
    """Menus that switch a view. `make` gets the index chosen in each menu, for combinations in `offered`."""
    targets = {",".join(map(str, at)): site.link(lambda at=at: make(*at)) for at in offered}  # type: ignore[misc]
    return {"type": "choice", "controls": controls, "targets": targets, "otherwise": otherwise}


def one_of(site: Site, label: str, options: Sequence[str], make: Callable[[int], View]) -> View:
    if len(options) == 1:
        return make(0)
    return [choice(site, [control(label, options)], [(n,) for n in range(len(options))], make)]


def page(title: str, about: str, tabs: Mapping[str, str], backends: Iterable[str], **more: Any) -> Block:
    """`tabs` maps each tab's title to the address of its view."""
    colours = list(style.colours(backends).items())
    return {"title": title, "about": about, "tabs": list(tabs.items()), "colours": colours, **more}
