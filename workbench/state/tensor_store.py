"""Stores copies of tensors, on disk if necessary, so that profiling adds little to the model's memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor, UntypedStorage

from workbench.errors import WorkbenchError

MEMORY_LIMIT_BYTES = 64 * 2**20
_CHUNK_BYTES = 4 * 2**20


def bytes_of(storage: UntypedStorage) -> Tensor:
    """Returns the whole storage as a uint8 tensor. Writes through it don't change any version counter."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class TensorStore:
    """Copies stay in memory up to a limit. The rest go to an anonymous temporary file."""

    def __init__(self, memory_limit_bytes: int = MEMORY_LIMIT_BYTES) -> None:
        self._free_bytes = memory_limit_bytes
        self.bytes_on_disk = 0
        self._file: IO[bytes] | None = None

    def has_memory_for(self, size_bytes: int) -> bool:
        return size_bytes <= self._free_bytes

    def keep(self, data: Tensor) -> StoredBytes:
        """Copies a one-dimensional uint8 tensor."""
        if self.has_memory_for(data.numel()):
            self._free_bytes -= data.numel()
            return StoredBytes(data.numel(), data.device, data.clone())
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.seek(0, 2)
            for chunk in data.split(_CHUNK_BYTES):
                # Write from a copy, because numpy() would make the user's storage unresizable for good.
                self._file.write(chunk.to("cpu", copy=True).numpy().data)
            self._file.flush()
            self.bytes_on_disk += data.numel()
        except OSError as error:
            raise WorkbenchError(
                f"Can't save tensors in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a disk with room for about twice the model's size."
            ) from error
        return StoredBytes(data.numel(), data.device, (self._file, offset))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


@dataclass(frozen=True)
class StoredBytes:
    size_bytes: int
    device: torch.device
    _place: Tensor | tuple[IO[bytes], int]

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        """The bytes in order, a few megabytes at a time, each part with its offset."""
        for start in range(0, self.size_bytes, _CHUNK_BYTES):
            if isinstance(self._place, Tensor):
                yield start, self._place[start : start + _CHUNK_BYTES]
            else:
                file, offset = self._place
                file.seek(offset + start)
                content = bytearray(file.read(min(_CHUNK_BYTES, self.size_bytes - start)))
                yield start, torch.frombuffer(content, dtype=torch.uint8).to(self.device)

    def copy_into(self, storage: UntypedStorage) -> None:
        if storage.nbytes() < self.size_bytes:
            storage.resize_(self.size_bytes)
        target = bytes_of(storage)
        for start, chunk in self.chunks():
            target[start : start + chunk.numel()].copy_(chunk)

    def equals(self, storage: UntypedStorage) -> bool:
        actual = bytes_of(storage)
        return all(torch.equal(actual[at : at + chunk.numel()], chunk) for at, chunk in self.chunks())

    def load(self) -> UntypedStorage:
        storage = torch.empty(self.size_bytes, dtype=torch.uint8, device=self.device).untyped_storage()
        self.copy_into(storage)
        return storage
