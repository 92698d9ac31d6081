"""Finds FSDP1 wrappers that Dynamo can't trace into, and which therefore silently run eagerly."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence

from torch.nn import Module

from workbench import units
from workbench.compat.distributed import parallel
from workbench.compat.dynamo import tracing
from workbench.diagnostics import source_lines
from workbench.record.schema import Finding

_FIX = "Wrap it with FullyShardedDataParallel(..., use_orig_params=True), or move to fully_shard."
_NO_GRAPHS = Finding(
    "no-graphs", "error", "No graph was captured: FSDP hides the parameters from Dynamo.", _FIX
)


class FsdpCheck:
    def __init__(self) -> None:
        self._found: list[Finding] = []
        self._covered: set[int] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with parallel.announcing_fsdp1(self._check):
            yield

    def _check(self, wrapper: Module) -> None:
        if id(wrapper) in self._covered or not parallel.hides_parameters(wrapper):
            return
        inner = tracing.uncompiled(wrapper.module)
        self._covered.update(map(id, wrapper.modules()))
        nested = sum(map(parallel.is_machinery, inner.modules()))
        also = f", with {units.counted(nested, 'more wrapper')} inside it" if nested else ""
        message = (
            f"{type(inner).__name__} is wrapped in FSDP with use_orig_params=False{also}. "
            "Dynamo can't trace such a module, so it runs eagerly under every backend."
        )
        code = getattr(inspect.unwrap(type(inner).forward), "__code__", None)
        place = (
            (code.co_filename, code.co_firstlineno)
            if code and not source_lines.is_torch_file(code.co_filename)
            else ()
        )
        self._found.append(Finding("fsdp-use-orig-params", "error", message, _FIX, *place))

    def explaining(self, findings: Sequence[Finding]) -> list[Finding]:
        """Adds its findings to `findings`. If FSDP is why there is no graph, they replace the symptoms."""
        if not self._found or all(finding.code != "no-graphs" for finding in findings):
            return [*self._found, *findings]
        return [
            *self._found,
            _NO_GRAPHS,
            *(f for f in findings if f.code not in ("no-graphs", "graph-break")),
        ]
