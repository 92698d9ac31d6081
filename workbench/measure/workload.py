"""Defines a workload, which is a subgraph or a whole step, and the `Runner` that runs either kind."""

from __future__ import annotations

import abc
import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import UntypedStorage
from torch.fx import GraphModule

from workbench.backends.backend import Backend
from workbench.compat.inductor import cuda_graph_steps
from workbench.diagnostics.source_lines import SourceLine
from workbench.distributed.collective_guard import CollectiveGuard
from workbench.dynamo.gradients import GradientSeeds
from workbench.split.subgraphs import Subgraph
from workbench.state import interrupts
from workbench.state.ambient import Ambient
from workbench.state.mutations import MutationTracker
from workbench.state.residents import Kinds

Results = Iterable[tuple[str, Any]]
"""Tensors and numbers by name."""
Around = Callable[[str], contextlib.AbstractContextManager[object]]
Context = Callable[[], contextlib.AbstractContextManager[object]]
"""Makes a context manager, such as ``torch.autocast(...)`` or a patch of a compiler's config."""
DriftRule = Callable[[UntypedStorage], bool]
"""Says whether a storage that is written to may keep its new values from one timed run to the next."""


def never(storage: UntypedStorage) -> bool:
    return False


class Execution(Protocol):
    """One run from the starting state. Only `forward` and the function from `backward` are timed."""

    def forward(self) -> None: ...

    def returned(self) -> Any:
        """What the forward pass has returned, as it is."""

    def outputs(self) -> Results: ...

    def backward(self) -> Callable[[], object]: ...

    def gradients(self) -> Results:
        """Yields each gradient in turn, and releases it before the next."""


@dataclass(frozen=True)
class Fallback:
    """A function whose graph the backend failed on, with an error that Dynamo takes for a graph break."""

    source: SourceLine
    error: str


class Compiled(abc.ABC):
    """A workload under one backend."""

    marks_graphs = False
    """Whether it has code outside graphs too, so that `with_call_ranges` puts a range around each graph."""

    @abc.abstractmethod
    def execution(self) -> contextlib.AbstractContextManager[Execution]: ...

    def first_call(self) -> contextlib.AbstractContextManager[object]:
        """A context for the first execution, in which a backend may finish compiling."""
        return contextlib.nullcontext()

    def code(self) -> str | None:
        """Returns the code that the backend generated."""
        return None

    def with_ranges(self) -> contextlib.AbstractContextManager[Compiled]:
        """Yields the same code with a profiler range around each node, symbol or kernel, if possible."""
        return contextlib.nullcontext(self)

    def with_call_ranges(self) -> contextlib.AbstractContextManager[object]:
        """Meanwhile, the very code that is timed has a range around each call that Inductor generated."""
        return contextlib.nullcontext()

    def graphs(self) -> list[GraphModule]:
        """Lists the graphs whose nodes the generated code refers to."""
        return []

    def constants_bytes(self) -> int:
        """The memory that the compiled code holds for itself, such as weights that freezing has folded."""
        return 0

    def fallbacks(self) -> list[Fallback]:
        """Lists the functions that run eagerly, as under ``torch.compile``, because the backend failed."""
        return []

    def confirm(self) -> None:  # noqa: B027
        """Raises if anything other than the backend's code has run in its place."""

    def recover(self) -> None:  # noqa: B027
        """Called on all ranks after an execution that failed on any."""

    def close(self) -> None:  # noqa: B027
        """Removes its entries from Dynamo's caches."""


class Workload(Protocol):
    title: str
    ambient: Ambient
    seeds: GradientSeeds
    is_whole_step: bool
    """Whether forward and backward are reported together, as the phase `step`."""
    to_trace: Sequence[Subgraph]
    """The equal subgraphs that it represents in the traced pass."""
    with_history: bool
    """Whether the history of its memory is wanted, besides the peak."""
    may_drift: DriftRule

    @property
    def mutations(self) -> MutationTracker: ...

    @property
    def has_backward(self) -> bool: ...

    def dry_run(self, backend: Backend | None = None) -> None:
        """Runs it once to fill `mutations` and `has_backward`, unless that has been done.

        It runs eagerly, or under `backend` if it doesn't fit in memory that way.
        """

    def kinds(self) -> Kinds:
        """Gives the category and module of the tensors that it reads."""

    def compile(self, backend: Backend, context: Context | None = None) -> Compiled: ...

    def changed_tensors(self) -> Results:
        """Gives the present values of the existing tensors that it writes to."""

    @property
    def lacking_results(self) -> Collection[str]:
        """The names of the baseline's results that have no counterpart here, and so can't be checked."""


def phases_of(workload: Workload) -> tuple[str, ...]:
    if workload.is_whole_step:
        return ("step",)
    return ("forward", "backward") if workload.has_backward else ("forward",)


class Runner:
    """Runs a compiled workload. After an error, `phase` is the one that raised it."""

    def __init__(self, workload: Workload, compiled: Compiled, context: Context | None = None) -> None:
        self.workload = workload
        self.compiled = compiled
        self.context = context or contextlib.nullcontext
        self.with_backward = workload.has_backward
        self._names = ("step", "step") if workload.is_whole_step else ("forward", "backward")
        self._backward_ambient = workload.ambient.for_backward()
        self.phase = self._names[0]
        self.guard = CollectiveGuard()

    def __call__(
        self,
        around: Around = contextlib.nullcontext,
        *,
        inspect: Callable[[str, Results], None] | None = None,
        seed: int | None = None,
    ) -> None:
        """Runs one forward pass and its backward pass. `around` encloses each of them, and nothing else."""
        interrupts.check()
        self.phase = self._names[0]
        if inspect is not None:
            self.workload.mutations.copies.undo_drift()
        try:
            # Only `_execute` holds the run's tensors. After a failure, the guard may need their memory.
            with cuda_graph_steps.one_step(), self.guard.execution() as start:
                self._execute(start, around, inspect, seed)
        except Exception:
            self.compiled.recover()
            raise

    def _execute(
        self,
        start: Callable[[], object],
        around: Around,
        inspect: Callable[[str, Results], None] | None,
        seed: int | None,
    ) -> None:
        with self.compiled.execution() as execution:
            if seed is not None:
                self.workload.mutations.random_state.reseed(seed)
            start()
            with self.workload.ambient.applied(), self.context(), around(self.phase):
                execution.forward()
            if inspect is not None:
                inspect(self.phase, itertools.chain(execution.outputs(), self.workload.changed_tensors()))
            if self.with_backward:
                self.phase = self._names[1]
                backward = execution.backward()
                # The ambient state comes second here, so that it turns the context's autocast off.
                with self.context(), self._backward_ambient.applied(), around(self.phase):
                    backward()
            if inspect is not None:
                inspect(self.phase, execution.gradients())
