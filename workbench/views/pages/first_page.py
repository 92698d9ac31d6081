"""Chooses the page that opens first for a run, a diff or a comparison."""

from __future__ import annotations

from workbench.analysis.comparison import ComparisonTable
from workbench.analysis.diff import DiffTables
from workbench.errors import OptionError
from workbench.views.pages.comparison import comparison_page
from workbench.views.pages.diff import diff_page
from workbench.views.pages.run import run_page
from workbench.views.pages.site import Site
from workbench.views.subjects import Subject


def first_page(site: Site, subject: Subject, plan: object = None) -> str:
    if plan is not None and not hasattr(plan, "frontier"):
        raise OptionError(f"plan must be a result of wb.plan_checkpoints, not {type(plan).__name__}.")
    if isinstance(subject, DiffTables):
        return diff_page(site, subject)
    if isinstance(subject, ComparisonTable):
        return comparison_page(site, subject)
    return run_page(site, subject, plan)
