"""Formats the results of ``workbench check`` as text, Markdown or JSON."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence

from workbench import units
from workbench.analysis.gate.check import Check
from workbench.record import places
from workbench.record.run import StoredRun
from workbench.record.schema import OBSERVED

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$@#!]")


def has_passed(checks: Sequence[Check]) -> bool:
    return all(check.outcome != "failed" for check in checks)


def _title(baseline: StoredRun | None, run: StoredRun, checks: Sequence[Check]) -> tuple[str, str]:
    failures = sum(check.outcome == "failed" for check in checks)
    verdict = f"{units.counted(failures, 'check')} failed" if failures else "Passed"
    if not failures and (unchecked := _unchecked(checks)):
        verdict += f", without checking {', '.join(unchecked)}"
    against = "" if baseline is None else f" against {baseline.name} ({baseline.id})"
    return verdict, f"{run.name} ({run.id}){against}"


def _unchecked(checks: Sequence[Check]) -> list[str]:
    whose = {None: "", OBSERVED: " of the real steps"}
    names = (c.code + whose.get(c.backend, f" of {c.backend}") for c in checks if c.outcome == "unchecked")
    return list(dict.fromkeys(names))


def _cells(check: Check) -> tuple[str, str, str]:
    rank = "" if check.rank_id is None else f"Rank {check.rank_id}: "
    return (
        check.outcome,
        rank + check.message,
        places.written(check.file, check.line, parts=None) if check.file else "",
    )


def as_text(baseline: StoredRun | None, run: StoredRun, checks: Sequence[Check]) -> str:
    lines = (f"{outcome:<9}  {message} {place}".rstrip() for outcome, message, place in map(_cells, checks))
    return "\n".join([": ".join(_title(baseline, run, checks)), *lines])


def as_markdown(baseline: StoredRun | None, run: StoredRun, checks: Sequence[Check]) -> str:
    def literal(text: str) -> str:
        return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))

    verdict, runs = _title(baseline, run, checks)
    rows = (f"| {' | '.join(map(literal, _cells(check)))} |" for check in checks)
    return "\n".join(
        [
            f"**{literal(verdict)}**: {literal(runs)}",
            "",
            "| Outcome | Check | Where |",
            "|---|---|---|",
            *rows,
        ]
    )


def as_json(baseline: StoredRun | None, run: StoredRun, checks: Sequence[Check]) -> str:
    runs = {
        key: each and {"id": each.id, "name": each.name}
        for key, each in (("baseline", baseline), ("run", run))
    }
    return json.dumps(
        {
            "passed": has_passed(checks),
            "unchecked": _unchecked(checks),
            **runs,
            "checks": [*map(dataclasses.asdict, checks)],
        },
        indent=1,
    )
