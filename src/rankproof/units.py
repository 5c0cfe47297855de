"""Sizes, durations and sets of ranks, as people type and read them."""

import re
from collections.abc import Iterable
from fractions import Fraction
from numbers import Number

from rankproof.errors import UsageError

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_BINARY = {"k": KIB, "m": MIB, "g": GIB, "t": TIB}
_SIZE_UNITS = {"": 1, "b": 1} | _BINARY | {f"{letter}ib": size for letter, size in _BINARY.items()}
_SIZE_UNITS |= {f"{letter}b": 1000**power for power, letter in enumerate(_BINARY, start=1)}
_TIME_UNITS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"(\d{1,20}(?:\.\d{1,20})?)\s*([a-z]*)\s*"
# The pattern of a duration backtracks on long runs of digits.
_LONGEST_DURATION = 40
# A size this near to a whole unit is written as that unit and the difference.
_NEAR_BYTES = 64
_SPANS_NAMED = 8

Spans = tuple[tuple[int, int], ...]
"""Sorted, disjoint, half-open ranges."""


def parse_size(text: str | int, what: str = "") -> int:
    """Read a number of bytes, such as `32KiB`. `what` is the flag or argument that an error should name."""
    match = re.fullmatch(_AMOUNT, _as_typed(text))
    if match and match[2] in _SIZE_UNITS:
        size = Fraction(match[1]) * _SIZE_UNITS[match[2]]
        if size.denominator == 1:
            return int(size)
    raise _refusal(text, what, "a size: give whole bytes, plain or in KiB, MiB or GiB, such as 4, 32KiB or 8MiB")


def parse_duration(text: str | float, what: str = "") -> float:
    """Read a time, such as `1h30m`, as seconds. `what` is the flag or argument that an error should name."""
    typed = _as_typed(text)
    is_well_formed = len(typed) < _LONGEST_DURATION and re.fullmatch(f"(?:{_AMOUNT})+", typed)
    parts = re.findall(_AMOUNT, typed) if is_well_formed else []
    if parts and all(unit in _TIME_UNITS for _, unit in parts):
        seconds = sum(float(amount) * _TIME_UNITS[unit] for amount, unit in parts)
        if seconds > 0:
            return seconds
    raise _refusal(text, what, "a length of time: give one above zero in s, m, h or d, such as 30s or 1h30m")


def _as_typed(value: object) -> str:
    """Return a string or a number as a user would type it. Any other type gives "", which no parser takes."""
    return str(value).strip().lower() if isinstance(value, str | Number) else ""


def _refusal(value: object, what: str, expected: str) -> UsageError:
    return UsageError(f"{what}: {value!r} is not {expected}" if what else f"{value!r} is not {expected}")


def exact_size(size: int) -> str:
    """Write a size without rounding, such as `32 KiB + 4`, so that its place beside a switch shows."""
    for name, unit in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        whole = round(size / unit)
        rest = size - whole * unit
        if whole and abs(rest) <= _NEAR_BYTES:
            return f"{whole} {name}" + (f" {'+' if rest > 0 else '-'} {abs(rest)}" if rest else "")
    return f"{size} B"


def rough_size(size: float) -> str:
    """Write a size to one decimal place, such as `1.5 MiB`."""
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size:.0f} B"


def spell_seconds(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1f} s"


def spell_time(seconds: float) -> str:
    """Write a short time to about three digits, such as `21.4 ms`."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{0 if seconds * scale >= 100 else 1}f} {unit}"


def spell_rate(bytes_per_second: float) -> str:
    """Write a bandwidth in decimal units, as networks are sold and as nccl-tests does."""
    scale, unit = (1e9, "GB/s") if bytes_per_second >= 1e9 else (1e6, "MB/s")
    return f"{bytes_per_second / scale:.{0 if bytes_per_second >= 100 * scale else 2}f} {unit}"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def merge_spans(spans: Iterable[tuple[int, int]]) -> Spans:
    """Sort half-open ranges, and join those that touch or overlap."""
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


def format_spans(spans: Iterable[tuple[int, int]]) -> str:
    """Write half-open ranges as people read them, with both ends included: `0..5, 9`."""
    return ", ".join(str(start) if stop - start <= 1 else f"{start}..{stop - 1}" for start, stop in spans)


def name_ranks(ranks: Iterable[int]) -> str:
    """Write `rank 2`, `ranks 0, 1` or `ranks 0..5, 9`, cut short when there are many."""
    spans = spans_of(ranks)
    named: list[tuple[int, int]] = []
    for start, stop in spans[:_SPANS_NAMED]:
        named += [(start, start + 1), (start + 1, stop)] if stop - start == 2 else [(start, stop)]
    noun = "rank" if sum(stop - start for start, stop in spans) == 1 else "ranks"
    hidden = sum(stop - start for start, stop in spans[_SPANS_NAMED:])
    return f"{noun} {format_spans(named)}" + (f" and {hidden} more" if hidden else "")
