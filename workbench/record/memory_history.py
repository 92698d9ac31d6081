"""Records when each block of memory in a step is allocated and freed, and builds the `memory` table.

A history may be measured or predicted.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench.record.schema import conform

if TYPE_CHECKING:
    import pandas as pd

CATEGORIES = (
    "parameters",
    "optimizer state",
    "inputs",
    "gradients",
    "activations",
    "outputs",
    "temporaries",
    "other",
)
PARAMETERS, OPTIMIZER, INPUTS, GRADIENTS, ACTIVATIONS, OUTPUTS, TEMPORARIES, OTHER = CATEGORIES
BEFORE = -1
"""The allocation tick of a block that already existed when the history began."""


class Origin(NamedTuple):
    module: str | None = None
    file: str | None = None
    line: int | None = None
    frames: str | None = None


@dataclass(eq=False)
class Block:
    """`born` and `died` are the ticks of its history at which the block is allocated and freed."""

    size_bytes: int
    born: int = BEFORE
    origin: Origin = Origin()
    category: str | None = None
    died: float = math.inf


@dataclass
class History:
    """The history of one device's memory.

    Time is counted in ticks, and each allocation or free is one tick.
    """

    blocks: list[Block] = field(default_factory=list)
    backward: list[tuple[int, int]] = field(default_factory=list)
    """The first tick of each backward pass, and the one after its last."""
    optimizer: list[tuple[int, int]] = field(default_factory=list)
    times_us: Sequence[float] = ()
    reserved_bytes: Sequence[float] = ()
    """These two have an entry for each tick, if known.

    Their last entry is the value before the first tick.
    """

    def categorize(self) -> None:
        """Categorizes the new blocks by when they are allocated and freed, which works for any backend."""
        starts = [start for start, _ in self.backward]
        for block in self.blocks:
            if block.category is None:
                block.category = self._category(block, starts)

    def _category(self, block: Block, starts: list[int]) -> str:
        for spans, kept in ((self.optimizer, OPTIMIZER), (self.backward, GRADIENTS)):
            for start, end in spans:
                if start <= block.born < end and (kept == GRADIENTS or not self._holds_backward(start, end)):
                    return kept if block.died >= end else TEMPORARIES
        following = bisect.bisect_right(starts, block.born)
        if following == len(starts):
            return OUTPUTS if block.died == math.inf else TEMPORARIES
        start, end = self.backward[following]
        return TEMPORARIES if block.died < start else ACTIVATIONS if block.died < end else OUTPUTS

    def _holds_backward(self, start: int, end: int) -> bool:
        """Whether a backward pass starts in this range, as in an optimizer step that was given a closure."""
        return any(start <= first < end for first, _ in self.backward)

    def levels(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the tick, the block number and the signed size of each event, in order."""
        freed = [number for number, block in enumerate(self.blocks) if block.died != math.inf]
        ticks = np.array([*(b.born for b in self.blocks), *(self.blocks[n].died for n in freed)], np.int64)
        numbers = np.array([*range(len(self.blocks)), *freed], np.int64)
        sizes = np.array([block.size_bytes for block in self.blocks], np.float64)[numbers]
        sizes[len(self.blocks) :] *= -1
        order = np.argsort(ticks, kind="stable")
        return ticks[order], numbers[order], sizes[order]

    def peak_bytes(self) -> int:
        return int(self.levels()[2].cumsum().max(initial=0))

    def rows(self) -> pd.DataFrame:
        import pandas as pd

        ticks, numbers, sizes = self.levels()
        about = pd.DataFrame(
            [(b.category, *b.origin) for b in self.blocks],
            columns=["category", *Origin._fields],
            dtype=object,
        )
        known = {"time_us": self.times_us, "reserved_bytes": self.reserved_bytes}
        return (
            about.iloc[numbers]
            .reset_index(drop=True)
            .assign(allocation=numbers, size_bytes=sizes, allocated_bytes=sizes.cumsum())
            .assign(
                **{name: np.array(values, np.float64)[ticks] for name, values in known.items() if len(values)}
            )
        )


