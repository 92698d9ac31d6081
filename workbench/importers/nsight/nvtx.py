"""Turns a process's NVTX ranges into the operators, annotations and steps of a profiler trace."""

from __future__ import annotations

import collections
import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from workbench.analysis.operators import STEP_MARKER
from workbench.importers import limits
from workbench.importers.chrome_trace.event import Mark
from workbench.importers.nsight.export import MARK, NVTX, START_END, Export, Process, thread_of

DEPTH = 1000
_DETAILS = re.compile(
    r", (?:(?:seq = |stashed seq ?= ?)(?P<sequence>[0-9]{1,18})(?=$|, )|op_id = [0-9]+(?=$|, )|sizes = \[)"
)
"""The start of what ``emit_nvtx`` appends to a name."""
_OPERATOR = re.compile(
    r"(?!FSDP::)\w+(::[\w.]+)+|autograd::engine::.*|triton_\w+|record_param_comms|detach_?"
    r"|TorchDynamo Cache Lookup|Torch-Compiled Region.*"
)
"""``emit_nvtx`` names operators and the user's ``record_function`` ranges alike, so the name must decide."""
_STEP = re.compile(r"((?:train(?:ing)?[ _]?)?(?:step|iter|iteration))[ _#:=-]*([0-9]{1,9})", re.IGNORECASE)

# These are the names that transforms/ranges.py emits.
_SUBGRAPH = re.compile(r"subgraph (g\d\S*)(?: \(.*\))?", re.DOTALL)
_PHASE = re.compile(r"phase (forward|backward)")
_NODE = re.compile(r"node (\w+)(?: \(.*\))?")
_NEXT_NODES = re.compile(r"next range: nodes ([\w,]*)")


class Range(NamedTuple):
    start_ns: int
    end_ns: int
    thread: int
    name: str
    event_type: int
    is_closed: bool
    changes_thread: bool
    is_operator: bool
    sequence: int | None


class Placed(NamedTuple):
    """A range with the lane on which it is drawn, and the arguments of its event."""

    range: Range
    lane: int | str
    args: dict[str, Any]


class Ranges:
    def __init__(self, export: Export, process: Process) -> None:
        self._export, self._process = export, process
        self.unclosed = 0
        self.steps: list[Range] = []
        """The ranges that stand for steps. It is complete once `placed` has been consumed."""

    def placed(self) -> Iterator[Placed]:
        numbered: dict[str, list[Range]] = collections.defaultdict(list)
        has_markers = False
        for _, of_thread in itertools.groupby(self._ranges(), operator.attrgetter("thread")):
            for found in _nested(of_thread):
                yield found
                each = found.range
                self.unclosed += not each.is_closed
                has_markers |= each.name.startswith(STEP_MARKER)
                if each.is_closed and each.event_type != MARK and (step := _STEP.fullmatch(each.name)):
                    numbered[step[1]].append(each)
        if numbered and not has_markers:
            # If "step 3" lies inside "iteration 3", it is only the optimizer's part.
            self.steps = max(numbered.values(), key=lambda ranges: sum(r.end_ns - r.start_ns for r in ranges))
        for each in self.steps:
            marker = f"{STEP_MARKER}{int(_STEP.sub(lambda step: step[2], each.name))}"
            yield Placed(each._replace(name=marker), "steps", {})

    def _ranges(self) -> Iterator[Range]:
        for start, end, kind, thread, end_thread, text, text_id in self._export.rows(NVTX, self._process):
            name = text or ("unnamed range" if text_id is None else self._export.name(text_id))
            details, sequence = _DETAILS.search(name), None
            if details:
                name = name[: details.start()]
                sequence = int(details["sequence"]) if details["sequence"] else None
            is_operator = kind != MARK and (
                sequence is not None
                or name.startswith("aten::")
                or bool(details and _OPERATOR.fullmatch(name))
            )
            is_closed = end is not None or kind == MARK
            end = start if kind == MARK else end if is_closed else self._process.last_ns
            if not is_closed and name.startswith(STEP_MARKER):
                name = f"unfinished {name}"
            changes_thread = end_thread not in (None, thread)
            yield Range(
                start, end, thread_of(thread), name, kind, is_closed, changes_thread, is_operator, sequence
            )


def _nested(ranges: Iterator[Range]) -> Iterator[Placed]:
    """Places the ranges of one thread, which come in order of time.

    A start/end range, or a range of another domain, may begin inside a range and outlast it. It gets a lane
    of its own, where it can't take launches away from the ranges that do nest.
    """
    enclosing: list[tuple[Range, Mark]] = []
    next_nodes: str | None = None
    for (start_ns, end_ns), together in itertools.groupby(ranges, operator.itemgetter(0, 1)):
        while enclosing and _is_over(enclosing[-1][0], start_ns, end_ns):
            enclosing.pop()
        outer = mark = enclosing[-1][1] if enclosing else Mark()
        overlaps = bool(enclosing) and end_ns > enclosing[-1][0].end_ns
        nesting = []
        for each in together:
            if each.event_type == MARK and (nodes := _NEXT_NODES.fullmatch(each.name)):
                next_nodes = nodes[1]
            elif overlaps or each.changes_thread:
                yield Placed(each, f"{each.thread} (overlapping ranges)", {})
            else:
                nesting.append(each)
                if not each.is_operator and each.event_type != MARK:
                    mark, next_nodes = _inside(mark, each.name, next_nodes), None
        # Ranges with equal times may be nested in any order later, so each gets the mark of the innermost.
        for each in nesting:
            args: dict[str, Any] = {} if mark is outer else {"workbench": mark}
            if each.sequence is not None:
                args["Sequence number"] = each.sequence
            yield Placed(each, each.thread, args)
            enclosing.append((each, mark))
        if len(enclosing) > DEPTH:
            raise limits.exceeded(f"its NVTX ranges are nested more than {DEPTH:,} deep")


def _is_over(outer: Range, start_ns: int, end_ns: int) -> bool:
    return outer.end_ns <= start_ns or (outer.end_ns < end_ns and outer.event_type == START_END)


def _inside(mark: Mark, name: str, nodes: str | None) -> Mark:
    """Returns the mark inside a range. It is the same object unless the range is one of the workbench's."""
    if subgraph := _SUBGRAPH.fullmatch(name):
        return Mark(subgraph=subgraph[1])
    if mark.subgraph is None:
        return mark
    if phase := _PHASE.fullmatch(name):
        return msgspec.structs.replace(mark, phase=phase[1])
    if nodes is None and (node := _NODE.fullmatch(name)):
        nodes = node[1]
    return mark if nodes is None else msgspec.structs.replace(mark, nodes=nodes or None)
