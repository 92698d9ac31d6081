"""The data that says where a NaN or an infinity began."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from workbench.compat.runtime.frames import Place
from workbench.measure.non_finite.causes import Cause


@dataclass(frozen=True)
class Call:
    """One call of an operator. In a backward pass, its place and node are those of `forward`."""

    number: int
    operator: str
    place: Place
    node: Node | None = None
    backward_of: str | None = None
    """The forward operator, or the custom autograd function, whose backward made the call."""
    forward: Call | None = None


@dataclass(frozen=True)
class Input:
    source: str | Call | None
    """The user's name for the tensor, or the call that made it."""
    type: str
    values: str


@dataclass(eq=False)
class Origin:
    call: Call
    """The call that made the values or, if they were `given`, the first that passed them on."""
    value: Any
    index: tuple[int, ...]
    count: int
    shape: tuple[int, ...]
    type: str
    is_mask: bool = False
    given: str | None = None
    """The name of the tensor that held them before the code ran."""
    inputs: list[Input] = field(default_factory=list)
    arguments: list[Any] = field(default_factory=list)
    """A pointwise operator's arguments at `index`."""
    cause: Cause | None = None
    mask: Origin | None = None
    """The mask whose infinity it was made from."""
    turned_to_nan: Call | None = None
    removed_by: Call | None = None
    """The first call of the forward pass that selected other values in their place."""
    is_in_backward: bool = False
    """Whether a backward pass made them, or used them although the forward pass had removed them."""

    @property
    def facts(self) -> tuple[Any, ...]:
        """These are equal if the same call is made again."""
        return self.call.backward_of, self.call.operator, self.shape, self.index, self.count


@dataclass(frozen=True)
class FirstNonFinite:
    origin: Origin
    result: str | None
    """The first result that it reaches. It is None if later operators make finite values of it."""
    hidden: Origin | None
    """What the same operator made in the forward pass, if only a backward pass shows it."""
    forward_inputs: list[Input] = field(default_factory=list)
