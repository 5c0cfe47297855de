"""Sizes, durations and sets of ranks, as people type and read them."""

import re
from collections.abc import Iterable
from fractions import Fraction

from rankproof.errors import UsageError

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_BINARY = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE_UNITS = {"": 1, "b": 1} | _BINARY | {f"{letter}ib": size for letter, size in _BINARY.items()}
_SIZE_UNITS |= {f"{letter}b": 1000**power for power, letter in enumerate(_BINARY, start=1)}
_TIME_UNITS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]*)\s*"

Spans = tuple[tuple[int, int], ...]
"""Sorted, disjoint, half-open ranges."""


def parse_size(text: str | int) -> int:
    match = re.fullmatch(_AMOUNT, str(text).strip().lower())
    if match and match[2] in _SIZE_UNITS:
        size = Fraction(match[1]) * _SIZE_UNITS[match[2]]
        if size.denominator == 1:
            return int(size)
    raise UsageError(f"{text!r} is not a size: give whole bytes, plain or in KiB, MiB or GiB, such as 4, 32KiB or 8MiB")


def parse_duration(text: str | float) -> float:
    spelled = str(text).strip().lower()
    parts = re.findall(_AMOUNT, spelled) if len(spelled) < 40 and re.fullmatch(f"(?:{_AMOUNT})+", spelled) else []
    if parts and all(unit in _TIME_UNITS for _, unit in parts):
        seconds = sum(float(amount) * _TIME_UNITS[unit] for amount, unit in parts)
        if seconds > 0:
            return seconds
    raise UsageError(f"{text!r} is not a length of time: give one above zero in s, m, h or d, such as 30s or 1h30m")


def exact_size(size: int) -> str:
    """A size without rounding, such as `32 KiB + 4`, so that its place beside a switch shows."""
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        whole = round(size / unit)
        rest = size - whole * unit
        if whole and abs(rest) <= 64:
            return f"{whole} {name}" + (f" {'+' if rest > 0 else '-'} {abs(rest)}" if rest else "")
    return f"{size} B"


def rough_size(size: float) -> str:
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size:.0f} B"


def spell_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1f} s"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def merge_spans(spans: Iterable[tuple[int, int]]) -> Spans:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        else:
            merged.append((start, stop))
    return tuple(merged)


def spans_of(numbers: Iterable[int]) -> Spans:
    return merge_spans((number, number + 1) for number in numbers)


def members(spans: Spans) -> tuple[int, ...]:
    return tuple(number for start, stop in spans for number in range(start, stop))


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0..5, 9`, cut short when there are many."""
    spans = spans_of(ranks)
    words = [f"{a}..{b - 1}" if b - a > 2 else ", ".join(map(str, range(a, b))) for a, b in spans[:8]]
    hidden = sum(b - a for a, b in spans[8:])
    one = len(spans) == 1 and spans[0][1] - spans[0][0] == 1
    return f"rank{'' if one else 's'} {', '.join(words)}" + (f" and {hidden} more" if hidden else "")
