"""Describes the subgraphs of a graph at one set of shapes, and collects what is needed to replay them.

The subgraphs get their real inputs by running one after another on the graph's recorded inputs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from workbench.compat.fx import graph_meta
from workbench.compat.runtime import autograd, subclasses
from workbench.compat.runtime.dispatch import plain_parts, storages_in, unobserved
from workbench.compat.runtime.profiling import settled_time_s
from workbench.distributed import collective_guard, lockstep
from workbench.dynamo import gradients
from workbench.dynamo.captured import GraphUse
from workbench.errors import RankLostError, describe
from workbench.repro.blueprint import InputRecipe, recipes_for
from workbench.split import fingerprint
from workbench.split.fx_subgraph import FxSubgraph, run_subgraphs
from workbench.state.ambient import Ambient
from workbench.state.mutations import MutationTracker
from workbench.state.snapshot import Snapshot
from workbench.state.tensor_store import TensorStore


@dataclass(frozen=True, eq=False)
class Subgraph:
    id: str
    graph: str
    fx: FxSubgraph
    ambient: Ambient
    shapes: str
    calls: int
    backward_calls: int
    calls_overlap: bool
    """Whether it ran again while an earlier call's activations were waiting for backward."""
    gradient_outputs: tuple[int, ...]
    """The outputs that the backward pass starts from. It is empty if there is no backward pass."""
    family: str
    """Subgraphs of one family can share compiled code, if their sizes allow it."""
    fingerprint: str
    recipes: list[Any]
    """How to make inputs like the real ones."""

    @property
    def title(self) -> str:
        return f"{self.id} ({self.fx.label})"


@dataclass(frozen=True, eq=False)
class Replay:
    """A subgraph and its inputs. The first of equal ones is timed for all of them."""

    subgraph: Subgraph
    inputs: Snapshot
    rough_cost_s: float


@dataclass
class _Observation:
    """The facts about a subgraph that one run reveals."""

    kinds: list[Any] = field(default_factory=list)
    sizes: list[Any] = field(default_factory=list)
    shapes: str = ""
    recipes: list[Any] = field(default_factory=list)
    record: gradients.GradientRecord = field(default_factory=gradients.GradientRecord)

    def note_inputs(self, fx: FxSubgraph, inputs: Sequence[Any]) -> None:
        self.kinds, self.sizes = fingerprint.kinds_of(inputs), fingerprint.sizes_of(inputs)
        data = [
            value
            for node, value in zip(fx.inputs, inputs, strict=True)
            if not graph_meta.is_weight(node) and not graph_meta.is_wrapped_float(node)
        ]
        data = [value for value in data if not subclasses.is_mesh(value)] or list(inputs)
        self.shapes = ", ".join(map(_shape_text, data))
        weights = (v for v in inputs if subclasses.is_distributed(v) and not any(v is d for d in data))
        if sharded := dict.fromkeys(map(_shape_text, weights)):
            self.shapes += f"; weights {', '.join(sharded)}"


