"""How large and how deep a trace may be. docs/traces.md states these."""

from __future__ import annotations

TEXT_BYTES = 16 * 2**30
ITEM_BYTES = 64 * 2**20
"""One event, one other value of the file, or one stretch of white space."""
JSON_DEPTH = 200
CALL_DEPTH = 10_000
EVENTS = 30_000_000
EXPANSION = 300
"""Text over compressed size, once the text is past `ITEM_BYTES`. Real traces reach about 35."""


class UnreadableError(Exception):
    """Why a file gives no run. Whoever opened the file adds its name."""


def exceeded(what: str) -> UnreadableError:
    return UnreadableError(f"{what}, which is the limit.")
