"""A counter-based hash (SplitMix64's finaliser), so that any rank can compute any value of any other."""

import numpy as np

from rankproof.model.cases import Array

_MASK = (1 << 64) - 1
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def mix(key: int, counter: int) -> int:
    """The 64-bit hash of a counter under a key."""
    x = (key + (counter + 1) * _GOLDEN) & _MASK
    x = ((x ^ (x >> 30)) * _FIRST) & _MASK
    x = ((x ^ (x >> 27)) * _SECOND) & _MASK
    return x ^ (x >> 31)


def mix_each(key: int, counters: Array) -> Array:
    """`mix` of each counter, as uint64."""
    x = counters.astype(np.uint64)
    x *= np.uint64(_GOLDEN)
    x += np.uint64((key + _GOLDEN) & _MASK)
    x ^= x >> np.uint64(30)
    x *= np.uint64(_FIRST)
    x ^= x >> np.uint64(27)
    x *= np.uint64(_SECOND)
    x ^= x >> np.uint64(31)
    return x
