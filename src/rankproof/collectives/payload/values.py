"""The random values that payloads are cut from, chosen so that a reduction's result is exact in any order.

At each position one rank leads and may use the type's whole width, the next few contribute smaller values, and the rest
hold the reduction's identity. The lead moves on with the position, so every rank is seen however narrow the type.
"""

import zlib
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from math import gcd

import numpy as np

from rankproof.collectives.payload.markers import POISON
from rankproof.collectives.payload.mixing import mix, mix_each
from rankproof.collectives.payload.patterns import pattern, summable
from rankproof.model.cases import DTYPES, Array, DType
from rankproof.model.meaning import fold

# Any run of these bytes reads as finite, normal floats of every width. Zero and poison are left out too, so that a
# single byte that was cleared or never written always shows.
_PLAIN_BYTES = np.array([byte for byte in range(256) if 0x08 <= byte & 0x7F < 0x7C and byte != POISON], np.uint8)
# How many ranks may contribute at a position before the result saturates or hides most of them.
_MOST_ACTIVE = {"prod": 3, "max": 16, "min": 16, "band": 2, "bor": 2, "bxor": 64, "land": 2, "lor": 2, "lxor": 64}
# What each reduction comes to on bools.
_AS_LOGIC = {"sum": "lor", "max": "lor", "prod": "land", "min": "land", "band": "land", "bor": "lor", "bxor": "lxor"}
_U = np.uint64


@cache
def why_inexact(dtype: str, reduction: str | None, group_size: int) -> str | None:
    """Why no payload makes this reduction exact, if none does.

    An average's inputs are k * size for whole numbers k. A library may multiply each by a rounded 1 / size, which gives
    k * (1 + e), and may add that to a partial sum s before it rounds, as NCCL does. If k and s have one sign, the error
    k * e is at most e times the true sum s + k, so with |e| <= 2 ** -(digits + 1) it is rounded away, in any order.
    """
    if reduction != "avg":
        return None
    digits = DTYPES[dtype].digits
    # Libraries may multiply by a rounded 1 / size, in the type's own precision or in float32's.
    errors = [_reciprocal_error(group_size, bits) * 2 ** (digits + 1) for bits in {digits, max(digits, 24)}]
    exact = 2**digits >= 8 * group_size and max(errors) <= 1
    return None if exact else f"an average of {group_size} ranks cannot be checked exactly"


def has_one_sign(reduction: str | None, group_size: int) -> bool:
    """Whether all ranks' values at a position must share their sign. 1 / size is exact only for a power of two."""
    return reduction == "avg" and group_size.bit_count() > 1


def _reciprocal_error(group_size: int, digits: int) -> Fraction:
    scale = 2 ** (digits - 1 + (group_size - 1).bit_length())
    return abs(Fraction(round(Fraction(scale, group_size)) * group_size, scale) - 1)


