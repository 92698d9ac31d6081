"""Formats numbers and names for display. A value that wasn't measured is shown as a dash, never as zero."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

MISSING = "–"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def duration(time_us: float | None) -> str:
    if time_us is None:
        return MISSING
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if time_us >= 0.9995 * size:
            return f"{_three_digits(time_us / size)} {unit}"
    return f"{_three_digits(time_us)} µs" if time_us else "0"


def seconds(time_s: float | None) -> str:
    return duration(None if time_s is None else time_s * 1e6)


def size(size_bytes: float | None) -> str:
    if size_bytes is None:
        return MISSING
    for unit, power in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size_bytes >= 2**power:
            return f"{_three_digits(size_bytes / 2**power)} {unit}"
    return f"{size_bytes:.0f} B"


def rate(per_second: float | None) -> str:
    return MISSING if per_second is None else _three_digits(per_second)


def ratio(value: float | None, low: float | None, high: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:.2f}" if low == high else f"{value:.2f} ({low:.2f}–{high:.2f})"


def error(value: float | None) -> str:
    return MISSING if value is None else f"{value:.1e}" if value else "0"


def metric(value: float | None) -> str:
    return MISSING if value is None else f"{value:.5g}"


def change(delta_us: float | None) -> str:
    if not delta_us:
        return duration(delta_us)
    return ("+" if delta_us > 0 else "−") + duration(abs(delta_us))


def signed_percent(share: float) -> str:
    text = f"{share:+.1%}".replace("-", "−")
    return "0.0%" if text[1:] == "0.0%" else text


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def joined(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def printable(value: object) -> str:
    """Replaces characters that can't be encoded as UTF-8, which a file's name or contents may hold."""
    return str(value).encode(errors="replace").decode()


def shortened(text: str, longest: int) -> str:
    half = longest // 2
    return text if len(text) <= longest else f"{text[: half - 1]}…{text[-half:]}"


def listed(names: Sequence[str], longest: int) -> str:
    """Joins as many names as fit in `longest` characters. A name is shortened only if it is very long."""
    names = [shortened(name, longest // 2 if len(names) > 1 else longest) for name in names]
    fitting = sum(end <= longest + 2 for end in itertools.accumulate(len(name) + 2 for name in names))
    return ", ".join(names if fitting == len(names) else [*names[:fitting], "…"])


def flops(count: float | None) -> str:
    if count is None:
        return MISSING
    for unit, power in (("P", 15), ("T", 12), ("G", 9), ("M", 6), ("k", 3)):
        if count >= 10**power:
            return f"{_three_digits(count / 10**power)} {unit}FLOP"
    return f"{count:.0f} FLOP"


def ranks_named(ranks: Sequence[int]) -> str:
    """Formats ranks as "rank 3" or "ranks 0, 2 and 5"."""
    names = list(map(str, ranks[:7]))
    if len(ranks) > 7:
        names.append(f"{len(ranks) - 7} more")
    return f"rank {names[0]}" if len(names) == 1 else f"ranks {', '.join(names[:-1])} and {names[-1]}"
