"""The limits on a trace's events and nesting depth. docs/traces.md lists them."""

from __future__ import annotations

from workbench.importers.limits import UnreadableError as UnreadableError
from workbench.importers.limits import exceeded as exceeded

ITEM_BYTES = 64 * 2**20
"""The limit for one event, one other value in the file, or one run of white space."""
JSON_DEPTH = 200
CALL_DEPTH = 10_000
EVENTS = 30_000_000
