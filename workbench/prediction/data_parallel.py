"""Predicts one rank's memory under DDP and FSDP, by editing the memory history of a single process.

No process group is needed. The number of ranks affects only the sizes of the shards.
"""

from __future__ import annotations

import dataclasses
import numbers
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from workbench import units as wording
from workbench.compat.dynamo.tracing import uncompiled
from workbench.compat.runtime.fake_tensors import Fakes
from workbench.errors import OptionError
from workbench.prediction import fsdp_units, optimizers
from workbench.prediction.fsdp import ShardedModel
from workbench.prediction.fsdp_units import Unit, UnitChoice, Weight
from workbench.prediction.hook_events import HookEventTracker, Moment
from workbench.record.memory_history import (
    BEFORE,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    TEMPORARIES,
    Block,
    History,
    Origin,
    Revision,
)
from workbench.record.schema import Finding

DDP, FSDP, FSDP_NO_RESHARD = "ddp", "fsdp", "fsdp-no-reshard"


@dataclass(frozen=True)
class EstimatedWorld:
    size: int
    units: list[UnitChoice] | None
    """The modules to shard. None means the model's repeated blocks."""

    @classmethod
    def of(cls, world_size: int, units: UnitChoice | Sequence[UnitChoice] | None) -> EstimatedWorld:
        if isinstance(world_size, bool) or not isinstance(world_size, numbers.Integral) or world_size < 1:
            raise OptionError(f"world_size must be a whole number of ranks, 1 or more, not {world_size!r}.")
        return cls(int(world_size), fsdp_units.choices_in(units))


