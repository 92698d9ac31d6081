"""Chooses the ranks that get views of their own, and builds the overview that leads to them."""

from __future__ import annotations

from collections.abc import Mapping

from workbench.analysis.ranks import by_interest
from workbench.analysis.run import AnalyzedRun
from workbench.record.run import is_distributed, separate_ranks
from workbench.views import sheets
from workbench.views.pages import blocks
from workbench.views.pages.blocks import View
from workbench.views.pages.site import Site
from workbench.views.privacy import RedactedRun
from workbench.views.sheets.columns import Sheet

MOST_IN_A_TIMELINE = 16
_MOST_IN_A_REPORT = 4


def with_views(site: Site, whole: AnalyzedRun) -> list[int]:
    """A notebook has all ranks. A report has a few, and more of imported traces, whose views are small."""
    if site.is_live:
        return separate_ranks(whole)
    return sorted(by_interest(whole)[: _MOST_IN_A_REPORT if is_distributed(whole) else MOST_IN_A_TIMELINE])


def overview(whole: AnalyzedRun, sheet: Sheet, pages: Mapping[int, str], shown: int | None) -> View:
    """Adds a last column to `sheet`, which opens a rank's page or else has the flag that makes its report."""
    stored = separate_ranks(whole)
    left_out = [n for n in stored if n not in pages]

    def link(rank_id: int) -> dict[str, str]:
        if rank_id == shown:
            return {"text": "Shown here"}
        if rank_id in pages:
            return {"text": "Open", "label": f"Open rank {rank_id}", "address": pages[rank_id]}
        return {"text": f"--rank {rank_id}" if rank_id in stored else "Nothing stored"}

    table = {**blocks.table(sheet), "links": [link(row["rank_id"]) for row in sheet.records]}
    view = [blocks.heading("Ranks", sheets.ranks.about(whole)), table]
    if left_out:
        rank_id, is_private = left_out[0], isinstance(whole, RedactedRun)
        command = sheets.ranks.command("report", whole, rank_id, with_path=not is_private)
        flags = f"{' --no-source' if is_private else ''} -o rank-{rank_id}.html"
        text = (
            f"This report has the views of {len(pages)} of the {len(stored)} ranks. For another rank, put "
            "its number into this command"
        )
        text += ", and add --store if the run isn't in the default store:" if is_private else ":"
        view.append({"type": "command", "about": text, "text": command + flags})
    return view
