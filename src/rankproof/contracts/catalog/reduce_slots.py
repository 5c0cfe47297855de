"""The reduce-slots contract."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from random import Random
from typing import Any

from rankproof.aggregate import reduce_slots
from rankproof.contracts.catalog import arithmetic
from rankproof.contracts.catalog.arithmetic import draw_float, draw_integer, draw_number, replaced, shuffled
from rankproof.contracts.catalog.reduce_slots_mistakes import MISTAKES, sum_by_declared_slot
from rankproof.contracts.contract import Args, ArrayLayout, AsArray, Contract, Family, NamedCase

_WORKERS = "abcdefgh"


def _rows(rng: Random, slots: Sequence[int], value: Callable[[Random], float] = draw_integer) -> list[Any]:
    """Rows from one to four different workers for each slot."""
    return [[slot, worker, value(rng)] for slot in slots for worker in rng.sample(_WORKERS, rng.randint(1, 4))]


def _dense(value: Callable[[Random], float]) -> Callable[[Random], Args]:
    return lambda rng: [shuffled(rng, _rows(rng, range(rng.randint(1, 4)), value))]


def _sparse(rng: Random) -> Args:
    return [shuffled(rng, _rows(rng, rng.sample(range(rng.choice([12, 120, 5000])), rng.randint(1, 5))))]


def _repeats(rng: Random) -> Args:
    rows = _rows(rng, range(rng.randint(1, 3)))
    again = [[slot, worker, rng.choice([value, draw_integer(rng)])] for slot, worker, value in rng.choices(rows, k=2)]
    return [shuffled(rng, rows + again)]


def _equal(rng: Random) -> Args:
    value = draw_number(rng)
    return _dense(lambda _: value)(rng)


def _zeros(rng: Random) -> Args:
    rows = _rows(rng, range(rng.randint(1, 4)), lambda rng: rng.choice([0, 0, 0.0, draw_integer(rng)]))
    return [shuffled(rng, rows + [[slot, worker.upper(), -value] for slot, worker, value in rows if slot % 2])]


def _spread(rng: Random, values: Sequence[float], slots: int) -> Args:
    """One row for each value, each from a worker of its own, in slots chosen at random."""
    return [[[rng.randrange(slots), f"w{place}", value] for place, value in enumerate(values)]]


def _many(rng: Random) -> Args:
    return _spread(rng, [draw_number(rng) for _ in range(rng.randint(9, 300))], rng.choice([1, 7, 200]))


def _huge_integers(rng: Random) -> Args:
    size = rng.choice([2**53, 2**63, 10**30, 10**400])
    return _spread(rng, [size + 1, *(rng.choice([size, -size, 0]) + draw_integer(rng) for _ in range(3))], 2)


def _agree(args: Args, actual: Any, expected: Any) -> bool:
    if not (_is_pairs(actual) and _is_pairs(expected) and len(actual) == len(expected)):
        return False
    for (slot, total), (right_slot, right_total) in zip(actual, expected, strict=True):
        terms = [value for declared, _, value in args[0] if declared == right_slot]
        if not arithmetic.is_number(slot) or slot != right_slot:
            return False
        # Whole numbers add up exactly, so there is no rounding to allow for.
        rounds = not all(isinstance(term, int) for term in terms)
        if not arithmetic.is_close(total, right_total, terms) or not (rounds or total == right_total):
            return False
    return True


def _is_pairs(result: Any) -> bool:
    return isinstance(result, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in result)


def _tiny() -> Iterator[Args]:
    yield [[]]
    for slot, value in product((0, 1), (0, 1, -1)):
        yield [[[slot, "a", value]]]
    for first, second, worker, one, other in product((0, 1), (0, 1), "ab", (0, 1), (0, 1)):
        yield [[[first, "a", one], [second, worker, other]]]


def _simpler(args: Args) -> Iterator[Args]:
    """Smaller inputs: fewer rows, then simpler slots, values and workers."""
    (rows,) = args
    for fewer in arithmetic.shorter_lists(rows):
        yield [fewer]
    for old in sorted({row[0] for row in rows}):
        for new in arithmetic.simpler_numbers(old):
            if new >= 0:
                yield [[[new if slot == old else slot, worker, value] for slot, worker, value in rows]]
    for old in dict.fromkeys(row[2] for row in rows):
        for new in arithmetic.simpler_numbers(old):
            yield [[[slot, worker, new if value == old else value] for slot, worker, value in rows]]
    for place, (slot, worker, value) in enumerate(rows):
        for new in arithmetic.simpler_numbers(value):
            yield [replaced(rows, place, [slot, worker, new])]
        for name in _WORKERS[:3]:
            yield [replaced(rows, place, [slot, name, value])]


CONTRACT = Contract(
    name="reduce-slots",
    parameters="rows",
    rule="Each row is [slot, worker, value]. The result lists [slot, sum] for every declared slot, in slot order.",
    root_cause="A slot is inferred from where a row arrived, instead of read from the row.",
    cases=(
        NamedCase("slots out of order", [[[2, "a", 1], [0, "a", 2], [2, "b", 3]]], [[0, 2], [2, 4]]),
        NamedCase("no rows", [[]], []),
        NamedCase("one row", [[[1, "a", 1]]], [[1, 1]]),
        NamedCase("values that cancel", [[[1, "a", -1], [1, "b", 1]]], [[1, 0]]),
        NamedCase("sparse slots", [[[5, "a", 2], [2, "b", 4]]], [[2, 4], [5, 2]]),
        NamedCase("three workers in one slot", [[[1, "a", 1], [1, "b", 2], [1, "c", 3]]], [[1, 6]]),
    ),
    array_layouts=(
        ArrayLayout(
            "each value as a {} with no dimensions",
            lambda args: [[[slot, worker, AsArray(value)] for slot, worker, value in args[0]]],
        ),
        ArrayLayout(
            "each value as a {} of one element",
            lambda args: [[[slot, worker, AsArray([value])] for slot, worker, value in args[0]]],
            boxed=True,
        ),
    ),
    families=(
        Family("shuffled rows", _dense(draw_integer)),
        Family("slots far apart", _sparse),
        Family("repeated workers and rows", _repeats),
        Family("equal values", _equal),
        Family("zeros and zero sums", _zeros),
        Family("fractions", _dense(draw_float)),
        Family("small and large values", lambda rng: _spread(rng, arithmetic.draw_small_or_large(rng, 5), 2)),
        Family("many rows", _many),
    ),
    strict_families=(
        Family("huge integers", _huge_integers),
        Family(
            "the same bits in any order", lambda rng: _spread(rng, arithmetic.draw_cancelling(rng), 1), reordered=True
        ),
    ),
    answer=reduce_slots,
    agree=_agree,
    tiny=_tiny,
    simpler=_simpler,
    mistakes=MISTAKES,
    repair=sum_by_declared_slot,
)
