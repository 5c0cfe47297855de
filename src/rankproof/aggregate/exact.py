"""Sums and means of Python numbers, worked out exactly and rounded once. Order cannot matter to such a result."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from rankproof.aggregate.values import Number

Weight = int | float | Fraction


def sum_numbers(numbers: Sequence[Any]) -> Number:
    """The exact sum: an integer or a fraction if every term is one, and otherwise the nearest float or complex."""
    kinds = set(map(type, numbers))
    if complex in kinds:
        return complex(*(sum_numbers([*part, 0.0]) for part in _parts(numbers)))
    if float not in kinds:
        total: Number = sum(numbers)
        return total
    if kinds == {float}:
        try:
            rounded = math.fsum(numbers)
            return math.nan if math.isnan(rounded) else rounded + 0.0
        except (OverflowError, ValueError):
            pass
    return _not_finite(numbers) or _rounded(_total(numbers))


def mean_numbers(numbers: Sequence[Any], weights: Sequence[Weight] | None) -> Number:
    """The exact weighted mean, rounded once. There must be a number, and the weights must be above zero."""
    kinds = set(map(type, numbers))
    if complex in kinds:
        return complex(*(mean_numbers([*part], weights) for part in _parts(numbers)))
    if float in kinds and (special := _not_finite(numbers)):
        return special
    if weights is None:
        mean = _total(numbers) / len(numbers)
    else:
        products = (Fraction(number) * Fraction(weight) for number, weight in zip(numbers, weights, strict=True))
        mean = sum(products) / _total(weights)
    rounded = _rounded(mean)
    return mean if math.isinf(rounded) or (Fraction in kinds and float not in kinds) else rounded


def _parts(numbers: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    return [number.real for number in numbers], [number.imag for number in numbers]


def _not_finite(numbers: Sequence[Any]) -> float | None:
    """What NaNs and infinities make of a sum, if there are any. Every NaN that we return has the same bits."""
    total = sum(number for number in numbers if type(number) is float and not math.isfinite(number))
    return math.nan if math.isnan(total) else total or None


def _total(numbers: Sequence[Any]) -> Fraction:
    """The sum of finite real numbers, with no rounding at all."""
    total = Fraction(sum(number for number in numbers if type(number) is not float))
    floats = [number for number in numbers if type(number) is float]
    try:
        # Each round moves the next 53 bits of the sum out of the list, far faster than a Fraction for each float.
        while part := math.fsum(floats):
            total += Fraction(part)
            floats.append(-part)
    except OverflowError:
        total += sum(map(Fraction, floats))
    return total


def _rounded(exact: Fraction) -> float:
    """The nearest float, or an infinity beyond their range. Adding 0.0 turns -0.0 into 0.0."""
    try:
        return float(exact) + 0.0
    except OverflowError:
        return math.inf if exact > 0 else -math.inf
