"""Bit patterns that real tensors are full of, which a transport may take for a flag, compress, or treat as floats."""

import zlib
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rankproof.collectives.payload.mixing import mix, mix_each
from rankproof.model.cases import DTYPES, Array, DType

FLOAT_FORMATS = {"float32": (4, 23), "float16": (2, 10), "bfloat16": (2, 7), "float64": (8, 52)}
"""The bytes and the mantissa bits of each."""

_CELL = 8
# Runs as shares of the table. The first is so long that two windows in a row can lie in it.
_LONG_RUNS = (("zero", 0.3), ("ones", 0.13), ("sign", 0.07))
# The short runs that follow them have 16 bytes to 16 KiB.
_SHORTEST_RUN, _RUN_DOUBLINGS, _LONGEST_GAP = 16, 11, 512
_U = np.uint64


@dataclass(frozen=True)
class Overlay:
    """Elements to lay over a table of ordinary values."""

    values: Array
    is_set: Array
    """Where the pattern takes the ordinary value's place."""
    run: Array
    """A number that is the same along a run. In a sum it chooses the one rank that contributes there."""


def notable_words(width: int) -> list[int]:
    """Words of this many bytes that a transport may reserve: zero, all ones, the sign bit, and the floats' own."""
    sign, ones = 1 << 8 * width - 1, (1 << 8 * width) - 1
    words = [0, ones, sign, sign - 1, 1]
    for size, mantissa in FLOAT_FORMATS.values():
        if size == width:
            infinity, quiet = (sign - 1) >> mantissa << mantissa, 1 << mantissa - 1
            nans, subnormals = (infinity | quiet, infinity | 1, infinity | quiet - 1), (1, 2 * quiet - 1, quiet | 5)
            words += [word | negative for word in (infinity, *nans, *subnormals) for negative in (0, sign)]
    return list(dict.fromkeys(words))


@lru_cache(maxsize=4)
def pattern(seed: int, dtype: str, values: str, length: int) -> Overlay:
    """The pattern for a table of `length` bytes, a multiple of 16. `values` is one of `PATTERN_VALUES`."""
    kind, key = DTYPES[dtype], mix(seed, zlib.crc32(f"{dtype} {values}".encode()))
    if values == "special":
        data, is_set = _scattered(key, kind.real.size, length)
        run = np.arange(length) // (2 * _CELL)
    elif values == "runs":
        data, is_set, run = _runs(key, kind.real.size, length)
    else:
        data, is_set, run = np.zeros(length, np.uint8), np.ones(length, bool), np.zeros(length, int)
    if kind.family == "bool":
        data &= 1
    return Overlay(data.view(kind.numpy), is_set[:: kind.size], run[:: kind.size])


def summable(values: Array, kind: DType) -> Array:
    """The values without subnormals, which hardware may flush in a sum, or signalling NaNs, at which numpy warns."""
    if kind.is_integer:
        return values
    parts = values.view(kind.real.numpy).copy()
    with np.errstate(invalid="ignore"):
        parts[(abs(parts) < kind.real.limits.smallest_normal) & (parts != 0)] = -0.0
        parts[np.isnan(parts)] += 0
    return parts.view(values.dtype)


def _scattered(key: int, item: int, length: int) -> tuple[Array, Array]:
    """Cells of 8 bytes, most of which are full of notable words: of the element's own width, or of another."""
    cells = length // _CELL
    choice = mix_each(mix(key, 0), np.arange(cells))
    widths = np.array([item, item, item, 4, 4, 2, 8, 1])[choice & _U(7)]
    data = np.empty((cells, _CELL), np.uint8)
    for width in (1, 2, 4, 8):
        # The sign bit alone and all ones are the commonest flags, so each gets a fifth of the draws.
        words = notable_words(width)
        pool = np.array(words + words[1:3] * (len(words) // 3), f"u{width}")
        count = np.count_nonzero(widths == width) * _CELL // width
        drawn = pool[mix_each(mix(key, width), np.arange(count)) % _U(len(pool))]
        data[widths == width] = drawn.view(np.uint8).reshape(-1, _CELL)
    # An eighth of the cells are turned by some bytes, so that their words lie off their alignment.
    turns = np.where(choice >> _U(8) & _U(7) == 0, choice >> _U(16) & _U(7), 0).astype(int)
    data = np.take_along_axis(data, (np.arange(_CELL) + turns[:, None]) % _CELL, axis=1)
    return data.ravel(), np.repeat(choice >> _U(24) & _U(3) != 0, _CELL)


def _runs(key: int, item: int, length: int) -> tuple[Array, Array, Array]:
    """Runs of one word each, with ordinary values between them. They start and end at any element."""
    data, is_set, run = np.zeros(length, np.uint8), np.zeros(length, bool), np.zeros(length, int)
    words = notable_words(item)
    named = dict(zip(("zero", "ones", "sign"), words, strict=False))
    at = number = 0
    while at < length:
        drawn = mix(key, number)
        if number < len(_LONG_RUNS):
            word, size = named[_LONG_RUNS[number][0]], int(_LONG_RUNS[number][1] * length)
        else:
            word = 0 if drawn & 1 else words[(drawn >> 8) % len(words)]
            size = (_SHORTEST_RUN << (drawn >> 16) % _RUN_DOUBLINGS) + (drawn >> 24) % _SHORTEST_RUN
        span = slice(at, at + size // item * item)
        data[span].view(f"u{item}")[:] = word
        is_set[span], run[span] = True, number
        at, number = span.stop + (1 + (drawn >> 32) % _LONGEST_GAP) * item, number + 1
    return data, is_set, run
