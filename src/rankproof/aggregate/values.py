"""Reads what callers pass as numbers and arrays, without losing a bit."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from numbers import Integral, Rational
from operator import index
from typing import Any

import numpy as np

from rankproof.errors import UsageError
from rankproof.typechecks import brief

Number = int | float | complex | Fraction
PLAIN = frozenset({int, float, complex, Fraction})
"""The types that need no conversion."""
EXACT_IN_FLOAT = 2**53


def as_list(items: Any, what: str) -> list[Any]:
    """The items of an iterable. Strings and mappings iterate too, but are surely a mistake."""
    if isinstance(items, list):
        return items
    if not isinstance(items, str | bytes | Mapping):
        try:
            iterator = iter(items)
        except TypeError:
            pass
        else:
            return list(iterator)
    raise UsageError(f"{what} must be a list or another iterable, not {brief(items)}")


def as_record(record: Any) -> Any:
    """A row or shard to unpack by position. A string, dict or set would unpack into nonsense, so it is empty."""
    return () if isinstance(record, (str, bytes, dict, set)) else record


def as_whole(value: Any, what: str) -> int:
    """An integer. It also takes 2.0, which is how a whole number arrives in an array of floats."""
    try:
        return index(value)
    except TypeError:
        if isinstance(value, float | np.floating) and float(value).is_integer():
            return int(value)
        raise UsageError(f"{what} must be a whole number, not {brief(value)}") from None


def as_array(value: Any, what: str) -> Any:
    """A numpy array with the values of a nested list, or of any framework's array on any device."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise UsageError(f"{what} has masked elements: fill them or leave them out")
    if hasattr(value, "detach") and hasattr(value, "cpu"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        # Frameworks refuse to hand numpy a dtype that it lacks, such as bfloat16.
        if not hasattr(value, "tolist"):
            raise UsageError(f"{what} does not convert to an array: {error}") from None
        return np.asarray(value.tolist())
    if isinstance(value, Sequence) and array.dtype.kind == "f" and (np.abs(array) >= EXACT_IN_FLOAT).any():
        held = np.array(value, object)
        if any(isinstance(item, Integral) for item in held.flat):
            return held  # numpy rounded these integers to fit them beside floats.
    return array


def as_numeric(value: Any, what: str) -> Any:
    """An array of integers, float64 or complex128, or of Python numbers where those would lose something."""
    array = as_array(value, what)
    if array.dtype.kind in "iu":
        return array
    if array.dtype == object:
        return objects([_as_number(item, what) for item in array.flat]).reshape(array.shape)
    for dtype in (np.int64, np.float64, np.complex128):
        if array.dtype.kind not in "mM" and np.can_cast(array.dtype, dtype):
            return array.astype(dtype, copy=False)
    if array.dtype.kind in "fc":
        raise UsageError(f"{what} is {array.dtype}, which is wider than float64: convert it first")
    raise UsageError(f"{what} must be a number or an array of numbers, not {brief(value)}")


def as_value(value: Any, what: str) -> Any:
    """A Python number, or a numeric array of one dimension or more."""
    if type(value) in PLAIN:
        return value
    array = as_numeric(value, what)
    return array if array.ndim else array.item()


def _as_number(item: Any, what: str) -> Number:
    if isinstance(item, np.generic):
        item = as_value(item, what)
    if isinstance(item, Integral):
        return int(item)
    if isinstance(item, Rational):
        return Fraction(int(item.numerator), int(item.denominator))
    if isinstance(item, Decimal):
        return Fraction(item) if item.is_finite() else float("nan" if item.is_nan() else item)
    if isinstance(item, float | complex):
        return float(item) if isinstance(item, float) else complex(item)
    raise UsageError(f"{what} must be a number or an array of numbers, not {brief(item)}")


def objects(items: Iterable[Any]) -> Any:
    """A flat array of Python objects, which numpy does not look into or convert."""
    return np.fromiter(items, object)


def stack(values: Sequence[Any], what: str) -> Any:
    """Values of one shape as the rows of one array, in a dtype that holds each exactly."""
    shapes = sorted({np.shape(value) for value in values})
    if len(shapes) > 1:
        raise UsageError(f"{what} have different shapes, {shapes[0]} and {shapes[1]}; they are never broadcast")
    integers = [value for value in values if value.dtype.kind in "iu"]
    common = np.result_type(*{value.dtype for value in values})
    if common.kind in "fc" and (
        len(integers) == len(values) or max(map(largest, integers), default=0) > EXACT_IN_FLOAT
    ):
        return np.stack([value.astype(object) for value in values])
    return np.stack(values)


def largest(integers: Any) -> int:
    """The greatest magnitude, as a Python integer."""
    return max(int(integers.max(initial=0)), -int(integers.min(initial=0)))
