"""Stores copies of tensors, on disk if necessary, so that profiling adds little to the model's memory."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedRandom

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
        self._file: BufferedRandom | None = None

    def has_memory_for(self, size_bytes: int) -> bool:
        return size_bytes <= self._free_bytes

    def keep(self, data: Tensor, *, on_disk: bool = False) -> StoredBytes:
        """Copies a one-dimensional uint8 tensor."""
        if not data.numel() or (not on_disk and self.has_memory_for(data.numel())):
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
                "Set TMPDIR to a disk with room for about three times the model's size."
            ) from error
        return StoredBytes(data.numel(), data.device, (self._file, offset))

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


@dataclass(frozen=True)
class StoredBytes:
    size_bytes: int
    device: torch.device
    _place: Tensor | tuple[BufferedRandom, int]

    def read(self, start: int, stop: int) -> Tensor:
        """The caller must not write to the result."""
        if isinstance(self._place, Tensor):
            return self._place[start:stop]
        file, offset = self._place
        content = bytearray(min(stop, self.size_bytes) - start)
        file.seek(offset + start)
        file.readinto(content)
        return torch.frombuffer(content, dtype=torch.uint8).to(self.device)

    def chunks(self) -> Iterator[tuple[int, Tensor]]:
        """The bytes in order, a few megabytes at a time, each part with its offset."""
        for start in range(0, self.size_bytes, _CHUNK_BYTES):
            yield start, self.read(start, start + _CHUNK_BYTES)

    def copy_into(self, storage: UntypedStorage) -> None:
        if storage.nbytes() < self.size_bytes:
            storage.resize_(self.size_bytes)
        self.write_to(bytes_of(storage))

    def write_to(self, target: Tensor) -> None:
        for start, chunk in self.chunks():
            target[start : start + chunk.numel()].copy_(chunk)

    def equals(self, actual: Tensor) -> bool:
        return all(torch.equal(actual[at : at + chunk.numel()], chunk) for at, chunk in self.chunks())

    def load(self) -> UntypedStorage:
        storage = torch.empty(self.size_bytes, dtype=torch.uint8, device=self.device).untyped_storage()
        self.copy_into(storage)
        return storage
