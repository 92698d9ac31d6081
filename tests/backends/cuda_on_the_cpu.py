"""Imitates CUDA's streams and graphs on the CPU, with the faults of torch 2.11 after a failed capture.

A capture notes the operators and leaves older tensors unchanged. A replay repeats the operators on the same
memory, without any Python of the captured code. This tests the workbench's logic, and says nothing of a GPU.
"""

import contextlib
import gc
import itertools
from collections import defaultdict

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from workbench.compat.runtime import cuda_capture


class Stream:
    def __init__(self, device=None, priority=0):
        pass

    def wait_stream(self, other):
        pass


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.is_valid = [], [], True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default:
            self.is_valid = False
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        for argument, value in zip(func._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                storages = [tensor.untyped_storage() for tensor in tree_leaves(value)]
                self.overwritten += [(storage, storage.clone()) for storage in storages]
        random_state = torch.get_rng_state()
        result = func(*args, **kwargs)
        torch.set_rng_state(random_state)
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((func, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result))))
        return result


class _SyncCheck(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing CUDA operation")
        return func(*args, **(kwargs or {}))


class Graph:
    def __init__(self, cuda):
        self._cuda, self._capture, self._has_ended = cuda, None, False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        cuda = self._cuda
        assert cuda.stream is not cuda.default_stream
        cuda.collector_was_on.append(gc.isenabled())
        cuda.generator_is_capturing, self._pool = True, pool
        cuda.allocating_to.add(pool)
        cuda.pool_users[pool] += 1
        self._capture = _Capture().__enter__()

    def capture_end(self):
        self._capture.__exit__(None, None, None)
        for storage, before in reversed(self._capture.overwritten):
            storage.copy_(before)
        if not self._capture.is_valid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        self._cuda.allocating_to.remove(self._pool)
        self._cuda.generator_is_capturing, self._has_ended = False, True

    def pool(self):
        if not self._has_ended:
            raise RuntimeError("there was no successful capture")
        return self._pool

    def replay(self):
        self.pool()
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            for func, args, kwargs, recorded in self._capture.calls:
                for old, new in zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=True):
                    if old is not None:
                        old.copy_(new)

    def reset(self):
        if self._has_ended:
            self._cuda.pool_users[self._pool] -= 1
        self._capture, self._has_ended = None, False


class Cuda:
    def __init__(self, monkeypatch):
        self.stream = self.default_stream = Stream()
        self.generator_is_capturing = False
        self.allocating_to, self.pool_users = set(), defaultdict(int)
        self.collector_was_on = []
        """Has an entry for each capture that began."""
        self.sync_check = None
        replacements = {
            "Stream": Stream,
            "CUDAGraph": lambda: Graph(self),
            "graph": self._graph,
            "graph_pool_handle": itertools.count(1).__next__,
            "current_stream": lambda device=None: self.stream,
            "set_stream": lambda stream: setattr(self, "stream", stream),
            "stream": self._on_stream,
            "synchronize": lambda device=None: None,
            "empty_cache": lambda: None,
            "get_sync_debug_mode": lambda: 2 if self.sync_check else 0,
            "set_sync_debug_mode": self._set_sync_debug_mode,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", self._end_allocating, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_releasePool", self._release_pool, raising=False)
        monkeypatch.setattr(cuda_capture, "_idle_streams", defaultdict(list))
        monkeypatch.setattr(cuda_capture, "_failed_graphs", [])

    @property
    def captures(self):
        return len(self.collector_was_on)

    @property
    def reserved_pools(self):
        return [pool for pool, users in self.pool_users.items() if users]

    @contextlib.contextmanager
    def _on_stream(self, stream):
        outer, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = outer

    @contextlib.contextmanager
    def _graph(self, graph, stream, pool=None):
        """As in torch, the stream isn't restored if the capture's end raises."""
        outer, self.stream = self.stream, stream
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()
            self.stream = outer

    def _set_sync_debug_mode(self, mode):
        if self.sync_check:
            self.sync_check.__exit__(None, None, None)
        self.sync_check = _SyncCheck().__enter__() if mode in ("error", 2) else None

    def _end_allocating(self, device, pool):
        if pool not in self.allocating_to:
            raise RuntimeError("not currently recording to this pool")
        self.allocating_to.remove(pool)

    def _release_pool(self, device, pool):
        self.pool_users[pool] -= 1
