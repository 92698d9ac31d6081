"""The first page of whatever is shown."""

from __future__ import annotations

from workbench.analysis.comparison import ComparisonTable
from workbench.analysis.diff import DiffTables
from workbench.errors import OptionError
from workbench.views.pages.diff import diff_page
from workbench.views.pages.run import run_page
from workbench.views.pages.several import comparison_page
from workbench.views.pages.site import Site
from workbench.views.subjects import Subject


def front_page(site: Site, subject: Subject, plan: object = None) -> str:
    if plan is not None and not hasattr(plan, "frontier"):
        raise OptionError(f"plan must come from wb.plan_checkpoints, not be {type(plan).__name__}.")
    if isinstance(subject, DiffTables):
        return diff_page(site, subject)
    if isinstance(subject, ComparisonTable):
        return comparison_page(site, subject)
    return run_page(site, subject, plan)
