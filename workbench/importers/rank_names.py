"""Names the trace files of a folder, and reads ranks from those names."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from workbench import units

_RANK = re.compile(r"(?:rank|worker)[-_ ]?(\d{1,9})", re.IGNORECASE)


def names_of(files: Sequence[Path]) -> dict[Path, str]:
    """Gives each file's path from the innermost folder that holds them all, such as ``rank3/trace.json``."""
    common = os.path.commonpath([file.parent for file in files])
    return {file: units.printable(file.relative_to(common).as_posix()) for file in files}


def ranks_in(names: Iterable[str]) -> dict[str, int]:
    """Gives the rank of each name that has one, in the file's own name or else in a folder's.

    If two folders have the same number, the numbers count from 0 on each node, and so none is a rank.
    """
    ranks, folders = {}, defaultdict(set)
    for name in names:
        path = PurePosixPath(name)
        if found := next(filter(None, map(_RANK.search, reversed(path.parts))), None):
            ranks[name] = int(found[1])
            folders[ranks[name]].add(path.parent)
    return {} if any(len(each) > 1 for each in folders.values()) else ranks
