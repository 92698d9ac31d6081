"""Counts torch's CPU allocations, as ``torch.cuda.memory_stats`` does for a GPU.

Torch reports them only to its profiler, which is too slow to leave on, and which misses frees of older
blocks and those on other threads. So `counting_allocator.cpp` wraps the allocator. It is compiled on first
use, which takes a few seconds, and is then kept in torch's cache folder.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch

from workbench.compat.runtime.allocations import Allocation
from workbench.errors import UnavailableError

_SOURCE = Path(__file__).with_name("counting_allocator.cpp")
_MOST_EVENTS = 2_000_000


@functools.cache
def _library() -> ctypes.CDLL:
    key = hashlib.sha256(repr((_SOURCE.read_bytes(), torch.__version__, torch.__file__)).encode()).hexdigest()
    path = Path(torch.hub.get_dir()).with_name("workbench") / f"counting_allocator_{key[:16]}.so"
    try:
        if not path.exists():
            _build(path)
        library = ctypes.PyDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"the counter of CPU memory can't be built or loaded ({error})") from error
    for name in ("current_bytes", "take_peak_bytes", "end_log"):
        getattr(library, name).restype = ctypes.c_int64
    library.add_block.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    library.remove_block.argtypes = [ctypes.c_void_p]
    library.restart_log.argtypes = [ctypes.c_int64]
    return library


def _build(path: Path) -> None:
    home = Path(torch.__file__).parent
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        built = Path(scratch, path.name)
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-shared", "-fPIC", str(_SOURCE)]
        command += [
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            f"-I{home / 'include'}",
        ]
        command += [f"-L{home / 'lib'}", "-lc10", f"-Wl,-rpath,{home / 'lib'}", "-o", str(built)]
        ended = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if ended.returncode:
            raise OSError(f"{command[0]} failed: {ended.stderr.strip()[:300]}")
        built.replace(path)  # Ranks that build it at the same time each rename a whole file.


class CpuCounter:
    """Counts from its creation until `close`. It raises UnavailableError if it can't."""

    def __init__(self) -> None:
        self._library = _library()
        if not self._library.install():
            raise UnavailableError("another library has replaced torch's CPU allocator")
        self._finalizers: list[weakref.finalize[[int], torch.UntypedStorage]] = []

    def close(self) -> None:
        for finalizer in self._finalizers:
            finalizer.detach()
        self._library.uninstall()

    def current_bytes(self) -> int:
        return int(self._library.current_bytes())

    def take_peak_bytes(self) -> int:
        """The peak since this was last called."""
        return int(self._library.take_peak_bytes())

    def include(self, storage: torch.UntypedStorage) -> int:
        """Counts a storage that is older than the counter, or mapped from a file. Gives the bytes added."""
        address, size_bytes = storage.data_ptr(), storage.nbytes()
        if not size_bytes or not self._library.add_block(address, size_bytes):
            return 0
        self._finalizers.append(weakref.finalize(storage, self._library.remove_block, address))
        return size_bytes

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """What this thread allocates inside isn't counted."""
        self._library.set_paused(1)
        try:
            yield
        finally:
            self._library.set_paused(0)

    def start_log(self) -> None:
        self._library.restart_log(_MOST_EVENTS)

    def take_log(self) -> list[Allocation] | None:
        """The allocations and frees since `start_log`, or None if there were too many to keep."""
        events = ctypes.POINTER(ctypes.c_int64)()
        count = self._library.end_log(ctypes.byref(events))
        fields = events[: 3 * count] if 0 < count < _MOST_EVENTS else []
        self._library.restart_log(0)
        found = [Allocation(*fields[at : at + 3], 0) for at in range(0, len(fields), 3)]  # type: ignore[call-arg]
        return found if count < _MOST_EVENTS else None
