"""The means of `exact.py` for every element of an array at once, at numpy's speed.

A first quotient is corrected by its exact remainder. The few elements that this leaves in doubt go to `exact.py`.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from rankproof.aggregate.exact import Weight, mean_numbers
from rankproof.aggregate.exact_sums import by_blocks, join_complex, sum_columns
from rankproof.aggregate.values import EXACT_IN_FLOAT, largest, objects

# Within these bounds no product or remainder below can overflow or lose bits to underflow.
_VALUE_RANGE = 2.0**400
_WEIGHT_RANGE = 2.0**60
_STEP_ERROR = 2.0**-48
"""A generous bound on the relative error of the correction, which has been rounded only a few times."""


def mean_columns(table: Any, weights: Sequence[Weight] | None) -> Any:
    """The mean over the first axis of an array from `as_numeric`. The weights are above zero."""
    if table.dtype.kind == "c":
        return join_complex(mean_columns(table.real, weights), mean_columns(table.imag, weights))
    flat = table.reshape(len(table), -1)
    fits = flat.dtype.kind == "f" or (flat.dtype.kind in "iu" and largest(flat) <= EXACT_IN_FLOAT)
    if fits and all(1 / _WEIGHT_RANGE < weight < _WEIGHT_RANGE and float(weight) == weight for weight in weights or ()):
        divisor = _as_floats(sum((Fraction(weight) for weight in weights or [len(flat)]), Fraction()))
        with np.errstate(all="ignore"):
            means = by_blocks(lambda block: _mean_floats(block.astype(np.float64), weights, divisor), flat)
    else:
        means = objects(mean_numbers(column, weights) for column in flat.T.tolist())
        if all(type(mean) is float for mean in means):
            means = means.astype(np.float64)
    return means.reshape(table.shape[1:])


def _as_floats(exact: Fraction) -> Any:
    """A column of floats that add up to `exact`, largest first."""
    parts = []
    while exact:
        parts.append([float(exact)])
        exact -= Fraction(parts[-1][0])
    return np.array(parts)


def _mean_floats(table: Any, weights: Sequence[Weight] | None, divisor: Any) -> Any:
    """Each column's correctly rounded mean. `divisor` is the total weight, as `_as_floats` gives it."""
    finite, size = np.isfinite(table), np.abs(table)
    usable = (size < _VALUE_RANGE) & (size > 1 / _VALUE_RANGE)
    terms = np.where(usable, table, 0)
    if weights is not None:
        terms = _products(terms, np.array(weights, np.float64)[:, None])
    guess = sum_columns(terms) / divisor[0]
    terms = np.vstack([terms, _products(-guess, divisor)])
    step = sum_columns(terms) / divisor[0]
    means = guess + step
    unsure = guess + step * (1 - _STEP_ERROR) != guess + step * (1 + _STEP_ERROR)
    # Most of those are exact ties, which the addition has rounded rightly.
    unsure[unsure] = sum_columns(np.vstack([terms[:, unsure], _products(-step[unsure], divisor)])) != 0
    unsure |= (~usable & (size != 0)).any(axis=0)
    special = ~finite.all(axis=0)
    means[special] = sum_columns(table[:, special])
    unsure &= ~special
    means[unsure] = [mean_numbers(column, weights) for column in table[:, unsure].T.tolist()]
    return means


def _products(a: Any, b: Any) -> Any:
    """Dekker's exact product: rows of rounded products, then rows of exactly what the rounding lost."""
    rounded = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return np.vstack([rounded, ((a_high * b_high - rounded) + a_high * b_low + a_low * b_high) + a_low * b_low])


def _halves(numbers: Any) -> tuple[Any, Any]:
    """Veltkamp's split of each float into two of 26 bits, whose products are exact."""
    scaled = numbers * (2.0**27 + 1)
    high = scaled - (scaled - numbers)
    return high, numbers - high
