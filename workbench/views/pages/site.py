"""Documents by address, each made when it is first asked for.

A document names others by their address. The widget asks the kernel for each as the user gets to it, and
the report holds them all. So the two have the same views, and a notebook stores none of them.
"""

from __future__ import annotations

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
        """Whether documents cost nothing until they are asked for, so that more can be offered."""
        self.exportables: dict[str, Exportable] = {}
        """By the address of a page, what a report of it would be made from."""
        self._makers: dict[str, Callable[[], Any]] = {}

    def link(self, make: Callable[[], Any], *name: object) -> str:
        """The address of what `make` returns. Links of one `name` share a document."""
        address = "/".join(map(str, name)) if name else str(len(self._makers))
        self._makers.setdefault(address, make)
        return address

    def page(self, make: Callable[[], Any], exportable: Exportable) -> str:
        address = self.link(make)
        self.exportables[address] = exportable
        return address

    def document(self, address: str) -> bytes:
        return encoded(self._makers[address]())

    def everything(self) -> Iterator[tuple[str, bytes]]:
        done = 0
        while pending := list(self._makers)[done:]:
            done += len(pending)
            yield from ((address, self.document(address)) for address in pending)


def encoded(document: Any) -> bytes:
    text = json.dumps(document, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace")  # which is JSON's own escape for half a character


def distinct(table: pd.DataFrame, columns: list[str]) -> tuple[Any, list[dict[str, Any]]]:
    """For a document that holds each combination of these columns once: every row's number, and the list."""
    numbers = table.groupby(columns, dropna=False, sort=False).ngroup().to_numpy()
    return numbers, records(table[columns].iloc[np.unique(numbers, return_index=True)[1]])
