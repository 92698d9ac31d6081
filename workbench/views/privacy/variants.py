"""Declares what the meta of a benchmark or a tuned run can hold, and hides the text of its sweep."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import pandas as pd

from workbench.views.privacy.aliases import Aliases, Rule, unless

_SWEPT_NAME = unless(
    r"[a-z]|(batch|length|seq|sequence|size|width|height|depth|dim|hidden|heads|layers|channels|tokens)"
    r"(_(size|len|length|dim))?"
)
_OWN_WORD = unless("time|memory|faster|slower|same|unclear|baseline")
_NOT_TEXT = (bool, int, float, type(None))


def _swept_value(aliases: Aliases, value: Any) -> Any:
    return value if isinstance(value, _NOT_TEXT) else aliases.private(str(value))


def redacted_meta(meta: Mapping[str, Any], aliases: Aliases) -> dict[str, Any]:
    """Returns the keys `benchmark` and `tune`, if the run has them. What isn't named here is left out."""

    def shown(rule: Rule, text: Any) -> Any:
        return rule(aliases, text) if isinstance(text, str) else text

    found: dict[str, Any] = {}
    if own := meta.get("benchmark"):
        point, items = own["point"], own["items"]
        if items not in (None, "items"):
            items = " × ".join(_SWEPT_NAME(aliases, name) for name in items.split(" × "))
        found["benchmark"] = {
            "variants": {
                aliases.name(label): aliases.private(text) for label, text in own["variants"].items()
            },
            "sweep": [_SWEPT_NAME(aliases, name) for name in own["sweep"]],
            "point": point and {_SWEPT_NAME(aliases, n): _swept_value(aliases, v) for n, v in point.items()},
            "items": items,
            "metric": shown(Aliases.name, own["metric"]),
        }
    if own := meta.get("tune"):
        numbers = ("memory_limit", "max_error", "budget_s", "is_confirmed")
        against = own["against_default"]
        found["tune"] = {
            **{key: shown(Aliases.private, own[key]) for key in (*numbers, "recipe")},
            **{key: shown(Aliases.name, own[key]) for key in ("default", "winner")},
            "goal": shown(_OWN_WORD, own["goal"]),
            "against_default": against and {key: shown(_OWN_WORD, value) for key, value in against.items()},
        }
    return found


def redacted_sweep(table: pd.DataFrame, names: list[str], aliases: Aliases) -> pd.DataFrame:
    """Hides the swept names, apart from the usual names of sizes, and the values that are text."""
    table = table.copy()
    for name in (name for name in names if name in table):
        if not pd.api.types.is_numeric_dtype(table[name]):
            table[name] = table[name].map(lambda value: _swept_value(aliases, value), "ignore")
    return table.rename(columns={name: _SWEPT_NAME(aliases, name) for name in names})


def unquoting(sweep: pd.DataFrame, names: list[str], aliases: Aliases) -> Callable[[str], str]:
    """Returns a function that hides the swept names and values wherever a sentence quotes them."""
    hidden = {name: _SWEPT_NAME(aliases, name) for name in names}
    for value in (value for name in names if name in sweep for value in sweep[name].unique().tolist()):
        if isinstance(value, str):
            # A message may quote a value as Python writes it, with its backslashes doubled.
            hidden |= dict.fromkeys((value, repr(value)[1:-1]), aliases.private(value))
    texts = sorted((text for text, alias in hidden.items() if text != alias), key=len, reverse=True)
    if not texts:
        return str
    quoted = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, texts))})(?!\w)")
    return lambda sentence: quoted.sub(lambda found: hidden[found[0]], sentence)