class Rank:
    """Models the first rank of a step that `tracker` recorded. `modules` are those that the step called."""

    def __init__(
        self,
        world: EstimatedWorld,
        modules: Sequence[Module],
        tracker: HookEventTracker,
        fakes: Fakes,
        alone: History,
    ) -> None:
        self._world, self._tracker, self._fakes, self._alone = world, tracker, fakes, alone
        self._uses_gloo = tracker.device().type == "cpu"
        self._called = {event.subject for event in tracker.hook_events}
        self.models = self._models(modules)
        """The FSDP units of each root module. Each list starts with the root."""
        self._weights = [weight for model in self.models for unit in model for weight in unit.weights]
        trained = {e.subject for e in tracker.hook_events if e.moment is Moment.GRADIENT}
        self.steps = {
            optimizer: optimizers.step_on_shards(optimizer, self._weights, trained, fakes)
            for optimizer in dict.fromkeys(tracker.optimizers)
        }

    def _models(self, modules: Sequence[Module]) -> list[list[Unit]]:
        held = [m for m in dict.fromkeys(map(uncompiled, modules)) if next(m.parameters(), None) is not None]
        inner = {part for module in held for part in module.modules() if part is not module}
        if not (roots := [module for module in held if module not in inner]):
            raise OptionError("world_size= needs a module with parameters to wrap, and the step calls none.")
        named = self._world.units and fsdp_units.named_blocks(roots, self._world.units, self._can_be_unit)
        if len(roots) > 1 and self._are_one_model(roots):
            roots = [torch.nn.ModuleList(roots)]
        models = []
        for root in roots:
            blocks = fsdp_units.repeated_blocks(root, self._can_be_unit) if named is None else named
            called_as = id(root) if id(root) in self._called else id(self._tracker.function)
            models.append(fsdp_units.units_of(Unit(root, None, called_as), blocks, self._make_weight))  # type: ignore[arg-type]
        return models

    def _are_one_model(self, roots: Sequence[Module]) -> bool:
        """Whether the roots form one model, like layers that a function loops over.

        A teacher and its student, in contrast, are separate models.
        """
        uses = Counter(
            id(self._fakes.substitute_for(weight)) for root in roots for weight in root.parameters()
        )
        return max(uses.values()) > 1 or any(
            not fsdp_units.repeated_blocks(root, self._can_be_unit, listed_only=True)
            for root in fsdp_units.alike(roots)
        )

    def _can_be_unit(self, module: Module) -> bool:
        """A module can be an FSDP unit if the step calls it, or doesn't use its parameters at all."""
        if id(module) in self._called:
            return True
        is_read = self._tracker.blocks_of(
            [self._fakes.substitute_for(weight) for weight in module.parameters()]
        )
        return not is_read and type(module).forward is not Module.forward

    def _make_weight(self, tensor: Tensor, module: str | None) -> Weight:
        return Weight(self._fakes.substitute_for(tensor), module, self._world.size)

    def histories(self) -> dict[str, History]:
        return {DDP: self._under_ddp(), **self._under_both_fsdp_modes(has_scratch=self._uses_gloo)}

    def _under_both_fsdp_modes(self, *, has_scratch: bool) -> dict[str, History]:
        return {
            label: self._under_fsdp(reshards=label == FSDP, has_scratch=has_scratch)
            for label in (FSDP, FSDP_NO_RESHARD)
        }

    def _under_ddp(self) -> History:
        revision = self._with_weights(sharded=False)
        bucket_bytes = sum(weight.size_bytes for weight in self._weights if weight.tensor.requires_grad)
        revision.add_resident(Block(bucket_bytes, origin=Origin(frames="DDP's buckets"), category=GRADIENTS))
        roots = {model[0].called_as: model[0].module for model in self.models}
        for event in self._tracker.hook_events:
            if event.moment is Moment.PRE_FORWARD and event.subject in roots:
                revision.now = event.tick
                size_bytes = sum(b.numel() * b.element_size() for b in roots[event.subject].buffers())
                origin = Origin(frames="DDP's broadcast of buffers")
                revision.free(revision.add(Block(size_bytes, origin=origin, category=TEMPORARIES)))
        return revision.history()

    def _under_fsdp(self, *, reshards: bool, has_scratch: bool) -> History:
        revision = self._with_weights(sharded=True)
        models = [ShardedModel(m, revision, reshards=reshards, has_scratch=has_scratch) for m in self.models]
        for event in self._tracker.hook_events:
            revision.now = event.tick
            for model in models:
                model.follow(event)
        self._shard_optimizers(revision)
        return revision.history()

    def _with_weights(self, *, sharded: bool) -> Revision:
        """Starts a revision with all the weights, as a rank also holds and communicates the unused ones."""
        revision = Revision(self._alone)
        revision.remove(self._tracker.blocks_of([weight.tensor for weight in self._weights]))
        for weight in self._weights:
            size_bytes = weight.shard_bytes if sharded else weight.size_bytes
            revision.add_resident(Block(size_bytes, origin=Origin(weight.module), category=PARAMETERS))
        return revision

    def _shard_optimizers(self, revision: Revision) -> None:
        alone = self._alone
        revision.remove(block for block in alone.blocks if block.category == OPTIMIZER)
        for step in self.steps.values():
            for block in step.history.blocks:
                if block.born == BEFORE and block.category == OPTIMIZER:
                    revision.add_resident(dataclasses.replace(block))
        for optimizer, (start, end) in zip(self._tracker.optimizers, alone.optimizer, strict=True):
            # The forward and backward passes of a closure come first, and are kept.
            revision.now = max([start, *(last for _, last in alone.backward if last <= end)])
            revision.remove(block for block in alone.blocks if revision.now <= block.born < end)
            revision.insert(self.steps[optimizer].history)

    def findings(self) -> Iterator[Finding]:
        units = [unit for model in self.models for unit in model]
        if blocks := Counter(
            type(u.module).__name__ for model in self.models for u in model[1:] if u.weights
        ):
            names = wording.listed([f"{count} × {name}" for name, count in blocks.items()], 120)
            message = (
                f"The estimate assumes fully_shard, with its default settings, on {names}, and on "
                f"{self._roots()}."
            )
            yield Finding("fsdp-units", "info", message, "Pass fsdp_units= to shard other modules.")
        else:
            message = (
                f"The estimate assumes fully_shard on {self._roots()} only, which gathers all parameters at "
                "once."
            )
            severity = "warning" if self._world.units is None else "info"
            fix = "Name the blocks that you will shard, as in fsdp_units=[Block] or fsdp_units='layers.*'."
            yield Finding("fsdp-units", severity, message, fix)  # type: ignore[arg-type]
        if why := next(filter(None, map(_why_fsdp_refuses, units)), None):
            fix = "The estimate assumes that you fix this without changing any sizes."
            yield Finding("fsdp-refuses", "warning", f"fully_shard will refuse this model: {why}.", fix)
        if self._uses_gloo:
            peaks = (
                f"{label} at {wording.size(h.peak_bytes())}"
                for label, h in self._under_both_fsdp_modes(has_scratch=False).items()
            )
            message = (
                "On the CPU, gloo copies the data that it gathers and scatters, and the estimate includes "
                f"those copies. NCCL makes none. Without them, the peaks are {' and '.join(peaks)}."
            )
            yield Finding("gloo-scratch", "info", message)
        ours = {id(weight.tensor) for weight in self._weights}
        if outside := {e.subject for e in self._tracker.hook_events if e.moment is Moment.GRADIENT} - ours:
            message = (
                f"The step trains {wording.counted(len(outside), 'parameter')} outside its modules. The "
                "estimate assumes that each rank holds those unsharded, and doesn't reduce their gradients."
            )
            yield Finding(
                "parameters-outside", "warning", message, "Pass a module that contains all the parameters."
            )

    def _roots(self) -> str:
        return "the root" if len(self.models) == 1 else f"each of {len(self.models)} roots"


def _why_fsdp_refuses(unit: Unit) -> str | None:
    for weight in unit.weights:
        if weight.tensor.dim() == 0:
            return f"{weight.module or 'the root'} has a parameter without dimensions"
        if not weight.tensor.is_contiguous():
            return f"{weight.module or 'the root'} has a parameter that isn't contiguous"
    if len({weight.tensor.dtype for weight in unit.weights if weight.tensor.requires_grad}) > 1:
        return f"{unit.path or 'the root'} trains parameters of several dtypes"
    return None
