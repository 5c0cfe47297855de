"""The replica-mean contract."""

from collections.abc import Callable, Iterator
from itertools import product
from random import Random
from typing import Any

from rankproof.aggregate import replica_mean
from rankproof.contracts.catalog import arithmetic
from rankproof.contracts.catalog.arithmetic import draw_float, draw_integer, draw_number, replaced, shuffled
from rankproof.contracts.catalog.replica_mean_mistakes import MISTAKES, divide_by_replica_count
from rankproof.contracts.contract import Args, ArrayLayout, AsArray, Contract, Family, NamedCase


def _values(value: Callable[[Random], float], least: int = 1, most: int = 8) -> Callable[[Random], Args]:
    return lambda rng: [[value(rng) for _ in range(rng.randint(least, most))]]


def _repeats(rng: Random) -> Args:
    return [rng.choices([draw_number(rng) for _ in range(rng.randint(1, 3))], k=rng.randint(2, 8))]


def _zero_sum(rng: Random) -> Args:
    (values,) = _values(draw_number, most=4)(rng)
    return [shuffled(rng, [*values, -sum(values)])]


def _near_overflow(rng: Random) -> Args:
    sign = rng.choice([1, -1])
    return _values(lambda rng: sign * rng.choice([1e308, 1e308, 1.5e308]), least=2, most=4)(rng)


def _agree(args: Args, actual: Any, expected: Any) -> bool:
    (values,) = args
    return actual is None if expected is None else arithmetic.is_close(actual, expected, values, len(values))


def _tiny() -> Iterator[Args]:
    for count in range(4):
        for values in product((0, 1, -1), repeat=count):
            yield [list(values)]


def _simpler(args: Args) -> Iterator[Args]:
    """Smaller inputs: fewer values, then simpler ones, with equal values changed together first."""
    (values,) = args
    for fewer in arithmetic.shorter_lists(values):
        yield [fewer]
    for old in dict.fromkeys(values):
        for new in arithmetic.simpler_numbers(old):
            yield [[new if value == old else value for value in values]]
    for place, value in enumerate(values):
        for new in arithmetic.simpler_numbers(value):
            yield [replaced(values, place, new)]


CONTRACT = Contract(
    name="replica-mean",
    parameters="values",
    rule="The result is the arithmetic mean of every replica's value, and null if there are none.",
    root_cause="The divisor is not the number of replicas that took part.",
    cases=(
        NamedCase("two values", [[1, 3]], 2),
        NamedCase("a zero counts", [[0, 1]], 0.5),
        NamedCase("no replicas", [[]], None),
        NamedCase("one value", [[1]], 1),
        NamedCase("three unequal values", [[1, 2, 6]], 3),
        NamedCase("mixed signs", [[-1, 1, 2]], 0.6666666666666666),
    ),
    array_layouts=(
        ArrayLayout("each value as a {} with no dimensions", lambda args: [[AsArray(value) for value in args[0]]]),
        ArrayLayout(
            "each value as a {} of one element", lambda args: [[AsArray([value]) for value in args[0]]], boxed=True
        ),
        ArrayLayout("all values as one {}", lambda args: [AsArray(args[0])]),
    ),
    families=(
        Family("shuffled values", _values(draw_integer)),
        Family("repeats and equal values", _repeats),
        Family("zeros", _values(lambda rng: rng.choice([0, 0, 0.0, draw_integer(rng)]))),
        Family("values that sum to zero", _zero_sum),
        Family("fractions", _values(draw_float)),
        Family("small and large values", lambda rng: [arithmetic.draw_small_or_large(rng, rng.randint(1, 6))]),
        Family("many replicas", _values(draw_number, least=9, most=300)),
    ),
    strict_families=(
        Family("near overflow", _near_overflow),
        Family("the same bits in any order", lambda rng: [arithmetic.draw_cancelling(rng)], reordered=True),
    ),
    answer=replica_mean,
    agree=_agree,
    tiny=_tiny,
    simpler=_simpler,
    mistakes=MISTAKES,
    repair=divide_by_replica_count,
)
