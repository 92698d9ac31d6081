"""Repairs a JSON object that the profiler wrote incorrectly. It is used only on text that failed to parse."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

_LONGEST = 2**20
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Strings are matched first and kept as they are, so that nothing inside a string is changed.
_SYNTAX = re.compile(
    r"""(?P<kept>"(?:[^"\\]|\\.)*"?)
    | (?P<opening>[{\[])[\s,]*,
    | (?P<null>(?<=:)\s*(?=[,}]) | -?\b(?:nan|inf|N/A)\b)
    | ,(?=\s*[,}\]])""",
    re.VERBOSE | re.DOTALL,
)
# A string value ends at the first quote that is followed by the next key or by the end of the object.
_TEXT_VALUE = re.compile(
    r'(":\s*")(.*?)("(?=\s*,\s*"[^"\n]{1,80}"\s*:|[\s,]*\}\s*(?:[,}\]]|\Z))|\Z)', re.DOTALL
)
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|(["\\])')
_ARGS = re.compile(r',\s*"args"\s*:')
_LINK = re.compile(r'"(?:correlation|[Ee]xternal id)"\s*:\s*\d{1,18}\b')


def repaired(raw: bytes) -> dict[str, Any] | None:
    """Returns the object that `raw` was meant to be, or None if it can't be repaired."""
    if len(raw) > _LONGEST:
        return None
    for text in _attempts(_CONTROL.sub("\ufffd", raw.decode(errors="replace"))):
        try:
            value = json.loads(text, strict=False, parse_constant=lambda name: None)
            # A second pass replaces what can't be written as UTF-8 or as a JSON number.
            text = _SURROGATE.sub("\ufffd", json.dumps(value, ensure_ascii=False))
            value = json.loads(text, parse_constant=lambda name: None)
        except (ValueError, RecursionError):
            continue
        return value if isinstance(value, dict) else None
    return None


def _attempts(text: str) -> Iterator[str]:
    """Yields repaired versions of the text, the least changed first."""
    yield text
    yield _with_valid_syntax(text)
    yield _with_valid_syntax(_with_escapes(text))
    if args := _ARGS.search(text):
        links = ",".join(_LINK.findall(text, args.end()))
        yield _with_escapes(f'{text[: args.start()]}, "args": {{{links}}}}}')


def _with_valid_syntax(text: str) -> str:
    """Removes stray commas, and writes null for an absent value, inf, nan and N/A."""
    return _SYNTAX.sub(lambda m: m["kept"] or m["opening"] or ("" if m["null"] is None else "null"), text)


def _with_escapes(text: str) -> str:
    """Escapes the unescaped quotes and backslashes inside string values."""

    def escape(value: re.Match[str]) -> str:
        return value[1] + _ESCAPE.sub(lambda m: "\\" + m[1] if m[1] else m[0], value[2]) + value[3]

    return _TEXT_VALUE.sub(escape, text)
