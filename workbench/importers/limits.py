"""The limits on the size of any imported file. docs/cluster.md lists them."""

from __future__ import annotations

TEXT_BYTES = 16 * 2**30
EXPANSION = 300
"""The highest compression ratio. Real traces reach about 35."""
ANY_EXPANSION_BYTES = 64 * 2**20
"""Up to this size, any compression ratio is accepted."""
FILES = 20_000
"""In one folder or archive, with all its subfolders."""


class UnreadableError(Exception):
    """Says why a file can't be imported. The code that opened the file adds its name to the message."""


def exceeded(what: str) -> UnreadableError:
    return UnreadableError(f"{what}, which is the limit.")


def check_size(size_bytes: int, stored_bytes: int) -> None:
    """`size_bytes` have been read from a file that takes `stored_bytes`. A pipe has the size 0."""
    if size_bytes > TEXT_BYTES:
        raise exceeded(f"it holds more than {TEXT_BYTES >> 30} GiB of text")
    if stored_bytes and size_bytes > max(EXPANSION * stored_bytes, ANY_EXPANSION_BYTES):
        raise exceeded(f"it expands to more than {EXPANSION} times its size")
