"""Chooses the documents that a live widget is sent unasked, because a busy kernel answers no request."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from workbench.analysis.conclusions.variants.evidence import CANDIDATES_TAB, SWEEP_TAB, VARIANTS_TAB
from workbench.views.pages.site import Site

_TABS = ("Summary", "Backends", VARIANTS_TAB, CANDIDATES_TAB, SWEEP_TAB)


def first_documents(site: Site, page: str) -> dict[str, bytes]:
    """The page, its index, and its first tabs with what their menus show at first. The keys are addresses."""
    documents = {page: site.document(page)}
    outline = json.loads(documents[page])
    if index := outline.get("scope", {}).get("index"):
        documents[index] = site.document(index)
    pending = [address for title, address in outline["tabs"] if title in _TABS]
    while pending:
        address = pending.pop()
        documents[address] = site.document(address)
        pending += _first_choices(json.loads(documents[address]))
    return documents


def _first_choices(view: list[dict[str, Any]]) -> Iterator[str]:
    for block in (block for block in view if block["type"] == "choice"):
        selected = ",".join(str(control["selected"]) for control in block["controls"])
        if selected in block["targets"]:
            yield block["targets"][selected]
