"""Simulates what ``fully_shard`` allocates and frees around each unit, with its default settings.

It follows the states of torch's FSDPParamGroup and the order of their buffers, which determines the peak. In
forward, an all-gather buffer stays allocated after it is copied out. In backward, the next unit is gathered
while the current one runs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench.prediction.fsdp_units import Unit, Weight
from workbench.prediction.hook_events import HookEvent, Moment
from workbench.record.memory_history import GRADIENTS, PARAMETERS, TEMPORARIES, Block, Origin, Revision


@dataclass(eq=False)
class _State:
    unit: Unit
    reshards: bool
    phase: Moment | None = None
    gathering: Block | None = None
    gathered: Block | None = None
    gradients: dict[Weight, Block] = field(default_factory=dict)
    gradients_until: float = 0
    """The tick at which the step frees these gradients."""
    reduced_until: dict[Weight, float] = field(default_factory=dict)
    forward_positions: list[int] = field(default_factory=list)
    """The unit's positions in the order of forward calls."""


class ShardedModel:
    """A root module and its units, the root first. `has_scratch` adds the copies that only the CPU makes."""

    def __init__(
        self, units: Sequence[Unit], revision: Revision, *, reshards: bool, has_scratch: bool
    ) -> None:
        self._revision, self._has_scratch = revision, has_scratch
        # Backward needs the root right after forward, so the root stays gathered.
        self._states = {unit.called_as: _State(unit, reshards and unit is not units[0]) for unit in units}
        self._weights = {id(w.tensor): (s, w) for s in self._states.values() for w in s.unit.weights}
        self._outermost: _State | None = None
        self._order: list[_State] = []
        self._last_gather: Block | None = None
        self._last_scatter: Block | None = None
        self._taken: set[Block] = set()
        self._is_in_backward = False

    def follow(self, event: HookEvent) -> None:
        moment, state = event.moment, self._states.get(event.subject)
        if moment is Moment.END_OF_BACKWARD and self._is_in_backward:
            self._finish()
        elif moment is Moment.GRADIENT and event.subject in self._weights and event.gradient:
            self._add_gradient(*self._weights[event.subject], event.gradient)
        elif state is None:
            pass
        elif moment is Moment.PRE_FORWARD:
            self._pre_forward(state)
        elif moment is Moment.POST_FORWARD:
            self._post_forward(state, event.in_backward)
        elif moment is Moment.PRE_BACKWARD:
            self._pre_backward(state)
        elif moment is Moment.POST_BACKWARD:
            self._post_backward(state)

    def _pre_forward(self, state: _State) -> None:
        # The phase is PRE_BACKWARD when a checkpoint recomputes the unit.
        if state.phase is not Moment.PRE_BACKWARD:
            state.phase, self._outermost = Moment.PRE_FORWARD, self._outermost or state
        self._gather(state)
        self._copy_out(state)

    def _post_forward(self, state: _State, in_backward: bool) -> None:
        if state.phase is Moment.PRE_BACKWARD:
            return
        state.phase = None
        if not in_backward and state.unit.weights:
            if state.reshards:
                self._reshard(state)
            state.forward_positions.append(len(self._order))
            self._order.append(state)
        if self._outermost is state:
            self._revision.free(self._last_gather)
            self._outermost = self._last_gather = None

    def _pre_backward(self, state: _State) -> None:
        self._is_in_backward = True
        if state.phase is not Moment.PRE_BACKWARD:
            state.phase = Moment.PRE_BACKWARD
            self._gather(state)
            self._copy_out(state)
            if state.forward_positions and (position := state.forward_positions.pop()):
                self._gather(self._order[position - 1])

    def _add_gradient(self, state: _State, weight: Weight, gradient: Block) -> None:
        """Records a weight's unsharded gradient.

        In a single process, a later backward pass adds to the first pass's gradient. FSDP has freed that by
        then, so the later pass allocates a new one.
        """
        state.gradients_until = max(state.gradients_until, gradient.died)
        if weight in state.gradients:
            return
        if gradient in self._taken:
            gradient = self._revision.add(
                Block(weight.size_bytes, origin=gradient.origin, category=GRADIENTS)
            )
        self._taken.add(gradient)
        state.gradients[weight] = gradient

    def _post_backward(self, state: _State) -> None:
        state.phase, revision = Moment.POST_BACKWARD, self._revision
        if not state.unit.weights:
            return
        self._reshard(state)
        revision.free(self._last_scatter)
        self._last_scatter = None
        if not (weights := [weight for weight in state.unit.weights if weight in state.gradients]):
            return
        size_bytes = sum(weight.padded_bytes for weight in weights)
        self._last_scatter = self._add(state, size_bytes, TEMPORARIES, "FSDP's reduce-scatter buffer")
        uneven_bytes = sum(w.padded_bytes for w in weights if w.padded_bytes != w.size_bytes)
        self._scratch(state, uneven_bytes, "padded gradients")
        # torch holds on to the last gradient until the collective is under way.
        *others, last = (state.gradients[weight] for weight in weights)
        revision.free(*others)
        shards = self._add(state, sum(w.shard_bytes for w in weights), GRADIENTS, "sharded by FSDP")
        self._scratch(state, size_bytes)
        revision.free(last)
        if new := [weight for weight in weights if state.reduced_until.get(weight, -1) < revision.now]:
            state.reduced_until.update(dict.fromkeys(new, state.gradients_until))
            revision.free_at(state.gradients_until, shards)
        else:
            revision.free(shards)
        state.gradients, state.gradients_until = {}, 0

    def _finish(self) -> None:
        for state in self._states.values():
            if state.phase is not Moment.POST_BACKWARD:
                self._post_backward(state)
            self._revision.free(state.gathering)
            state.phase, state.gathering, state.forward_positions = None, None, []
        self._revision.free(self._last_scatter)
        self._order, self._outermost, self._last_scatter, self._is_in_backward = [], None, None, False

    def _gather(self, state: _State) -> None:
        if state.unit.weights and state.gathering is None and state.gathered is None:
            size_bytes = sum(weight.padded_bytes for weight in state.unit.weights)
            state.gathering = self._add(state, size_bytes, TEMPORARIES, "FSDP's all-gather buffer")
            self._scratch(state, size_bytes)

    def _copy_out(self, state: _State) -> None:
        buffer = state.gathering
        if buffer is None:
            return
        state.gathered = self._add(state, buffer.size_bytes, PARAMETERS, "gathered by FSDP")
        state.gathering = None
        if state.phase is Moment.PRE_FORWARD:
            buffer, self._last_gather = self._last_gather, buffer
        self._revision.free(buffer)

    def _reshard(self, state: _State) -> None:
        self._revision.free(state.gathered)
        state.gathered = None

    def _scratch(self, state: _State, size_bytes: int, what: str = "gloo's scratch") -> None:
        if self._has_scratch:
            self._revision.free(self._add(state, size_bytes, TEMPORARIES, what))

    def _add(self, state: _State, size_bytes: int, category: str, what: str) -> Block:
        origin = Origin(state.unit.path, frames=what)
        return self._revision.add(Block(size_bytes, origin=origin, category=category))
