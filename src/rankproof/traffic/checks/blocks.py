"""The law of sums: a weighted sum of each block of a result is the sum of the ranks' same sums, up to rounding.

So that a call's message stays small, neighbouring blocks are added into a few buckets, again with random weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

import ml_dtypes
import numpy as np

from rankproof.traffic.checks.digests import (
    LONGEST_BLOCK,
    SMALLEST_WEIGHT,
    Digest,
    Number,
    flattened,
    number_type,
    weights,
)

_MOST_BUCKETS = 128
_SHORTEST_BLOCK = 256
# A few figures, such as a loss and a count, have nothing in common, so each is judged by its own size.
_MOST_SINGLE_ELEMENTS = 16
# Rounding errors do not depend on our weights. So by Hoeffding's inequality their weighted sum passes this many times
# their norm less than once in a billion, even if every addition rounds as badly as it can.
_SPREAD = 5
# What our own sum of a block may be off by, in units of rounding times the root of the block's length.
_OWN_SPREAD = 4
# Scaling by 1 / ranks rounds the factor and the product.
_ROUNDINGS_OF_AN_AVERAGE = 2


@dataclass(frozen=True)
class Blocking:
    """How the pieces of a sum are cut into blocks and buckets. It is the same on every rank."""

    number: Number
    lengths: tuple[int, ...]
    """Of the pieces, in elements."""
    length: int
    """Of a block. Each piece's last may be shorter."""

    @cached_property
    def _firsts(self) -> list[int]:
        """Each piece's first block, and at the end the number of blocks."""
        return [0, *accumulate(-(-length // self.length) for length in self.lengths)]

    @cached_property
    def _per_bucket(self) -> int:
        return max(1, -(-self._firsts[-1] // _MOST_BUCKETS))

    @cached_property
    def buckets(self) -> int:
        return -(-self._firsts[-1] // self._per_bucket)

    @cached_property
    def _bucket_length(self) -> int:
        return min(self.length * self._per_bucket, sum(self.lengths))

    @cached_property
    def _floor(self) -> float:
        """Added to a norm, for subnormal values, whose rounding is not relative, and those whose squares we lose."""
        lost = max(float(ml_dtypes.finfo(self.number.dtype).tiny), math.sqrt(np.finfo(self.number.wide).tiny))
        return lost * math.sqrt(self._bucket_length)

    def fold(self, digests: Sequence[Digest], piece: int = 0) -> tuple[list[Any], list[float]]:
        """Each bucket's weighted sum and norm, of digests that start at this piece. Integers have no norms."""
        if self.length == 1 and len(self.lengths) == 1:
            values = np.frombuffer(digests[0].raw, self.number.dtype).tolist()
            return values, [abs(value) for value in values] if self.number.is_float else []
        with np.errstate(all="ignore"):
            parts = [self._of_blocks(digest) for digest in digests]
            sums, norms = (flattened([part[index] for part in parts]) for index in (0, 1))
            first = self._firsts[piece]
            if self._per_bucket == 1:
                before, after = [0] * first, [0] * (self.buckets - first - len(sums))
                return [*before, *sums.tolist(), *after], [*before, *norms.tolist(), *after] if len(norms) else []
            blocks = np.arange(first, first + len(sums))
            factors = weights("float64" if self.number.is_float else "int64").take(blocks, mode="wrap")
            folded, where = np.zeros(self.buckets, factors.dtype), blocks // self._per_bucket
            np.add.at(folded, where, sums * factors)
            squares = np.bincount(where, norms.astype(np.float64) ** 2, self.buckets) if len(norms) else np.empty(0)
            return folded.tolist(), np.sqrt(squares).tolist()

    def _of_blocks(self, digest: Digest) -> tuple[Any, Any]:
        if digest.raw is None:
            return flattened(digest.sums), flattened(digest.norms)
        wide = "float64" if self.number.is_float else "int64"
        values = np.frombuffer(digest.raw, self.number.dtype).reshape(digest.pieces, -1 if digest.piece_bytes else 0)
        blocks = np.zeros((digest.pieces, -(-values.shape[1] // self.length) * self.length), wide)
        blocks[:, : values.shape[1]] = values
        blocks = blocks.reshape(-1, self.length)
        norms = np.sqrt(np.einsum("ij,ij->i", blocks, blocks)) if self.number.is_float else np.empty(0)
        return np.einsum("ij,j->i", blocks, weights(wide)[: self.length]), norms

    def bounds(self, norms: list[float], scale: float) -> list[float]:
        """What a rank adds to the size of each bucket's partial sums."""
        floor = self._floor if norms else 0.0
        return [norm * scale + floor for norm in norms]

    def wrong_buckets(
        self, residuals: Sequence[Any], bounds: Sequence[float], ranks: int, is_average: bool
    ) -> tuple[list[int], bool]:
        """The buckets whose residual is more than rounding, and whether all could be judged."""
        if not self.number.is_float:
            modulus = 1 << 8 * self.number.dtype.itemsize
            return [bucket for bucket, residual in enumerate(residuals) if residual % modulus], True
        allowed = self.tolerance(ranks, is_average)
        # From here on a partial sum may overflow. No NaN or infinity is below it either.
        limit = self._largest / (2 * ranks if is_average else 2)
        judged = [bucket for bucket, bound in enumerate(bounds) if bound < limit or math.isfinite(residuals[bucket])]
        wrong = [bucket for bucket in judged if not abs(residuals[bucket]) <= allowed * bounds[bucket]]
        return wrong, len(judged) == len(bounds) and math.inf not in bounds

    @cached_property
    def _largest(self) -> float:
        return float(ml_dtypes.finfo(self.number.dtype).max)

    @cached_property
    def _roundings(self) -> tuple[float, float]:
        """The relative error of one of the library's additions, and that of our own sum of a block."""
        theirs, ours = (float(ml_dtypes.finfo(dtype).eps) / 2 for dtype in (self.number.dtype, self.number.wide))
        return theirs, _OWN_SPREAD * math.sqrt(self.length) * ours

    def tolerance(self, ranks: int, is_average: bool) -> float:
        """The largest residual that rounding can leave in any order of adding, over the sum of the inputs' norms."""
        theirs, ours = self._roundings
        return _SPREAD * (ranks - 1 + _ROUNDINGS_OF_AN_AVERAGE * is_average) * theirs + ours

    def resolution(self, ranks: int, is_average: bool) -> float:
        """The largest error in one element that could pass, as a multiple of a typical input element."""
        weight = SMALLEST_WEIGHT ** ((self.length > 1) + (self._per_bucket > 1))
        return (
            self.tolerance(ranks, is_average) * (1 if is_average else ranks) * math.sqrt(self._bucket_length) / weight
        )

    def elements(self, bucket: int) -> dict[int, tuple[int, int]]:
        """By piece, the half-open range of its elements that a bucket holds."""
        low, high = bucket * self._per_bucket, (bucket + 1) * self._per_bucket
        return {
            piece: (max(low - first, 0) * self.length, min((high - first) * self.length, length))
            for piece, (first, length) in enumerate(zip(self._firsts, self.lengths, strict=False))
            if max(first, low) < min(high, self._firsts[piece + 1])
        }


@lru_cache(maxsize=1024)
def blocking_for(piece_bytes: tuple[int, ...], dtype: str) -> Blocking:
    number = number_type(dtype)
    assert number is not None
    lengths = tuple(size // number.dtype.itemsize for size in piece_bytes)
    if sum(lengths) <= _MOST_SINGLE_ELEMENTS:
        return Blocking(number, lengths, 1)
    length = 1 << (sum(lengths) // _MOST_BUCKETS).bit_length()
    return Blocking(number, lengths, min(max(length, _SHORTEST_BLOCK), LONGEST_BLOCK))
