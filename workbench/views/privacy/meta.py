"""Declares what each key of a run's meta can hold. Under any other key, all text is hidden."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from workbench.options import SPLITS
from workbench.views.privacy import variants
from workbench.views.privacy.aliases import Aliases, Rule, unless

_OPTIONS = unless("|".join([*SPLITS, r"\d*:\d*"]))
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("status", "created", "imported", "job", "limits"), Aliases.name),
    **dict.fromkeys(("step", "backends", "backend_names", "backend_startup_s"), Aliases.name),
    **dict.fromkeys(("device", "device_name", "platform", "versions", "gpu", "peak_bytes"), Aliases.name),
    **dict.fromkeys(("output_summary", "eager_flops"), Aliases.name),
    "options": _OPTIONS,
    "stopped_by": unless(
        "it was interrupted|the GPU failed", lambda aliases, text: f"it ended on {aliases.private(text)}"
    ),
}
_WITH_OWN_KEYS = ("options", "lost")
_PLAIN_NAME = re.compile(r"[\w .,:=#-]+( \([\w .,=-]*\))?")


def redacted(meta: Mapping[str, Any], aliases: Aliases) -> dict[str, Any]:
    def walk(value: Any, rule: Rule, for_keys: Rule) -> Any:
        if isinstance(value, Mapping):
            return {for_keys(aliases, key): walk(inner, rule, for_keys) for key, inner in value.items()}
        if isinstance(value, list):
            return [walk(inner, rule, for_keys) for inner in value]
        return rule(aliases, value) if isinstance(value, str) else value

    of_variants = variants.redacted_meta(meta, aliases)
    return of_variants | {
        key: walk(value, rule, Aliases.name if key in _WITH_OWN_KEYS else rule)
        for key, value in meta.items()
        if key not in of_variants
        for rule in [_RULES.get(key, Aliases.private)]
    }


def is_plain_name(name: str) -> bool:
    """Whether a run's name or tag is only words. The name that ``%workbench`` gives may be an expression."""
    return _PLAIN_NAME.fullmatch(name) is not None
