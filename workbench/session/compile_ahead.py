"""Compiles the whole step with Inductor on spare cores, while its subgraphs are measured.

A process is forked when Dynamo has traced a large graph. It compiles that graph into Inductor's cache, and
the comparison of the whole step finds it there. The process never runs the user's code.
"""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import psutil
from torch.fx import GraphModule

from workbench.backends.backend import Backend
from workbench.backends.spare_process import SpareProcess
from workbench.backends.warmup import has_a_spare_core
from workbench.compat.dynamo import compile_phases
from workbench.compat.inductor import compilers, forked_compile, provenance
from workbench.compat.inductor.forked_compile import ForkedCompile
from workbench.measure.outcome import Outcomes
from workbench.record.schema import Finding
from workbench.split import blocks
from workbench.split.fx_subgraph import operations
from workbench.state import host_memory, interrupts

FEWEST_NODES = 150
"""A smaller graph compiles too quickly to repay loading it from the cache."""


class CompileAhead:
    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self._label = next((label for label, b in backends.items() if b.name == "inductor"), None)
        self._backends = backends
        self._process: SpareProcess[ForkedCompile] | None = None
        self._code: str | None = None
        self._has_backward = False
        self._result: ForkedCompile | None = None
        self._waited_s = self._loaded_s = 0.0
        self._own_hits = self._other_hits = 0

    def offer(
        self,
        module: GraphModule,
        examples: Sequence[Any],
        *,
        has_backward: bool,
        annotates: bool,
        settle: Callable[[], None],
    ) -> None:
        """Is called as Dynamo's backend would be. `settle` waits for the other threads that compile."""
        if self._label is None or self._code is not None or not _is_worthwhile(module):
            return
        compiler = self._backends[self._label].compile
        assert compiler is not None
        self._code, self._has_backward = module.code, has_backward

        def compile() -> None:
            with provenance.commenting([]), forked_compile.with_backward_at_once(has_backward):
                compiler(provenance.annotate(module) if annotates else module, examples)

        settle()
        with interrupts.deferred(), contextlib.suppress(OSError):
            self._process = SpareProcess(lambda: forked_compile.compile_in_child(compile))

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._process is None else self._process.paused()

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.close()

    @contextlib.contextmanager
    def taking_over(self) -> Iterator[Mapping[str, Backend]]:
        """Gives the backends for the whole step. Inductor's waits for the process at its graph."""
        if self._label is None or self._process is None:
            yield self._backends
            return
        try:
            yield {
                **self._backends,
                self._label: dataclasses.replace(self._backends[self._label], compile=self._compile),
            }
        finally:
            self.close()

    def correct(self, outcomes: Outcomes) -> list[Finding]:
        """Puts the compile time of the other process in place of the time spent on waiting and loading."""
        outcome = outcomes.get(self._label or "")
        if outcome is None or (step := outcome.phases["step"]).compile_s is None or not self._waited_s:
            return []
        phases_s = Counter(outcome.compile_phases)
        if self._result is None or not self._own_hits:  # It was compiled again, with kernels from the cache.
            changes_s, step.compile_cached = {"backend": -self._waited_s}, True
        else:
            changes_s = dict(self._result.phases_s)
            changes_s["backend"] = changes_s.get("backend", 0) - self._waited_s - self._loaded_s
            step.compile_cached = self._result.was_cached or self._other_hits > 0
        phases_s.update(changes_s)
        outcome.compile_phases = {phase: time_s for phase, time_s in phases_s.items() if time_s > 0}
        step.compile_s = max(step.compile_s + sum(changes_s.values()), 0)
        message = (
            f"{self._label} compiled the whole step on spare cores, while the subgraphs were measured. So "
            "its "
            "compile time is estimated from the processor time that it used."
        )
        fix = "To time the compile by itself, pass compile_ahead=False."
        return [] if step.compile_cached else [Finding("compile-estimated", "info", message, fix)]

    def _compile(self, module: GraphModule, examples: Sequence[Any]) -> Any:
        assert self._label is not None
        compiler = self._backends[self._label].compile
        assert compiler is not None
        start_s, hits = time.perf_counter(), compilers.cache_hits()
        if self._process is None or module.code != self._code:
            compiled = compiler(module, examples)
            self._other_hits += compilers.cache_hits() - hits
            return compiled
        self._result, self._process = self._process.result(), None
        self._waited_s = time.perf_counter() - start_s
        if self._result is None:
            return compiler(module, examples)
        with compile_phases.unreported(), forked_compile.with_backward_at_once(self._has_backward):
            compiled = compiler(module, examples)
        self._loaded_s = time.perf_counter() - start_s - self._waited_s
        self._own_hits = compilers.cache_hits() - hits
        return compiled


def _is_worthwhile(module: GraphModule) -> bool:
    """A graph without repeated blocks is hardly larger than its subgraphs, which are compiled meanwhile."""
    nodes = operations(module)
    return (
        sys.platform == "linux"
        and len(nodes) >= FEWEST_NODES
        and has_a_spare_core()
        and forked_compile.can_share_results()
        and bool(blocks.repeated_blocks(nodes))
        and host_memory.has_room_for(psutil.Process().memory_info().rss, 0.25)
    )
