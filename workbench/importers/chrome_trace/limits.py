"""The limits on a trace's size and nesting depth. docs/traces.md lists them."""

from __future__ import annotations

TEXT_BYTES = 16 * 2**30
ITEM_BYTES = 64 * 2**20
"""The limit for one event, one other value in the file, or one run of white space."""
JSON_DEPTH = 200
CALL_DEPTH = 10_000
EVENTS = 30_000_000
EXPANSION = 300
"""The highest compression ratio, checked once the text exceeds `ITEM_BYTES`. Real traces reach about 35."""


class UnreadableError(Exception):
    """Says why a file can't be imported. The code that opened the file adds its name to the message."""


def exceeded(what: str) -> UnreadableError:
    return UnreadableError(f"{what}, which is the limit.")
