"""Chooses the modules that ``fully_shard`` is assumed to be applied to, and finds their parameters."""

from __future__ import annotations

import fnmatch
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Module

from workbench.compat.runtime.dispatch import plain_parts
from workbench.compat.runtime.modules import plain_path
from workbench.errors import OptionError, unknown_name

UnitChoice = str | type[Module] | Module
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)


@dataclass(frozen=True, eq=False)
class Weight:
    """`tensor` is the fake tensor that replaces the parameter."""

    tensor: Tensor
    module: str | None
    world_size: int

    @property
    def size_bytes(self) -> int:
        return sum(part.numel() * part.element_size() for part in plain_parts(self.tensor, fakes=True))

    @property
    def shard_shape(self) -> tuple[int, ...]:
        """The shape of the first rank's shard. The other ranks' shards are padded to this size."""
        rows, *others = self.tensor.shape or (1,)
        return (-(-rows // self.world_size), *others)

    @property
    def shard_bytes(self) -> int:
        return self.size_bytes * math.prod(self.shard_shape) // max(self.tensor.numel(), 1)

    @property
    def padded_bytes(self) -> int:
        return self.shard_bytes * self.world_size


@dataclass(eq=False)
class Unit:
    module: Module
    path: str | None
    called_as: int
    """The id that identifies this unit in a hook event."""
    weights: list[Weight] = field(default_factory=list)


def choices_in(fsdp_units: UnitChoice | Sequence[UnitChoice] | None) -> list[UnitChoice] | None:
    if fsdp_units is None:
        return None
    is_many = isinstance(fsdp_units, list | tuple | set | torch.nn.ModuleList)
    choices = list(fsdp_units) if is_many else [fsdp_units]  # type: ignore[arg-type]
    for choice in choices:
        if not (
            isinstance(choice, str | Module) or (isinstance(choice, type) and issubclass(choice, Module))
        ):
            raise OptionError(
                f"fsdp_units takes modules, their classes, or paths such as 'layers.*', not {choice!r}."
            )
    return choices  # type: ignore[return-value]


def repeated_blocks(
    root: Module, can_be_unit: Callable[[Module], bool], *, listed_only: bool = False
) -> list[Module]:
    """Finds the outermost modules whose class has two instances with equal shapes at the same depth.

    Members of containers such as ModuleList are preferred. For example, in a model with two equal towers of
    layers, the blocks are the layers and not the towers.
    """
    uses = Counter(id(weight) for module in root.modules() for weight in module.parameters(recurse=False))

    def is_separable(module: Module) -> bool:
        own = Counter(id(weight) for inner in module.modules() for weight in inner.parameters(recurse=False))
        return can_be_unit(module) and all(uses[key] == count for key, count in own.items())

    def search(fits: Callable[[Module, Module], bool]) -> Iterator[Module]:
        level = [root]
        while level:
            pairs = [(parent, child) for parent in level for child in parent.children()]
            blocks = alike([child for parent, child in pairs if fits(parent, child) and can_be_unit(child)])
            yield from filter(is_separable, blocks)
            level = list(dict.fromkeys(child for _, child in pairs if child not in blocks))

    listed = list(search(lambda parent, _: isinstance(parent, _CONTAINERS)))
    return (
        listed
        if listed or listed_only
        else list(search(lambda _, child: any(map(_shapes, child.children()))))
    )


def alike(modules: Sequence[Module]) -> list[Module]:
    """Returns the modules whose class has at least two instances with the same parameter shapes."""
    distinct = [module for module in dict.fromkeys(modules) if _shapes(module)]
    counts = Counter((type(module), _shapes(module)) for module in distinct)
    classes = {kind for (kind, _), count in counts.items() if count > 1}
    return [module for module in distinct if type(module) in classes]


def _shapes(module: Module) -> tuple[torch.Size, ...]:
    return tuple(weight.shape for weight in module.parameters())


def named_blocks(
    roots: Sequence[Module], choices: Sequence[UnitChoice], can_be_unit: Callable[[Module], bool]
) -> list[Module]:
    modules = [(plain_path(path), module) for root in roots for path, module in root.named_modules()]
    blocks = []
    for choice in choices:
        if not (found := [(path, module) for path, module in modules if _matches(choice, path, module)]):
            if isinstance(choice, str):
                raise unknown_name("module in fsdp_units", choice, (path for path, _ in modules if path))
            name = (choice if isinstance(choice, type) else type(choice)).__name__
            raise OptionError(f"fsdp_units names a {name}, but it isn't among the step's modules.")
        for path, module in found:
            if _shapes(module) and module not in roots and not can_be_unit(module):
                raise OptionError(
                    f"{path} can't be an FSDP unit: it isn't called, so FSDP would never gather its "
                    f"parameters. Name the module that uses them, or use '{path}.*' for the members of a "
                    "list."
                )
            blocks.append(module)
    return blocks


def _matches(choice: UnitChoice, path: str, module: Module) -> bool:
    if not isinstance(choice, str):
        return isinstance(module, choice) if isinstance(choice, type) else module is choice
    return path.count(".") == choice.count(".") and bool(path) and fnmatch.fnmatchcase(path, choice)


def units_of(
    root: Unit, blocks: Sequence[Module], make_weight: Callable[[Tensor, str | None], Weight]
) -> list[Unit]:
    """Returns the root and its blocks in model order. Each gets the parameters that no inner unit has."""
    units, is_block = {root.module: root}, set(blocks).__contains__
    holders: dict[int, list[Unit]] = defaultdict(list)

    def visit(module: Module, name: str, unit: Unit) -> None:
        path = plain_path(name) or None
        if is_block(module):
            unit = units.setdefault(module, Unit(module, path, id(module)))
        for tensor in module.parameters(recurse=False):
            weight = make_weight(tensor, path)
            if unit not in (known := holders[id(weight.tensor)]):
                known.append(unit)
                unit.weights.append(weight)
            if len(known) > 1:
                first, second = (holder.path or "the root" for holder in known)
                raise OptionError(
                    f"{first} and {second} share a parameter, so FSDP needs them in one unit. "
                    "Leave them out of fsdp_units, or name a module that holds both."
                )
        for part, child in module.named_children():
            visit(child, f"{name}.{part}".lstrip("."), unit)

    visit(root.module, "", root)
    return list(units.values())