def concatenate(parts: Sequence[History], *, frees: bool) -> History:
    """Joins histories one after another. With `frees`, each part's remaining blocks are freed at its end."""
    blocks: list[Block] = []
    clocks: dict[str, list[float]] = {"times_us": [], "reserved_bytes": []}
    for position, part in enumerate(parts):
        first, count = len(clocks["times_us"]), int(part.levels()[0].max(initial=-1)) + 1
        for block in part.blocks:
            born = first + block.born + 1 if position or block.born != BEFORE else BEFORE
            died = first + count + 1 if frees and block.died == math.inf else first + block.died + 1
            if block.size_bytes:
                blocks.append(dataclasses.replace(block, born=born, died=died))
        # Each part gets an extra tick at its start for the blocks that already exist, and one at its end for
        # the blocks that remain.
        for name, joined in clocks.items():
            own = list(getattr(part, name)) or [math.nan] * (count + 1)
            values = [own[-1], *own[:count], own[count - 1]]
            offset = joined[-1] if name == "times_us" and joined else 0
            joined += [offset + value for value in values]
    return History(blocks, [], [], *([*values, values[0]] for values in clocks.values()))


class Revision:
    """An editable copy of a history. New allocations and frees are placed just before the tick `now`.

    >>> revision.now = 12
    >>> revision.free(revision.add(Block(1024, category=TEMPORARIES)))
    >>> revision.history()
    """

    def __init__(self, history: History) -> None:
        self.now: float = BEFORE
        self._order = itertools.count()
        self._births = {block: (float(block.born), math.inf) for block in history.blocks}
        self._deaths = {block: (block.died, math.inf) for block in history.blocks}

    def add(self, block: Block) -> Block:
        """Allocates the block at `now`. It stays until it is freed here, whatever its own ticks say."""
        self._births[block], self._deaths[block] = (self.now, next(self._order)), (math.inf, math.inf)
        return block

    def add_resident(self, block: Block) -> None:
        self._births[block], self._deaths[block] = (BEFORE, math.inf), (math.inf, math.inf)

    def free(self, *blocks: Block | None) -> None:
        self._deaths.update({block: (self.now, next(self._order)) for block in blocks if block is not None})

    def free_at(self, tick: float, block: Block) -> None:
        self._deaths[block] = (max(tick, self.now), math.inf)

    def remove(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            self._births.pop(block, None)

    def insert(self, part: History) -> None:
        """Inserts the allocations and frees of `part` at `now`, without the blocks that existed before it."""
        _, numbers, sizes = part.levels()
        copies = [dataclasses.replace(block) for block in part.blocks]
        for number, size_bytes in zip(numbers, sizes, strict=True):
            if copies[number].born != BEFORE:
                (self.add if size_bytes > 0 else self.free)(copies[number])

    def history(self) -> History:
        copies = {b: dataclasses.replace(b, born=BEFORE, died=math.inf) for b in self._births if b.size_bytes}
        events = [(self._births[b], "born", b) for b in copies if self._births[b][0] != BEFORE]
        events += [(self._deaths[b], "died", b) for b in copies if self._deaths[b][0] != math.inf]
        for tick, (_, name, block) in enumerate(sorted(events, key=lambda event: event[0])):
            setattr(copies[block], name, tick)
        return History(list(copies.values()))


def memory_table(histories: Mapping[tuple[str, str], History], device: object) -> pd.DataFrame:
    """Builds the `memory` table from histories that are keyed by backend and source."""
    import pandas as pd

    parts = [h.rows().assign(backend=backend, source=source) for (backend, source), h in histories.items()]
    rows = pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()
    return conform("memory", rows.assign(device=str(device), rank_id=0))
