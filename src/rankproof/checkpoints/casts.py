"""Raw elements as numbers, and from one type to another.

bfloat16 is the upper half of a float32, and is handled as that, since ml_dtypes can take a second to import.
"""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankproof.checkpoints.dtypes import BY_NAME, DType, count_non_finite, to_float32

_BFLOAT16, _FLOAT32 = BY_NAME["bfloat16"], BY_NAME["float32"]
_BFLOAT16_NAN = 0x7FC0


@cache
def _number_type(dtype: DType) -> Any:
    name = "bool_" if dtype.name == "bool" else dtype.name
    return getattr(np, name, None) or getattr(import_module("ml_dtypes"), name, None)


def has_numbers(dtype: DType) -> bool:
    """Whether an element is one number, as those of packed and quantized types are not."""
    return dtype == _BFLOAT16 or _number_type(dtype) is not None


def is_real_float(dtype: DType) -> bool:
    return dtype.is_float and dtype.lanes == 1 and has_numbers(dtype)


def as_numbers(dtype: DType, elements: NDArray[np.void]) -> NDArray[Any]:
    """Raw elements as numbers; or as their bits, if the type has no numbers."""
    if dtype == _BFLOAT16:
        return to_float32(dtype, elements)
    return elements.view(_number_type(dtype) or f"<u{dtype.size}")


def cast(elements: NDArray[np.void], source: DType, target: DType) -> NDArray[np.void]:
    """Convert raw elements. Floats are rounded to the nearest, and ties to even, as torch and JAX do."""
    if source == target:
        return elements
    numbers = as_numbers(source, elements)
    with np.errstate(all="ignore"):
        # Not every two small floats convert directly. torch takes float64 through float32 too, and so rounds twice.
        if target.is_float and target.size < _FLOAT32.size:
            numbers = numbers.astype(np.float32, copy=False)
        result = (
            _round_to_bfloat16(numbers) if target == _BFLOAT16 else numbers.astype(_number_type(target), copy=False)
        )
    return result.view(f"V{target.size}")


def _round_to_bfloat16(numbers: NDArray[np.float32]) -> NDArray[np.uint16]:
    bits = np.atleast_1d(numbers).view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    result = rounded.astype(np.uint16).reshape(numbers.shape)
    # The carry could turn a NaN into an infinity or a zero.
    if numbers.size and np.isnan(numbers.max()):
        result[np.isnan(numbers)] = _BFLOAT16_NAN
    return result


def count_overflows(elements: NDArray[np.void], source: DType, result: NDArray[np.void], target: DType) -> int:
    """How many finite elements a cast between floats has turned into infinity or NaN."""
    if not (after := count_non_finite(target, result)):
        return 0
    return after - count_non_finite(source, elements)
