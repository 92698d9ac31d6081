"""Counts the parts of a log that can't be used, and reports them as findings."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from workbench import units
from workbench.record.schema import Finding


@dataclass
class Damage:
    records: int = 0
    """The records whose first line was read."""
    other_lines: int = 0
    malformed: int = 0
    failed_digests: int = 0
    cut: str | None = None
    """How it shows that the log ends early."""

    def note_cut(self, why: str) -> None:
        self.cut = self.cut or why

    def findings(self, file_name: str) -> Iterator[Finding]:
        read = units.counted(self.records, "record")
        if self.cut:
            yield Finding(
                "log-partial",
                "warning",
                f"The log is cut short after {read}, so later compiles are missing: in {file_name}, "
                f"{self.cut}.",
                "The job was killed or is still running, or the copy is incomplete. Copy the file again.",
            )
        left_out = [
            f"{units.counted(count, noun)} {what}"
            for count, noun, what in (
                (self.other_lines, "line", "of other output"),
                (self.malformed, "record", "with malformed JSON"),
                (self.failed_digests, "payload", "whose MD5 digest is wrong"),
            )
            if count
        ]
        if left_out:
            is_lossy = self.malformed or self.failed_digests
            yield Finding(
                "log-damaged",
                "warning" if is_lossy else "info",
                f"Of a log with {read}, the import left out {units.joined(left_out)}: see {file_name}.",
                "The file was changed after torch wrote it, so some code, times or reasons may be missing. "
                "Copy it again as a binary file."
                if is_lossy
                else None,
            )