def moved_bytes(seed: int, dtype: str | None, length: int) -> bytes:
    """Values for ops that only move them. With no dtype they suit every type; with one they cover its whole range."""
    raw = mix_each(mix(seed, zlib.crc32(str(dtype).encode())), np.arange(length // 4 + 4))
    if dtype is None:
        return _PLAIN_BYTES[raw.view(np.uint16)[:length] % len(_PLAIN_BYTES)].tobytes()
    data = raw.view(np.uint8)[:length]
    kind = DTYPES[dtype]
    if kind.family == "bool":
        data &= 1
    elif not kind.is_integer:
        parts = data.view(kind.real.numpy)
        limits = kind.real.limits
        special = np.array([0.0, -0.0, np.inf, -np.inf, limits.max, limits.smallest_subnormal]).astype(parts.dtype)
        parts[::7] = np.resize(special, len(parts[::7]))
        with np.errstate(invalid="ignore"):
            parts[np.isnan(parts)] = limits.max  # A copy need not keep a NaN's bits.
    return data.tobytes()


def moved_patterns(seed: int, dtype: str, values: str, length: int) -> bytes:
    """`moved_bytes`, with the pattern of one of `PATTERN_VALUES` laid over them."""
    kind, laid = DTYPES[dtype], pattern(seed, dtype, values, length)
    ordinary = np.frombuffer(moved_bytes(seed + 1, dtype if dtype == "bool" else None, length), np.uint8)
    return np.where(np.repeat(laid.is_set, kind.size), laid.values.view(np.uint8), ordinary).tobytes()


@dataclass(frozen=True)
class Recipe:
    """Every rank's values for one reduction, as a function of position."""

    seed: int
    dtype: str
    reduction: str
    values: str
    group_size: int

    @cached_property
    def active(self) -> int:
        """How many ranks contribute at each position."""
        if (self.dtype, self.reduction) == ("bool", "sum"):
            return 1  # Whether True + True is stored as 1 or 2 is unspecified, and gloo stores 2.
        return min(self.group_size, _MOST_ACTIVE.get(self._rule) or max(2, self._limit // 16))

    @cached_property
    def stride(self) -> int:
        """How far the lead moves a position. Sharing no factor with the size, it reaches every rank."""
        if self._rule in ("max", "min") or self.active == self.group_size:
            return 1
        return next(step for step in range(self.active, 0, -1) if gcd(step, self.group_size) == 1)

    @property
    def positions_to_see_all(self) -> int:
        """How many positions in a row it takes for every rank to affect the result."""
        if self._rule in ("max", "min"):
            return self.group_size
        return 1 if self.active == self.group_size else -(-self.group_size // self.stride)

    def contribution(self, rank: int, positions: Array) -> Array:
        """A rank's values at these positions."""
        return self._make((rank - positions * self.stride) % self.group_size, positions, self._draw_shared(positions))

    def result(self, positions: Array) -> Array:
        """The exact reduction at these positions."""
        shared = self._draw_shared(positions)
        # Ranks past the active ones hold the identity, so leaving them out changes nothing.
        inputs = (self._make(np.array([turn]), positions, shared) for turn in range(self.active))
        return fold(self.reduction, inputs, self.group_size)

    @cached_property
    def _kind(self) -> DType:
        return DTYPES[self.dtype].real

    @cached_property
    def _rule(self) -> str:
        return _AS_LOGIC.get(self.reduction, self.reduction) if self.dtype == "bool" else self.reduction

    @cached_property
    def _limit(self) -> int:
        """The largest magnitude that a result may have."""
        limit: int = 2**self._kind.digits - 1
        return limit // self.group_size if self.reduction == "avg" else limit

    @cached_property
    def _key(self) -> int:
        return mix(self.seed, zlib.crc32(f"{self.dtype} {self.reduction} {self.values}".encode()))

    def _draw_shared(self, positions: Array) -> Array:
        """Random bits that all ranks share at each position."""
        return mix_each(mix(self._key, 0), positions)

    def _make(self, turns: Array, positions: Array, shared: Array) -> Array:
        """The values of the ranks that stand `turns` places after the lead."""
        counters = positions + (turns << 32)
        real = self._make_real(turns, mix_each(mix(self._key, 1), counters), shared)
        if DTYPES[self.dtype].family != "complex":
            return real
        imaginary = self._make_real(turns, mix_each(mix(self._key, 2), counters), shared)
        if self._rule == "prod":
            # The others are real or imaginary, so that the product's parts never cancel or outgrow the mantissa.
            turned = (turns > 0) & (turns < self.active) & (imaginary < 0)
            real, imaginary = np.where(turned, 0, real), np.where(turns == 0, imaginary, np.where(turned, real, 0))
        pairs: Array = np.stack([real, imaginary], axis=1).astype(self._kind.numpy)
        return pairs.view(DTYPES[self.dtype].numpy).ravel()

    def _make_real(self, turns: Array, drawn: Array, shared: Array) -> Array:
        kind, rule, active = self._kind, self._rule, turns < self.active
        if rule in ("land", "lor", "lxor"):
            truth = np.where(active, drawn >> _U(63), _U(1 if rule == "land" else 0))
            any_nonzero: Array = truth * (drawn % _U(min(self._limit, 127)) + _U(1))
            return any_nonzero.astype(kind.numpy)
        wraps = self.values == "overflow" or (self.values == "full" and kind.family == "unsigned")
        if rule in ("band", "bor", "bxor") or (wraps and rule in ("sum", "prod")):
            identity = {"band": 2**64 - 1, "prod": 1}.get(rule, 0)
            # Odd factors keep a product that wraps from reaching zero.
            return np.where(active, drawn | _U(1) if rule == "prod" else drawn, _U(identity)).astype(kind.numpy)
        whole = self._whole_numbers(turns, drawn, shared)
        return whole.astype(kind.numpy) if kind.is_integer else self._scaled(whole, turns, shared)

    def _whole_numbers(self, turns: Array, drawn: Array, shared: Array) -> Array:
        """Integers whose every partial result stays within the limit."""
        rule, limit, lead, active = self._rule, self._limit, turns == 0, turns < self.active
        unsigned = self._kind.family == "unsigned"
        if rule in ("max", "min"):
            return self._contenders(lead, active, drawn)
        if rule == "prod":
            top = limit // 3 ** (self.active - 1)
            magnitude = np.where(lead, drawn % _U(top) + _U(1), np.where(active, _U(2) + (drawn & _U(1)), _U(1)))
        else:
            # Most positions stay far below the limit, so that a sum with a rank counted twice is exact too.
            small = max(1, limit // (4 * self.active))
            wide = lead & (shared >> _U(62) == 0)
            bound = np.where(wide, _U(limit - (self.active - 1) * small), _U(small))
            if self.values == "full":
                bound = np.where(shared & _U(1), _U(limit // self.active), bound)
            magnitude = np.where(active, (drawn % bound + _U(1)) * _U(self.group_size if rule == "avg" else 1), _U(0))
        if unsigned:
            return magnitude
        signed = magnitude.astype(np.int64)
        # Where terms cancel, the error of a rounded 1 / size would survive: see `why_inexact`.
        signs = shared if has_one_sign(rule, self.group_size) else drawn
        return np.where(active & ((signs * _U(0x9E3779B97F4A7C15)) >> _U(63) == 1), -signed, signed)

    def _contenders(self, lead: Array, active: Array, drawn: Array) -> Array:
        """For max and min: the lead tends to win, and ranks that sit out hold the worst value."""
        unsigned = self._kind.family == "unsigned"
        # Some MPI builds compare unsigned values as signed; only the "full" values look for that.
        top = self._limit // 2 if unsigned and self.values == "whole" else self._limit
        span = top if unsigned else 2 * top
        merit = np.where(
            lead, _U(span) - drawn % _U(span - span // 4), np.where(active, drawn % _U(span - span // 8), _U(0))
        )
        height = merit if self._rule == "max" else _U(span) - merit
        return height if unsigned else (height - _U(top)).view(np.int64)

    def _scaled(self, whole: Array, turns: Array, shared: Array) -> Array:
        """Floats: the whole numbers, times a power of two that all ranks share at a position."""
        limits = self._kind.limits
        numbers = whole.astype(np.float64)
        if self.values in ("full", "subnormal"):
            lowest, highest = int(limits.minexp), int(limits.maxexp) - self._kind.digits
            anywhere = lowest + ((shared >> _U(8)) % _U(highest - lowest + 1)).astype(np.int64)
            # At every other position all ranks are as large as the type allows their sum to be.
            exponent = np.where(shared & _U(1), highest, anywhere)
            if self.values == "subnormal":
                exponent = np.full(len(shared), lowest - int(limits.nmant))
            numbers = np.ldexp(numbers, np.where(turns == 0, exponent, 0) if self._rule == "prod" else exponent)
        elif self.values in ("infinite", "nan"):
            special = np.copysign(np.inf, numbers) if self.values == "infinite" else np.nan
            numbers = np.where((turns == 0) & (shared & _U(3) == 0), special, numbers)
        return numbers.astype(self._kind.numpy)


@dataclass(frozen=True)
class PatternRecipe(Recipe):
    """A sum of whole numbers, except where a pattern lies. There one rank holds it, and the others hold +0.

    That sum is the pattern itself in any order, but that -0 becomes +0 and a NaN may become another NaN.
    """

    length: int
    """Of the table, in bytes."""

    def contribution(self, rank: int, positions: Array) -> Array:
        laid = pattern(self.seed, self.dtype, self.values, self.length)
        values = summable(laid.values[positions], DTYPES[self.dtype])
        values[laid.run[positions] % self.group_size != rank] = 0
        return self._over(super().contribution(rank, positions), values, laid.is_set[positions])

    def result(self, positions: Array) -> Array:
        laid = pattern(self.seed, self.dtype, self.values, self.length)
        values = summable(laid.values[positions], DTYPES[self.dtype])
        total = fold("sum", (values, np.zeros_like(values)), 2)
        return self._over(super().result(positions), total, laid.is_set[positions])

    @staticmethod
    def _over(ordinary: Array, values: Array, is_set: Array) -> Array:
        ordinary[is_set] = values[is_set]
        return ordinary
