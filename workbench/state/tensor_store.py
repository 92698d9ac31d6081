"""Stores copies of tensors where they add least to the memory that the model needs.

Small copies stay on their device. Larger ones from a GPU go to host memory, and so do those that are restored
after every run. The rest, and whatever the host has no room for, go to an anonymous temporary file.
"""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from io import BufferedRandom
from typing import Literal

import torch
from torch import Tensor, UntypedStorage

from workbench.errors import WorkbenchError
from workbench.state import host_memory

MEMORY_LIMIT_BYTES = 64 * 2**20
_CHUNK_BYTES = 4 * 2**20
# The share of host memory that copies leave free. A step on the CPU needs some of it for its activations.
_FREE_SHARE, _FREE_SHARE_BESIDE_A_GPU = 0.5, 0.25

traffic: Counter[str] = Counter()
"""The bytes that this process has moved: `disk_written`, `disk_read`, and `copied` within memory."""


def bytes_of(storage: UntypedStorage) -> Tensor:
    """Returns the whole storage as a uint8 tensor. Writes through it don't change any version counter."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class TensorStore:
    """`memory_limit_bytes` is for the copies that stay on their device. With 0, all go to the file."""

    def __init__(
        self,
        memory_limit_bytes: int = MEMORY_LIMIT_BYTES,
    ) -> None:
        self._uses_host = memory_limit_bytes > 0
        self._free_bytes = memory_limit_bytes
        self.bytes_on_disk = 0
        self._file: BufferedRandom | None = None

    def has_memory_for(self, size_bytes: int) -> bool:
        return size_bytes <= self._free_bytes

    def keep(self, data: Tensor, read: Literal["rarely", "sometimes", "often"] = "sometimes") -> StoredBytes:
        """Copies a one-dimensional uint8 tensor. `read` says how often the copy will be read."""
        size_bytes, free_share = data.numel(), _FREE_SHARE if data.is_cpu else _FREE_SHARE_BESIDE_A_GPU
        if not size_bytes or (read != "rarely" and self.has_memory_for(size_bytes)):
            self._free_bytes -= size_bytes
            copy = data.clone()
        elif (
            self._uses_host
            and (read == "often" or not data.is_cpu)
            and host_memory.has_room_for(size_bytes, free_share)
        ):
            copy = data.to("cpu", copy=True)
        else:
            return self._write(data)
        traffic["copied"] += size_bytes
        return StoredBytes(size_bytes, data.device, copy)

    def _write(self, data: Tensor) -> StoredBytes:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.seek(0, 2)
            for chunk in data.split(_CHUNK_BYTES):
                # Write from a copy, because numpy() would make the user's storage unresizable for good.
                self._file.write(chunk.to("cpu", copy=True).numpy().data)
            self._file.flush()
            self.bytes_on_disk += data.numel()
            traffic["disk_written"] += data.numel()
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

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self._place, Tensor)

    @property
    def is_on_its_device(self) -> bool:
        return isinstance(self._place, Tensor) and self._place.device == self.device

    def on_its_device(self) -> StoredBytes:
        """The same bytes, where they are quickest to read."""
        if self.is_on_its_device:
            return self
        return StoredBytes(self.size_bytes, self.device, bytes_of(self.load()))

    def read(self, start: int, stop: int) -> Tensor:
        """The caller must not write to the result."""
        traffic["copied" if self.is_in_memory else "disk_read"] += min(stop, self.size_bytes) - start
        if isinstance(self._place, Tensor):
            return self._place[start:stop].to(self.device)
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
        if isinstance(self._place, Tensor):
            traffic["copied"] += self.size_bytes
            target[: self.size_bytes].copy_(self._place)
            return
        for start, chunk in self.chunks():
            target[start : start + chunk.numel()].copy_(chunk)

    def equals(self, actual: Tensor) -> bool:
        return all(torch.equal(actual[at : at + chunk.numel()], chunk) for at, chunk in self.chunks())

    def load(self) -> UntypedStorage:
        storage = torch.empty(self.size_bytes, dtype=torch.uint8, device=self.device).untyped_storage()
        self.copy_into(storage)
        return storage
