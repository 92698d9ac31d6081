"""Reads the lookups in torch's two compile caches, and says why one didn't hit."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from workbench import units
from workbench.diagnostics.source_lines import SourceLine
from workbench.importers.compile_log import entries
from workbench.record.schema import Finding

_ARTIFACT = re.compile(r"(fx_graph|aotautograd)_(?:bundled_)?cache_(hit|miss|bypass)")
_CACHES = {"fx_graph": "inductor", "aotautograd": "aot_autograd"}
_TITLES = {"inductor": "Inductor's cache", "aot_autograd": "AOTAutograd's cache"}
_COMPONENT = re.compile(r"\[\w+\] (\w+(?:\[[^\]\n]{0,80}\])?)")
_INPUT = re.compile(r"example_inputs\[\d+\]")
_NO_ENTRY = "no entry has this key"


@dataclass(frozen=True)
class Lookup:
    cache: str
    result: str
    reason: str | None
    saved_s: float | None


class LookupReader:
    """Remembers the parts of each function's last key, to say in which of them the next one differs."""

    def __init__(self) -> None:
        self._last: dict[tuple[str, SourceLine], tuple[str | None, frozenset[str]]] = {}

    @staticmethod
    def is_lookup(artifact: str) -> bool:
        return _ARTIFACT.fullmatch(artifact) is not None

    def read(
        self, artifact: str, payload: bytes | None, code: SourceLine | None, compile_id: str | None
    ) -> Lookup:
        named = _ARTIFACT.fullmatch(artifact)
        assert named is not None
        cache, result = _CACHES[named[1]], named[2]
        said = (payload and entries.decode(payload, entries.CacheLookup)) or entries.CacheLookup()
        reason = said.cache_bypass_reason if result == "bypass" else None
        if result == "miss" and said.cache_status_detailed == "guard_miss":
            guard = f": {said.cache_status_guard_expr}" if said.cache_status_guard_expr else ""
            reason = f"an entry has this key, but its guards on sizes fail{guard}"
        elif result == "miss" and said.cache_status_detailed == "full_miss":
            reason = _NO_ENTRY
        if code is not None and said.components:
            # A function's backward graph has a key of its own, under the same compile id.
            parts = frozenset(part[: part.find(": ", 0, 200)] for part in said.components)
            earlier_id, earlier = self._last.get((cache, code), (compile_id, parts))
            if earlier_id != compile_id or (cache, code) not in self._last:
                self._last[cache, code] = compile_id, parts
            is_new_key = result == "miss" and reason in (None, _NO_ENTRY) and earlier_id != compile_id
            if is_new_key and (differing := _names(parts ^ earlier)):
                reason = f"its key differs from that of compile {earlier_id} in {differing}"
        saved_s = said.time_saved_ms / 1000 if result == "hit" and said.time_saved_ms is not None else None
        return Lookup(cache, result, reason and units.shortened(" ".join(reason.split()), 400), saved_s)


def _names(parts: frozenset[str]) -> str:
    names = {named[1] for part in parts if (named := _COMPONENT.match(part))}
    plain = {"the graph" if name == "gm" else "the inputs" if _INPUT.match(name) else name for name in names}
    return units.listed(sorted(plain, key=lambda name: (not name.startswith("the "), name)), 200)


def findings(lookups: Sequence[Mapping[str, Any]]) -> Iterator[Finding]:
    """`lookups` are the rows of the table `caches`."""
    bypasses: dict[tuple[str, str | None], list[Mapping[str, Any]]] = defaultdict(list)
    for row in lookups:
        if row["result"] == "bypass":
            bypasses[row["cache"], row["reason"]].append(row)
    for (cache, reason), rows in bypasses.items():
        message = (
            f"{units.counted(len(rows), 'graph')} bypassed {_TITLES[cache]}, so every new process repeats "
            "that stage's work"
        )
        fix = (
            "No warm cache helps here. If starting takes too long, remove what the reason names from the "
            "compiled code, or turn the cache on if it is off."
        )
        message += f": {reason.rstrip('.')}." if reason else "."
        yield Finding("cache-bypass", "info", message, fix, rows[0]["file"], rows[0]["line"])
    inductors = [row for row in lookups if row["cache"] == "inductor"]
    if misses := sum(row["result"] == "miss" for row in inductors):
        yield Finding(
            "cache-miss",
            "info",
            f"{misses:,} of {units.counted(len(inductors), 'lookup')} missed {_TITLES['inductor']}.",
            "That is normal in the first run of this code. Otherwise, keep TORCHINDUCTOR_CACHE_DIR between "
            "jobs, or carry the cache over with torch.compiler.save_cache_artifacts() and "
            "load_cache_artifacts(). The table `caches` has the reason for each miss.",
        )
