"""Declares what each column of text can hold. A column that isn't declared here is hidden."""

from __future__ import annotations

import re
from collections.abc import Callable

import pandas as pd

from workbench.record import schema
from workbench.views.privacy.aliases import Aliases, Rule, unless

_ERROR = unless(
    r"budget_s was spent|no graph was captured|the workbench couldn't measure it"
    r"|the run ended before it was measured|a call took [\d.,]+ [µm]?s, so it wasn't measured further"
    r"|it was stopped after \d+ s, which was its share of budget_s",
    Aliases.error,
)
_OBSTACLE = unless(
    r"its peak of [\d.,]+ \w*B is above the limit of [\d.,]+ \w*B|its peak memory can't be measured"
    r"|its relative error of [\d.e+-]+ is above max_error=[\d.e+-]+"
    r"|its error can't be measured, because it draws other random numbers"
    r"|none of its results could be checked, because the step has none that it repeats"
    r"|it couldn't be timed beside the code as it stands",
    _ERROR,
)
_BEATEN = re.compile(r"it (is slower|needs more memory|isn't clearly better) than ")
_PROBLEM = re.compile(r"(its results are wrong|it failed|it ran out of memory|it is unavailable): ")
_SPLIT_REASON = unless(
    r"((block|module|checkpointed region) \w+|(before the first|after the last|between two) [a-z ]+)"
    r"(, and what follows up to the next possible cut)?"
    r"|the whole graph(, as Dynamo gave it|: no block repeats in it|: it calls no module"
    r"|: it has no checkpointed region|: Thunder supports all of it)?"
)
_PRECISION = unless(r"(b?float|u?int|TF)\d+\w*")
_SETTING = unless(r"((dynamic=True|torch\._dynamo\.config\.\w+( = \w+|\.add\([\w.]+\)))(; |$))+")
_OUTCOME = unless("cured|no-effect|failed|mismatch|untried")
_ALLOCATOR = unless(r"(DDP|FSDP)'s [a-z -]+")


def _dropped(aliases: Aliases, text: str) -> str:
    """Keeps the kind of reason for which `tune` dropped a candidate."""
    if beaten := _BEATEN.match(text):
        return f"{beaten[0]}the winner"
    if problem := _PROBLEM.match(text):
        return problem[0] + aliases.error(text[problem.end() :])
    return _OBSTACLE(aliases, text)


def _declare(public: str = "", names: str = "", **others: Rule) -> dict[str, Rule]:
    return {
        **dict.fromkeys(public.split(), Aliases.public),
        **dict.fromkeys(names.split(), Aliases.name),
        **others,
    }


# Dynamo names an input after the user's variable, as in `l_x_`.
_NODE_OR_INPUT = unless(r"(?![lLgG]_\w*_(_\d+)?$)\w+")
_IN_ANY_TABLE = _declare(
    "graph subgraph phase", "backend", module=Aliases.module, file=Aliases.file, caller_file=Aliases.file
)
_TOTALS = _declare("status verdict check basis", error=_ERROR, precision=_PRECISION, dropped=_dropped)
_BY_TABLE = {
    "graphs": _declare(names="function"),
    "subgraphs": _declare("fingerprint measured_as", "label shapes ambient", reason=_SPLIT_REASON),
    "nodes": _declare(names="node target uncounted"),
    "edges": _declare("shape dtype kind source_subgraph", "target", source=_NODE_OR_INPUT),
    "callers": _declare(names="node"),
    "timings": _declare("status verdict check", error=_ERROR),
    **dict.fromkeys(("totals", "sweep"), _TOTALS),
    "contrasts": _declare("kind status verdict", "against", error=_ERROR),
    "breakdown": _declare("basis part detail"),
    "faults": _declare("status result stage", "node target", error=_ERROR),
    "breaks": _declare("cause summary enclosure", "skipped library"),
    "recompiles": _declare("cause compile_id", "function library"),
    "cures": _declare("code cause verdict", setting=_SETTING, outcome=_OUTCOME),
    "compiles": _declare("scope", "function"),
    "frames": _declare("compile_id outcome program", "function collectives", error=Aliases.error),
    "caches": _declare("compile_id cache result", "function", reason=unless("no entry has this key")),
    "events": _declare(
        "kind",
        "device thread stream nodes",
        name=Aliases.operator,
        op=Aliases.operator,
        ranges=Aliases.private,
    ),
    "repeats": _declare("kind", "device nodes", name=Aliases.operator),
    "ops": _declare("kind", name=Aliases.operator),
    "steps": _declare(names="device"),
    "idle": _declare(
        "cause", "device", name=Aliases.operator, op=Aliases.operator, annotation=Aliases.annotation
    ),
    "memory": _declare("source category", "device", frames=_ALLOCATOR),
    "segments": _declare(names="device stream pool"),
    "optimizers": _declare(names="optimizer"),
    "ranks": _declare("status program", "device", trace_file=Aliases.file),
    "findings": _declare("code severity"),
}
_NAMES_BY_KIND: dict[str, Rule] = {"python": Aliases.event, "annotation": Aliases.annotation}


def rule_of(table: str, column: str) -> Rule:
    return _BY_TABLE.get(table, {}).get(column) or _IN_ANY_TABLE.get(column, Aliases.private)


def redacted(name: str, table: pd.DataFrame, aliases: Aliases, *, keep: tuple[str, ...] = ()) -> pd.DataFrame:
    """Applies its rule to each column of text, apart from those in `keep`."""
    shown = {
        column: _mapped(table[column], aliases, rule)
        for column in schema.text_columns(name)
        if column not in keep and (rule := rule_of(name, column)) is not Aliases.public
    }
    if name in ("events", "repeats", "ops"):
        for kind, rule in _NAMES_BY_KIND.items():
            is_kind = table["kind"] == kind
            shown["name"] = shown["name"].mask(is_kind, _mapped(table["name"].where(is_kind), aliases, rule))
    return table.assign(**shown)


def _mapped(texts: pd.Series, aliases: Aliases, rule: Callable[[Aliases, str], str]) -> pd.Series:
    shown = {text: rule(aliases, text) for text in texts.dropna().unique()}
    return texts if all(text == new for text, new in shown.items()) else texts.map(shown).astype(texts.dtype)
