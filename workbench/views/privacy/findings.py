"""Declares what the text of each finding can hold. The text of a finding with any other code is hidden."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from workbench.views.privacy.aliases import Aliases, may_be_a_path

_OWN_WORDS = frozenset(
    """
    activation-memory autocast-assumed best-mix budget-spent checkpoint-no-saving compile-cached
    cache-miss log-no-compiles
    compile-estimated data-loading device-assumed device-mixed exposed-communication far-from-eager
    fragmentation fsdp-units fsdp-use-orig-params function-fallback function-lines gloo-scratch grad-enabled
    graphs-alone incomplete inputs-changed launch-bound limit-not-met lower-precision math-attention
    memory-by-graph missing-kernels no-graphs no-history no-peak no-snapshot no-steps
    no-trace not-repeatable optimizer-state out-of-memory parameters-outside partial-history partial-snapshot
    parts-differ prediction-off profiler-attached randomness ranks-absent recompiled-before several-devices
    shapes-left-out slow-steps split-cost straggler unchecked unconfirmed value-drawn value-unknown
    no-speedup window-not-reached workspace-unknown wrapped-model
    graph-replays open-ranges partly-checked processes-left-out
    """.split()  # noqa: SIM905
)
"""These hold only the workbench's own words, figures and names."""
_IN_BACKTICKS = ("gpu-idle", "recompile", "recompile-limit")
"""These put the user's variables, their values and their profiler ranges between backticks."""
_FROM_TABLES = ("graph-break", "rank-unknown", "trace-repaired", "unlinked-kernels")
"""These quote only what the run also holds elsewhere: a break's caller and reason, or an imported file."""
_PRIVATE_AFTER = {
    **dict.fromkeys(("backend-failed", "backend-mismatch", "backend-oom", "backend-unavailable"), ": "),
    **dict.fromkeys(("costs-failed", "dynamo-error", "replay-failed", "split-failed", "trace-failed"), ": "),
    **dict.fromkeys(("backend-fallback", "metric-failed", "no-worker"), ": "),
}
"""These go on to quote an error after the separator."""
_MAY_END_IN_DETAILS = (
    *("cache-bypass", "log-damaged", "log-partial", "log-rank"),
    "compiled-peak",
    "no-cuda-graphs",
    "slow-kernel",
)
"""These have only the workbench's own words up to a colon, if there is one."""
_INSTEAD = {
    "calls-not-sampled": "Some calls are in no replay",
    "checkpoint-fallback": "Under Thunder, a checkpointed region goes to Inductor",
    "device-lost": "The GPU failed",
    "fsdp-refuses": "FSDP would refuse this model",
    "non-finite": "The results hold NaN or infinity",
    "overflow": "A value overflows in float16",
    "no-observed-memory": "The memory of the real steps is unknown",
    "only-unmatched": "No subgraph matches the option `only`",
    "own-backend-unchecked": "The backend that the code compiles with couldn't be checked",
    "state-changed": "The code changes something that can't be put back",
    "trace-damaged": "An imported file is damaged, and some of its events may be altered",
    "trace-partial": "An imported file is cut short, so its totals are too low",
}
"""These quote foreign text anywhere in their message, and have a fix in the workbench's own words."""
_QUOTED = re.compile(r"`[^`]*`?")


def redacted(row: dict[str, Any], aliases: Aliases, quoted: Mapping[str, str]) -> dict[str, Any]:
    """`quoted` maps each hidden text that the run's sentences may quote to its alias."""
    code, message, fix = row["code"], row["message"] or "", row["fix"]
    hidden = aliases.private(message)
    if code in ("graph-break", *_IN_BACKTICKS):
        fix = fix and fix.partition("\n")[0]  # The lines after the first are an edit of the user's source.
    if code in _IN_BACKTICKS:
        message, fix = without_quotes(message, aliases), fix and without_quotes(fix, aliases)
    elif code in _PRIVATE_AFTER:
        head, separator, rest = message.partition(_PRIVATE_AFTER[code])
        message = f"{head}{separator}{aliases.error(rest)}" if separator else f"{code}: {hidden}"
    elif code in _MAY_END_IN_DETAILS:
        head, separator, rest = message.partition(": ")
        message = f"{head}: {aliases.private(rest)}" if separator else head
    elif code == "memory-growth":  # Its later sentences may name a file.
        message = message.partition(" This line ")[0]
    elif code in _INSTEAD:
        message = f"{_INSTEAD[code]}: {hidden}"
    elif code not in _OWN_WORDS and code not in _FROM_TABLES:
        message, fix = f"{code}: {hidden}", None
    return {
        **row,
        "message": sentence(message, quoted) or f"{code}: {hidden}",
        "fix": fix and sentence(fix, quoted),
    }


def sentence(text: str, quoted: Mapping[str, str]) -> str | None:
    """Puts aliases into a sentence of the workbench's. Gives None if a name in it may still be a path."""
    if found := sorted((part for part in quoted if part in text), key=len, reverse=True):
        text = re.sub("|".join(map(re.escape, found)), lambda part: quoted[part[0]], text)
    return None if may_be_a_path(text) else text


def without_quotes(text: str, aliases: Aliases) -> str:
    return _QUOTED.sub(lambda quote: aliases.private(quote[0]), text)
