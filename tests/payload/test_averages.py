"""An average's payload gives the same bytes however a library rounds, in whatever order it adds."""

from fractions import Fraction

import numpy as np
import pytest

from rankproof.backends.dialect import carrier
from rankproof.collectives.payload.values import Recipe, why_inexact
from rankproof.collectives.scripts.data import write_piece
from rankproof.model.cases import DTYPES, Case

FLOATS = ("float32", "float16", "bfloat16", "float64")


class Arithmetic:
    """One float type's rounding, on exact fractions."""

    def __init__(self, name, size):
        dtype = DTYPES[name]
        self._digits, self._least_exponent = dtype.digits, int(dtype.limits.minexp)
        # As NCCL does, by way of float32 for the narrow types.
        self._scale = Fraction(float(np.array(1 / size, f"f{max(4, dtype.size)}").astype(dtype.numpy)))

    def round(self, value):
        if not value:
            return value
        exponent = value.numerator.bit_length() - value.denominator.bit_length()
        exponent -= abs(value) < Fraction(2) ** exponent
        unit = Fraction(2) ** (max(exponent, self._least_exponent) - self._digits + 1)
        return round(value / unit) * unit

    def add(self, total, value, *, fused):
        product = value * self._scale
        return self.round(total + (product if fused else self.round(product)))

    def ring(self, values, *, fused):
        total = Fraction(0)
        for value in values:
            total = self.add(total, value, fused=fused)
        return total

    def tree(self, values, *, fused):
        """Each rank adds its own value to one child's sum, and then the other child's."""
        if not values:
            return Fraction(0)
        own, rest = values[0], values[1:]
        left, right = (self.tree(half, fused=fused) for half in (rest[::2], rest[1::2]))
        return self.round(self.add(left, own, fused=fused) + right)


def exact(array):
    return [Fraction(value) for value in array.astype(np.float64).tolist()]


def check_exact(name, size, inputs, right):
    arithmetic, random = Arithmetic(name, size), np.random.default_rng(size)
    for column, expected in zip(zip(*map(exact, inputs), strict=True), right, strict=True):
        values = [column[rank] for rank in random.permutation(size)]
        for fused in (True, False):
            assert arithmetic.ring(values, fused=fused) == arithmetic.tree(values, fused=fused) == expected, (
                size,
                values,
            )


def check_recipe(name, size, values, count):
    recipe, positions = Recipe(0, name, "avg", values, size), np.arange(count)
    right = exact(recipe.result(positions))
    check_exact(name, size, [recipe.contribution(rank, positions) for rank in range(size)], right)
    return right


@pytest.mark.parametrize("values", ["whole", "full", "subnormal"])
@pytest.mark.parametrize("size", [3, 6, 24])
def test_a_float32_average_is_exact_under_fused_and_unfused_rounding(size, values):
    assert why_inexact("float32", "avg", size) is None
    right = check_recipe("float32", size, values, 60)
    assert min(right) < 0 < max(right)


@pytest.mark.parametrize("name", FLOATS)
def test_so_is_every_average_that_the_sweep_admits(name):
    for size in range(2, 49):
        if why_inexact(name, "avg", size) is None:
            check_recipe(name, size, "whole", 8)


@pytest.mark.parametrize(("name", "size"), [("float32", 3), ("bfloat16", 7)])
def test_so_is_that_of_a_stand_alone_script(name, size):
    case = Case("all_reduce", name, 100, "avg")
    script = {"np": np, "COUNT": case.count, "SIZE": size, "DTYPE": carrier(case)}
    exec(write_piece(case, size, {}), script)
    inputs = [script["piece"](rank, 0, 0) for rank in range(size)]
    check_exact(name, size, inputs, exact(sum(inputs) / size))


def test_the_arithmetic_here_shows_the_error_where_terms_cancel():
    assert Arithmetic("float32", 3).ring([Fraction(3), Fraction(-3)], fused=True) != 0