class SplitGraph:
    """The subgraphs of one graph at one set of shapes. One run describes them, and a second saves inputs.

    `backward` overrides what was recorded of the backward pass, unless it is None.
    """

    def __init__(
        self,
        graph: str,
        use: GraphUse,
        whole: FxSubgraph,
        fx_subgraphs: list[FxSubgraph],
        first_number: int,
        backward: bool | None,
    ) -> None:
        self.use = use
        self.error: str | None = None
        self._graph, self._whole, self._fx_subgraphs, self._backward = graph, whole, fx_subgraphs, backward
        self._seen = {fx: _Observation() for fx in (whole, *fx_subgraphs)}
        self._written: list[torch.UntypedStorage] = []
        try:
            with lockstep.attempt("a run of the subgraphs"):
                self._observe()
        except RankLostError:
            raise
        except Exception as error:
            self.error = describe(error)
            if len(fx_subgraphs) == 1 and backward is not False:  # A backend may run what eager can't.
                self._seen[fx_subgraphs[0]].record.outputs = set(use.gradients.outputs)
        self.subgraphs = [
            self._subgraph(f"{graph}.s{first_number + n}", fx) for n, fx in enumerate(fx_subgraphs)
        ]
        # Totals join their rows on the id, so the graph needs a different id for each set of shapes.
        whole_id = f"{graph}.from-s{first_number}" if first_number else graph
        self.unsplit = self.subgraphs[0] if len(fx_subgraphs) == 1 else self._subgraph(whole_id, whole)

    def replays(
        self, wanted: Sequence[Subgraph], tensor_store: TensorStore, *, without_inputs: bool = False
    ) -> dict[Subgraph, Replay]:
        """Gives a replay of each of `wanted`.

        With `without_inputs`, the replays are only listed and never run, so their own inputs aren't saved.
        """
        if (
            without_inputs
            or not lockstep.anyone("the inputs of the subgraphs", wanted)
            or self.error is not None
        ):
            return {subgraph: Replay(subgraph, self.use.inputs, 0.0) for subgraph in wanted}
        by_fx = {subgraph.fx: subgraph for subgraph in wanted}
        found = {}

        def run(fx: FxSubgraph, inputs: list[Any]) -> Sequence[Any]:
            if fx not in by_fx:
                return _finished(fx, inputs)
            snapshot = (
                self.use.inputs
                if len(self._fx_subgraphs) == 1
                else Snapshot(inputs, tensor_store, self._is_stable)
            )
            start = settled_time_s()
            outputs = _finished(fx, inputs)
            found[by_fx[fx]] = Replay(by_fx[fx], snapshot, settled_time_s() - start)
            return outputs

        with self._undoing_writes() as (inputs, mutations):
            mutations.expect_writes(self._written)
            run_subgraphs(self._whole, self._fx_subgraphs, inputs, run)
        return found

    def _observe(self) -> None:
        def run(fx: FxSubgraph, inputs: list[Any]) -> Sequence[Any]:
            seen, start = self._seen[fx], autograd.next_position()
            seen.note_inputs(fx, inputs)
            with unobserved():
                seen.recipes = recipes_for(inputs)
            versions = [isinstance(value, Tensor) and autograd.version_of(value) for value in inputs]
            outputs = _finished(fx, inputs)
            for recipe, value, version in zip(seen.recipes, inputs, versions, strict=True):
                if isinstance(recipe, InputRecipe):
                    recipe.is_written = autograd.version_of(value) != version
            seen.sizes += fingerprint.sizes_of(outputs)
            gradients.mark_outputs(outputs, start, seen.record)
            return outputs

        with self._undoing_writes() as (inputs, mutations), mutations.dry_running():
            self._seen[self._whole].note_inputs(self._whole, inputs)
            outputs = run_subgraphs(self._whole, self._fx_subgraphs, inputs, run)
        # An optimizer's graph holds the state that it updates as attributes, and not among its inputs.
        shared = [*self.use.inputs.borrowed(), *storages_in(graph_meta.attributes_of(self._whole.module))]
        self._written = [storage for storage in shared if mutations.writes_to(storage)]
        roots = {i for i, value in enumerate(outputs) if isinstance(value, Tensor) and value.requires_grad}
        if not self._backward:
            roots &= self.use.gradients.outputs if self._backward is None else set()
        self._seen[self._whole].record.outputs = roots
        gradients.trace_backward(outputs[index] for index in roots)

    @contextlib.contextmanager
    def _undoing_writes(self) -> Iterator[tuple[list[Any], MutationTracker]]:
        with collective_guard.CollectiveGuard().started(), contextlib.closing(TensorStore()) as tensor_store:
            inputs, mutations = self.use.inputs.load().fresh(), MutationTracker(tensor_store)
            try:
                with self.use.ambient.applied():
                    yield inputs, mutations
            finally:
                mutations.restore()

    def _is_stable(self, tensor: Tensor) -> bool:
        stable = {id(storage) for storage in self.use.inputs.borrowed()} - {id(s) for s in self._written}
        return all(id(part.untyped_storage()) in stable for part in plain_parts(tensor))

    def _subgraph(self, id: str, fx: FxSubgraph) -> Subgraph:
        seen, use = self._seen[fx], self.use
        outputs = tuple(sorted(seen.record.outputs))
        passes = use.calls if self._backward else use.gradients.passes
        family = fingerprint.digest(fingerprint.structure(fx.module), seen.kinds, repr(use.ambient))
        return Subgraph(
            id=id,
            graph=self._graph,
            fx=fx,
            ambient=use.ambient,
            shapes=seen.shapes,
            calls=use.calls,
            backward_calls=passes if outputs else 0,
            calls_overlap=bool(outputs) and use.gradients.most_waiting > 1,
            gradient_outputs=outputs,
            family=family,
            recipes=seen.recipes,
            fingerprint=fingerprint.digest(family, seen.sizes, outputs, self.error and id),
        )


def _finished(fx: FxSubgraph, inputs: Sequence[Any]) -> list[Any]:
    return list(map(subclasses.awaited, fx(inputs)))


def _shape_text(value: Any) -> str:
    if not isinstance(value, Tensor):
        return str(value) if isinstance(value, int | float) else type(value).__name__
    sizes = "nested" if value.is_nested else ", ".join(map(str, value.shape))
    text = f"{str(value.dtype).removeprefix('torch.')}[{sizes}]"
    shards = subclasses.shards_of(value)
    return f"{text} {shards.placement} (local {list(shards.local_shape)})" if shards else text
