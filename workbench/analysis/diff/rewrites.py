"""Says what happened to some operators or kernels: whether they were fused, removed, added or replaced."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from workbench.analysis.diff.names import canonical
from workbench.units import shortened

_FUSED = re.compile(r"(?:cpp|triton)_(?:\w+_)?fused|^triton_|nvfuser|nvFusion|TorchCompile")
_MOST_NAMED = 3
_OVERHEAD = "the overhead outside any operator"


class Rewrite(NamedTuple):
    change: str
    description: str


def is_fused(name: str) -> bool:
    """Whether the name is that of a kernel that a compiler generated."""
    return bool(_FUSED.search(name))


def of_calls(before: Counter[str], after: Counter[str]) -> Rewrite | None:
    """Describes how the calls for some nodes differ. Returns None if they are the same."""
    gone, new = _lacking(before, after), _lacking(after, before)
    was = "was" if gone.total() == 1 else "were"
    if not (gone or new):
        return None
    if not new:
        return Rewrite("removed", f"{named(gone)} {was} removed")
    if not gone:
        return Rewrite("added", f"{named(new)} {'was' if new.total() == 1 else 'were'} added")
    kernels = Counter({name: count for name, count in new.items() if is_fused(name)})
    if kernels and not any(map(is_fused, gone)):
        if others := new - kernels:
            return Rewrite(
                "fused", f"{named(gone)} {was} fused into {named(kernels)}, beside {named(others)}"
            )
        return Rewrite("fused", f"{named(gone)} {was} fused into {named(kernels)}")
    if not kernels and all(map(is_fused, gone)):
        return Rewrite("unfused", f"{named(gone)} {was} split into {named(new)}")
    return Rewrite("replaced", f"{named(gone)} {was} replaced by {named(new)}")


def of_operator(name: str, calls_a: float, calls_b: float, fused_into: Iterable[str] = ()) -> Rewrite | None:
    """Describes how the number of an operator's calls differs. Returns None if it is the same."""
    if calls_a == calls_b:
        return None
    if not calls_a:
        return Rewrite("added", f"{quoted(name)} was added")
    if not calls_b and (kernels := Counter(fused_into)):
        return Rewrite("fused", f"{quoted(name)} was fused into {named(kernels)}")
    if not calls_b:
        return Rewrite("removed", f"{quoted(name)} was removed")
    counts = (f"{round(calls, 2):,.10g}" for calls in (calls_a, calls_b))
    description = f"the calls of {quoted(name)} went from {' to '.join(counts)}"
    return Rewrite("more calls" if calls_b > calls_a else "fewer calls", description)


def of_time(calls: Counter[str], delta_us: float) -> Rewrite:
    """Describes calls that are the same on both sides."""
    subject = named(calls) if calls else _OVERHEAD
    if not delta_us:
        return Rewrite("same", f"{subject} didn't change")
    change = "slower" if delta_us > 0 else "faster"
    if not calls:
        return Rewrite(change, f"{subject} is {'longer' if delta_us > 0 else 'shorter'}")
    return Rewrite(change, f"the same {subject} {'is' if calls.total() == 1 else 'are'} {change}")


def of_overhead(*, is_added: bool) -> Rewrite:
    """Describes nodes that call no operator, and that only one side spends time on."""
    change = "added" if is_added else "removed"
    return Rewrite(change, f"{_OVERHEAD} was {change}")


def kernels_naming(operator: str, kernels: Iterable[str]) -> list[str]:
    """Returns the fused kernels whose names list the operator, as Inductor's do."""
    word = re.compile(rf"fused(?:_\w*)?_{re.escape(operator.rpartition('::')[2].rstrip('_'))}_")
    return [kernel for kernel in kernels if "::" in operator and word.search(kernel)]


def quoted(name: str) -> str:
    return f"`{shortened(name, 70)}`"


def named(calls: Mapping[str, int]) -> str:
    names = [quoted(name) + (f" ×{count}" if count > 1 else "") for name, count in calls.items()]
    if len(names) > _MOST_NAMED + 1:
        names[_MOST_NAMED:] = [f"{sum([*calls.values()][_MOST_NAMED:])} more calls"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"


def _lacking(calls: Counter[str], other: Counter[str]) -> Counter[str]:
    """Returns the calls that `other` has no match for."""
    unmatched, found = Counter(map(canonical, other.elements())), Counter[str]()
    for name, count in calls.items():
        matches = min(count, unmatched[canonical(name)])
        unmatched[canonical(name)] -= matches
        found[name] = count - matches
    return +found
