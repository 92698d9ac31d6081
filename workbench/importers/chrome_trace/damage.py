"""Records what was wrong with a file that could still be read, and reports it as findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.record.schema import Finding


@dataclass
class Damage:
    repaired: int = 0
    dropped: int = 0
    metadata: int = 0
    """The number of values outside the events that were repaired or skipped."""
    cut: str | None = None
    """The reason why the events end early, if they do."""
    bad_stream: str | None = None
    """The error in the compressed stream, if there is one."""

    def findings(self, file_name: str, kept: int) -> Iterator[Finding]:
        if self.cut is not None:
            message = (
                f"{file_name} is partial: {self.bad_stream or self.cut}. The {kept:,} complete events "
                "before that point were recovered."
            )
            fix = (
                "Its totals are too low, and GPU events may be missing, because they are written last. "
                "Record it again."
            )
            yield Finding("trace-partial", "warning", message, fix)
        elif self.bad_stream is not None:
            message = f"In {file_name}, {self.bad_stream}. All its events were read, but some may be altered."
            yield Finding("trace-damaged", "warning", message, "Copy the file again from its source.")
        counts = [
            f"{count:,} {noun}{' was' if count == 1 else 's were'} {outcome}"
            for count, noun, outcome in (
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
