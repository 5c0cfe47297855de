"""The numbers of generated cases: how they are drawn, made simpler and compared."""

import math
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

import numpy as np

_TOLERANCE = 1e-9
"""Relative to the terms' magnitude. It allows any order of summation in float64, and rounding to 12 places."""
_FLOAT32_STEP = 2.0**-23
_FLOAT64_LIMIT = 2**1024


def draw_integer(rng: Random) -> int:
    return rng.randint(-9, 9)


def draw_float(rng: Random) -> float:
    """A fraction that is exact even in float32, so that a function which converts its input has the same sum."""
    return rng.randint(-4000, 4000) / rng.choice([2, 8, 64, 1024])


def draw_number(rng: Random) -> float:
    return rng.choice([draw_integer, draw_float])(rng)


def draw_small_or_large(rng: Random, count: int) -> list[float]:
    """Values far from 1 in size, which show up a fixed epsilon, or rounding to decimal places."""
    scale = rng.choice([2.0**-22, 2.0**-12, 1001, 100_003])
    return [rng.choice([-1, 1, 1]) * rng.randint(1, 9) * scale for _ in range(count)]


def draw_cancelling(rng: Random) -> list[float]:
    """Floats whose running sum depends on their order."""
    values = [0.1, *(rng.uniform(-1, 1) for _ in range(rng.randint(0, 4)))]
    return shuffled(rng, values + rng.choice([[1e16, -1e16], [1e16, -1e16], [0.2, 0.3]]))


def shuffled(rng: Random, items: Sequence[Any]) -> list[Any]:
    return rng.sample(items, len(items))


def simpler_numbers(number: float) -> Iterator[float]:
    """Candidates to shrink a number to, the simplest first."""
    yield from (0, 1, -1, 2, 10, 100, abs(number))
    if isinstance(number, int):
        step = abs(number) // 2
        while step:
            yield number - step if number > 0 else number + step
            step //= 2
    else:
        if abs(number) < 1e6:
            yield int(number)
        yield 0.5
        yield from (float(f"{number:.{digits}g}") for digits in range(1, 4))


def shorter_lists(items: list[Any]) -> Iterator[list[Any]]:
    """The list without a run of its items, the longest runs first."""
    run = len(items)
    while run:
        for at in range(0, len(items), run):
            yield items[:at] + items[at + run :]
        run //= 2


def replaced(items: list[Any], place: int, item: Any) -> list[Any]:
    """A copy of the list with one item replaced."""
    return [*items[:place], item, *items[place + 1 :]]


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def is_close(actual: Any, expected: Any, terms: Sequence[float], divisor: int = 1) -> bool:
    """Whether `actual` could be `expected`, the sum of `terms` over `divisor`, with other rounding."""
    if not (is_number(actual) and is_number(expected)):
        return False
    if actual == expected or (actual != actual and expected != expected):
        return True
    if isinstance(actual, int) and isinstance(expected, int):
        return False
    if not all(abs(number) < _FLOAT64_LIMIT for number in (actual, expected, *terms)):
        return False
    # Rounding grows with the terms, not with a result in which they may cancel.
    scale = min(sum(abs(term) / divisor for term in terms), 1e308)
    error = abs(actual - expected)
    if error <= _TOLERANCE * max(scale, 1):
        return True
    # A result that float32 holds was presumably computed in it, with a rounding for each term and two more.
    narrow = isinstance(actual, float) and (_is_float32(actual) or _is_float32(actual * divisor))
    return narrow and error <= (len(terms) + 2) * _FLOAT32_STEP * scale


def _is_float32(number: float) -> bool:
    return abs(number) < 1e38 and math.isclose(float(np.float32(number)), number, rel_tol=1e-15)
