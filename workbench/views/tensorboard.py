"""Writes a run's traces as logs that torch-tb-profiler can read."""

from __future__ import annotations

import gzip
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from workbench.record import files
from workbench.record import folder as layout
from workbench.record.run import StoredRun, backend_labels

# torch-tb-profiler recognises CUDA runtime calls only by their old category name. It would also count each
# step twice, because the step's annotation is repeated on the GPU.
_CATEGORIES = {b"cuda_runtime": b"Runtime", b"cuda_driver": b"Runtime", b"gpu_user_annotation": b"gpu_range"}
_RENAMED = re.compile(rb'("cat"\s*:\s*")(' + b"|".join(_CATEGORIES) + rb')(?=")')
_BLOCK_BYTES = 2**22


def write_logs(run: StoredRun, traces: Sequence[Mapping[str, Any]], logdir: Path) -> Path:
    """Writes one folder for each backend, which TensorBoard lists as a run with one worker for each rank."""
    run.trace_path()  # This raises if the run has no trace.
    logdir = logdir.expanduser()
    labels = backend_labels(run)
    folders = [_file_name(f"{run.name}-{label}") for label in labels]
    for trace in traces:
        position = labels.index(trace["backend"])
        folder = folders[position]
        if folders.count(folder) > 1:
            folder += f"-{position}"
        target = logdir / f"{folder}-{run.id[-6:]}" / f"rank{trace['rank_id']}.pt.trace.json.gz"
        with files.compressing(target) as copy:
            _copy(layout.trace_path(run.path, trace["file"]), copy.write)
    return logdir


def _file_name(text: str) -> str:
    return re.sub(r"[^\w-]+", "-", text).strip("-")[-60:]


def _copy(source: Path, write: Callable[[bytes], None]) -> None:
    rest = b""
    try:
        with gzip.open(source) as stream:
            while block := stream.read(_BLOCK_BYTES):
                whole, brace, rest = (rest + block).rpartition(b"}")
                write(_RENAMED.sub(lambda match: match[1] + _CATEGORIES[match[2]], whole) + brace)
    except (OSError, EOFError, zlib.error) as error:
        raise layout.damaged(source, error) from error
    write(rest)
