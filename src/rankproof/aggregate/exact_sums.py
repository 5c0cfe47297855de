"""The sums of `exact.py` for many groups at once, at numpy's speed.

Floats use the error-free extraction of Rump, Ogita and Oishi ("Accurate floating-point summation", 2008). Adding and
subtracting a large power of two splits off each term's leading bits, and those add up without error. Rounds go on
until what is left cannot change the rounding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from rankproof.aggregate.exact import sum_numbers
from rankproof.aggregate.values import largest, objects

_BLOCK = 1 << 15
"""Terms worked on at a time, so that the temporaries stay in cache."""
_NEAR_OVERFLOW = 2.0**1020
_EXPONENT = np.int64(0x7FF << 52)


@dataclass(frozen=True)
class _Columns:
    """Groups of terms that are the columns of a table.

    `add` sums each group, `spread` repeats one value per group for its terms, `keep` selects groups, and `split` lists
    them.
    """

    def add(self, terms: Any) -> Any:
        return terms.sum(axis=0)

    def spread(self, per_group: Any) -> Any:
        return per_group

    def keep(self, terms: Any, wanted: Any) -> tuple[Any, "_Columns"]:
        return terms.compress(wanted, axis=1), self

    def split(self, terms: Any) -> list[list[Any]]:
        groups: list[list[Any]] = terms.T.tolist()
        return groups


class _Segments:
    """Groups of terms that follow each other in a flat array, with the methods of `_Columns`. None is empty."""

    def __init__(self, lengths: Any) -> None:
        self._lengths = lengths
        self._starts = lengths.cumsum() - lengths

    def add(self, terms: Any) -> Any:
        return np.add.reduceat(terms, self._starts)

    def spread(self, per_group: Any) -> Any:
        return per_group.repeat(self._lengths)

    def keep(self, terms: Any, wanted: Any) -> tuple[Any, "_Segments"]:
        return terms.compress(self.spread(wanted)), _Segments(self._lengths.compress(wanted))

    def split(self, terms: Any) -> list[list[Any]]:
        flat = terms.tolist()
        return [flat[at : at + n] for at, n in zip(self._starts.tolist(), self._lengths.tolist(), strict=True)]


def sum_columns(table: Any) -> Any:
    """The sum over the first axis of an array from `as_numeric`."""
    flat = table.reshape(len(table), -1)
    return by_blocks(lambda block: _sum(block, _Columns()), flat).reshape(table.shape[1:])


def by_blocks(work: Callable[[Any], Any], table: Any) -> Any:
    """Apply `work` to a few columns at a time, and join the results."""
    step = max(_BLOCK // len(table), 16)
    return np.concatenate([work(table[:, at : at + step]) for at in range(0, table.shape[1] or 1, step)])


def sum_segments(terms: Any, starts: Any) -> Any:
    """The sum of each segment of a flat array from `as_numeric`. There is at least one segment."""
    bounds = np.append(starts, len(terms))
    cuts = np.unique(np.append(bounds.searchsorted(np.arange(0, len(terms), _BLOCK)), len(starts))).tolist()
    blocks = (bounds[first : last + 1] for first, last in pairwise(cuts))
    return np.concatenate([_sum(terms[block[0] : block[-1]], _Segments(np.diff(block))) for block in blocks])


def join_complex(real: Any, imaginary: Any) -> Any:
    # Not `real + 1j * imaginary`, which turns an infinity into NaN.
    return np.stack([real, imaginary], axis=-1).view(np.complex128)[..., 0]


def _sum(terms: Any, groups: _Columns | _Segments) -> Any:
    if terms.dtype == object:
        return objects(map(sum_numbers, groups.split(terms)))
    if terms.dtype.kind == "c":
        return join_complex(_sum(terms.real, groups), _sum(terms.imag, groups))
    if terms.dtype.kind == "f":
        with np.errstate(all="ignore"):
            return _sum_floats(terms, groups)
    if largest(terms) * len(terms) < 2**63:
        return groups.add(terms.astype(np.int64, copy=False))
    sums = groups.add(terms.astype(object))
    return sums.astype(np.int64) if -(2**63) <= sums.min() <= sums.max() < 2**63 else sums


def _sum_floats(terms: Any, groups: _Columns | _Segments) -> Any:
    """Each group's correctly rounded sum, by rounds of extraction over the groups that are still open."""
    left = groups.add(np.abs(terms))
    sums, unsure = np.zeros(len(left)), ~(left < _NEAR_OVERFLOW)
    # For each open group, the true sum is within `lost` of high + low + the sum of `rest`.
    rest, open_groups, places = terms, groups, np.arange(len(left))
    high, low, lost = np.zeros((3, len(left)))
    going = ~unsure
    while going.any():
        if not going.all():
            rest, open_groups = open_groups.keep(rest, going)
            places, left, high, low, lost = (column.compress(going) for column in (places, left, high, low, lost))
        pivot = open_groups.spread(_power_of_two(left) * 4)
        leading = (rest + pivot) - pivot
        rest = rest - leading
        low, error = _two_sum(low, open_groups.add(leading))
        high, low = _two_sum(high, low)
        lost = lost + np.abs(error)
        left = open_groups.add(np.abs(rest))
        doubt = lost + left
        # The factor allows for the narrower step below a power of two.
        half_step = _power_of_two(high * (1 - 2.0**-53)) * 2.0**-53
        settled = (doubt == 0) | (np.abs(low) + 2 * doubt < half_step)
        sums[places] = high
        going = ~settled & (left != 0)
        unsure[places[~settled & ~going]] = True
    if unsure.any():
        sums[unsure] = _sum_rare(*groups.keep(terms, unsure))
    return sums


def _sum_rare(terms: Any, groups: _Columns | _Segments) -> Any:
    """The sums of groups that hold a NaN or an infinity, come near overflow, or land too near a tie."""
    sums = groups.add(np.where(np.isfinite(terms), 0, terms))
    sums[np.isnan(sums)] = np.nan
    finite = sums == 0
    terms, groups = groups.keep(terms, finite)
    sums[finite] = [sum_numbers(group) for group in groups.split(terms)]
    return sums


def _power_of_two(numbers: Any) -> Any:
    """The greatest power of two within each magnitude; 0 for a subnormal, whose sums are exact anyway."""
    return (numbers.view(np.int64) & _EXPONENT).view(np.float64)


def _two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """Knuth's two-sum: the rounded sum, and exactly what the rounding lost."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)
