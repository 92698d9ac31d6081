"""Removes source code and paths from runs, for a report that is written with ``source=False``.

Text is hidden unless `columns`, `meta` or `findings` declares what it can hold. Numbers stay.
"""

from workbench.views.privacy.redacted_run import HIDDEN, RedactedRun, without_source

__all__ = ["HIDDEN", "RedactedRun", "without_source"]
