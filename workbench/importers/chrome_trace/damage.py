"""What was wrong with a file that could be read all the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.record.schema import Finding


@dataclass
class Damage:
    repaired: int = 0
    dropped: int = 0
    metadata: int = 0
    """Values outside the events that were repaired or skipped."""
    cut: str | None = None
    """Why the events end early."""
    bad_stream: str | None = None
    """What gzip found wrong."""

    def findings(self, file_name: str, kept: int) -> Iterator[Finding]:
        if self.cut is not None:
            message = (
                f"{file_name} is partial: {self.bad_stream or self.cut}. "
                f"The {kept:,} whole events before the cut were recovered."
            )
            fix = "Its totals are too low, and GPU events, which come last, may be absent. Record it again."
            yield Finding("trace-partial", "warning", message, fix)
        elif self.bad_stream is not None:
            message = f"In {file_name}, {self.bad_stream}. All its events were read, but some may be altered."
            yield Finding("trace-damaged", "warning", message, "Copy the file again from its origin.")
        counts = [
            f"{count:,} {noun}{' was' if count == 1 else 's were'} {fate}"
            for count, noun, fate in (
                (self.repaired, "event", "repaired"),
                (self.dropped, "event", "dropped"),
                (self.metadata, "value", "repaired or skipped in the metadata"),
            )
            if count
        ]
        if counts:
            message = f"{file_name} holds invalid JSON or invalid times: {', and '.join(counts)}."
            effect = "Dropped events are missing from every total." if self.dropped else None
            yield Finding("trace-repaired", "warning" if self.dropped else "info", message, effect)
