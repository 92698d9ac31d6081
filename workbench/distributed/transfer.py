"""Copies each rank's part of a run to the ranks that don't share its disk."""

from __future__ import annotations

import contextlib
import io
import itertools
import secrets
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path

from workbench.distributed import lockstep
from workbench.distributed.channel import Channel

# The job's store takes values of up to 8 MiB.
_CHUNK_BYTES = 4 * 2**20


def share(channel: Channel, folder_of: Callable[[int], Path]) -> None:
    """Makes every rank's folder available on every rank."""
    unseen = [rank for rank in channel.ranks if not folder_of(rank).is_dir()]
    for sender in sorted(set(itertools.chain(*lockstep.gather("the parts of the run", unseen)))):
        keys = _post(channel, folder_of(sender)) if sender == channel.rank else []
        keys = max(lockstep.gather("the start of a transfer", keys), key=len)
        if sender in unseen:
            _unpack(b"".join(map(channel.store.get, keys)), folder_of(sender))
        lockstep.gather("the end of a transfer", None)
        for key in keys if sender == channel.rank else ():
            channel.store.delete_key(key)


def _post(channel: Channel, folder: Path) -> list[str]:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path in sorted(folder.rglob("*")):
            archive.write(path, path.relative_to(folder))
    content = buffer.getvalue()
    # Each sender uses its own keys, because the previous sender may not have deleted its keys yet.
    starts = range(0, len(content), _CHUNK_BYTES)
    chunks = {f"transfer/{channel.rank}/{at}": content[at : at + _CHUNK_BYTES] for at in starts}
    for key, chunk in chunks.items():
        channel.store.set(key, chunk)
    return list(chunks)


def _unpack(content: bytes, folder: Path) -> None:
    staging = folder.with_name(f".staging-{secrets.token_hex(6)}")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            archive.extractall(staging)
        with contextlib.suppress(OSError):  # Another rank on this machine has already unpacked it.
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
