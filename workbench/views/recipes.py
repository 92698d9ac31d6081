"""A tuned run's recipe, as the views show it."""

from __future__ import annotations

from workbench.analysis.run import AnalyzedRun
from workbench.views.privacy import HIDDEN, RedactedRun


def recipe_of(run: AnalyzedRun) -> tuple[str, str]:
    """Returns the recipe, and the note that replaces it if it is hidden. Without one, both are empty."""
    if not run.meta.get("tune", {}).get("recipe"):
        return "", ""
    return ("", f"The recipe is code. {HIDDEN}") if isinstance(run, RedactedRun) else (run.recipe or "", "")
