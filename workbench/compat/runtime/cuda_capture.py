"""Captures CUDA graphs in such a way that a failure leaves the device usable, and destroys them on request.

``torch.cuda.graph`` does neither. If its capture fails, the side stream stays current. On torch 2.11 the
allocator and the default generator also go on capturing, so that every later random operator raises.
"""

from __future__ import annotations

import contextlib
import gc
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from workbench.errors import UnavailableError

_SYNCHRONIZED = "called a synchronizing CUDA operation"
_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
"""Streams are reused, because cuBLAS keeps a workspace for each one that it has seen."""
_failed_graphs: list[torch.cuda.CUDAGraph] = []
"""These are kept for good, because on torch 2.11 the allocator of pinned memory still points to them."""


class Capturer:
    """Owns a side stream, and all the graphs that were captured on it.

    The graphs of one stream share its cuBLAS workspace, which torch 2.13 frees when any of them is destroyed.
    So they are only ever destroyed together.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        idle = _idle_streams[device]
        # Torch hands out the same few streams in turn. Others who capture use those of the default priority.
        self._stream = idle.pop() if idle else torch.cuda.Stream(device, priority=-1)

    @contextlib.contextmanager
    def on_side_stream(self) -> Iterator[None]:
        """Runs the block on the stream of the captures, in order with the work before and after it."""
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    @contextlib.contextmanager
    def capturing(self, sharing_with: torch.cuda.CUDAGraph | None = None) -> Iterator[torch.cuda.CUDAGraph]:
        """Captures the block's kernels without running them. `sharing_with` lends its memory pool."""
        torch.cuda.synchronize(self._device)
        torch.cuda.empty_cache()  # A pool can't use the blocks that are cached outside it.
        with failure_contained(self._device), self._capture(sharing_with) as graph:
            yield graph

    def close(self) -> None:
        """Destroys the graphs. Each pool is returned to the driver unless a tensor in it is still alive."""
        _idle_streams[self._device].append(self._stream)
        destroy(self._graphs)

    @contextlib.contextmanager
    def _capture(self, sharing_with: torch.cuda.CUDAGraph | None) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle() if sharing_with is None else sharing_with.pool()
        with torch.cuda.stream(self._stream):
            # In the default mode, a call from another thread, such as a data loader's, would end the capture.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                yield graph
            except BaseException:
                # The first error is the one to report. Torch would also warn that the graph is empty.
                with contextlib.suppress(RuntimeError), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._end(graph, pool)
                raise
            self._end(graph, pool)

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            if not _owns_its_pool(graph):
                _failed_graphs.append(graph)
                _abandon_pool(self._device, pool)
            raise
        finally:
            if _owns_its_pool(graph):
                self._graphs.append(graph)


def _owns_its_pool(graph: torch.cuda.CUDAGraph) -> bool:
    """Whether the capture got far enough that destroying the graph releases its pool."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def stop_allocating_to(device: torch.device, pool: Any) -> None:
    """Tells the allocator that a failed capture is over. Torch 2.13 does that itself, and 2.11 doesn't."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def _abandon_pool(device: torch.device, pool: Any) -> None:
    stop_allocating_to(device, pool)
    # A later torch may release the pool of a failed capture itself, and a second release would abort.
    if torch.__version__ < "2.14":
        torch._C._cuda_releasePool(device.index, pool)


@contextlib.contextmanager
def failure_contained(device: torch.device) -> Iterator[None]:
    """Encloses anyone's capture. After a failure, it restores the current stream and the default generator.

    The garbage collector is off inside, because destroying an older graph invalidates a running capture.
    """
    stream, collects = torch.cuda.current_stream(device), gc.isenabled()
    gc.disable()
    try:
        yield
    except BaseException:
        with contextlib.suppress(RuntimeError):  # After a device assert every call fails, and nothing helps.
            torch.cuda.set_stream(stream)
            _take_generator_out_of_capture(device)
        raise
    finally:
        if collects:
            gc.enable()


def _take_generator_out_of_capture(device: torch.device) -> None:
    """Only the end of a successful capture does that. The seed and offset stay as they are."""
    scratch, capturer = torch.zeros(1, device=device), Capturer(device)
    try:
        with capturer._capture(None):
            scratch.add_(1)
    finally:
        capturer.close()


def destroy(graphs: list[torch.cuda.CUDAGraph]) -> None:
    """Empties the list and destroys its graphs now, whatever else refers to them."""
    if not graphs:
        return
    while graphs:
        graphs.pop().reset()
    with contextlib.suppress(RuntimeError):  # This fails after a device assert, which is reported elsewhere.
        torch.cuda.empty_cache()


@contextlib.contextmanager
def refusing_synchronization() -> Iterator[None]:
    """Raises UnavailableError if the block waits for the device, which would invalidate a capture."""
    mode = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Torch warns that the mode is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        yield
    except RuntimeError as error:
        if _SYNCHRONIZED not in str(error):
            raise
        raise UnavailableError(
            "This code waits for the GPU, as item(), nonzero() and copies to or from the CPU do. "
            "A CUDA graph can't record that."
        ) from error
    finally:
        torch.cuda.set_sync_debug_mode(mode)
