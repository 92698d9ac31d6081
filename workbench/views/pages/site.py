"""A `Site` holds the JSON documents of the views by address, and builds each when it is requested.

Documents refer to each other by address. The widget requests each one from the kernel when the user opens it,
while the report embeds them all. So both have the same views, and a notebook stores none of them.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.record.schema import records
from workbench.views.subjects import Subject


@dataclass(frozen=True)
class Exportable:
    subject: Subject
    plan: Any = None


class Site:
    def __init__(self, *, is_live: bool) -> None:
        self.is_live = is_live
        """True in the widget, where a document costs nothing until it is opened, so more are offered."""
        self.exportables: dict[str, Exportable] = {}
        """Maps the address of a page to what a report of that page is made from."""
        self._makers: dict[str, Callable[[], Any]] = {}

    def link(self, make: Callable[[], Any], *name: object) -> str:
        """Registers `make`, and returns its document's address. Links with the same `name` share it."""
        address = "/".join(map(str, name)) if name else str(len(self._makers))
        self._makers.setdefault(address, make)
        return address

    def page(self, make: Callable[[], Any], exportable: Exportable) -> str:
        address = self.link(make)
        self.exportables[address] = exportable
        return address

    def document(self, address: str) -> bytes:
        return encoded(self._makers[address]())

    def all_documents(self) -> Iterator[tuple[str, bytes]]:
        """Builds each document once, and uses up the site.

        What a document links to comes right after it, so the tables of one rank are freed before the next.
        """
        pending, known = list(reversed(self._makers)), len(self._makers)
        while pending:
            address = pending.pop()
            yield address, self.document(address)
            self._makers[address] = dict
            pending += itertools.islice(reversed(self._makers), len(self._makers) - known)
            known = len(self._makers)


def encoded(document: Any) -> bytes:
    text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # This gives JSON's own escape for a lone surrogate.


def distinct(table: pd.DataFrame, columns: list[str]) -> tuple[Any, list[dict[str, Any]]]:
    """Returns each row's index into the distinct combinations of `columns`, and those combinations.

    A document can then store each combination once.
    """
    numbers = table.groupby(columns, dropna=False, sort=False).ngroup().to_numpy()
    return numbers, records(table[columns].iloc[np.unique(numbers, return_index=True)[1]])
