"""Tells whether traced code sets attributes of existing objects, which Dynamo refuses inside a checkpoint."""

from __future__ import annotations

from torch._dynamo.symbolic_convert import InstructionTranslator

IMPORT_OF_ALLOWING = (
    "from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as unchecked"
)
"""For generated source. In a checkpoint, Dynamo lets ``unchecked(fn, *args, **kwargs)`` set attributes."""


def sets_attributes() -> bool:
    """A backend may call this about the frame that it compiles. An attribute that is set back counts too."""
    return bool(InstructionTranslator.current_tx().output.side_effects.mutated_sources)
