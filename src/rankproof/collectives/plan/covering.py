"""Chooses rows from a space: each setting alone, every pair of settings, and then ever fuller combinations."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, combinations, product
from math import gcd, prod
from random import Random

from rankproof.collectives.plan.axes import Row, Setting, Space, join

Pair = tuple[Setting, Setting]

# Each row is the best of this many allowed ones, found in at most this many draws.
_CANDIDATES, _DRAWS = 6, 400
# Stepping by this share of a cycle spreads the steps most evenly.
_GOLDEN_RATIO = 0.618
# What every library takes. Any other dtype or reduction may be refused only once it is tried.
_SURE: dict[str, set[str | None]] = {
    "dtype": {"int32", "float32", "uint8", "int64", "float64", "int8"},
    "reduce": {None, "sum", "max", "min"},
}


def alone(space: Space) -> Iterator[Row]:
    """For each form and place that a single setting makes, the plainest row that has it."""
    data, *others = space.factors
    for number, factor in enumerate(others):
        plain = set(factor[0])
        simplest = {}
        for part in sorted(factor, key=lambda part: -len(plain.difference(part))):
            simplest.update(dict.fromkeys(part, part))
        for part in dict.fromkeys(simplest.values()):
            rest = join(part if at == number else other[0] for at, other in enumerate(others))
            yield from next(([first + rest] for first in data if space.allows(first + rest)), [])


def in_pairs(space: Space, random: Random) -> Iterator[Row]:
    """Rows that give pairwise coverage: every two settings that can occur together do so in some row."""
    holders: dict[Setting, tuple[int, list[Row]]] = {}
    for number, factor in enumerate(space.factors):
        parts = defaultdict(list)
        for part in factor:
            for setting in part:
                parts[setting].append(part)
        holders |= {setting: (number, rows) for setting, rows in parts.items()}
    doubtful = _doubtful(list(holders))
    settings = [list(dict.fromkeys(chain.from_iterable(factor))) for factor in space.factors]
    within = (pair for factor in space.factors for part in factor for pair in combinations(part, 2))
    across = (pair for first, second in combinations(settings, 2) for pair in product(first, second))
    wanted = dict.fromkeys(chain(across, within))
    while wanted:
        pair = next(iter(wanted))
        choices = list(space.factors)
        for setting in pair:
            number, rows = holders[setting]
            choices[number] = rows if choices[number] is space.factors[number] else _having(choices[number], setting)
        for number, rows in enumerate(choices):
            choices[number] = _surest(rows, doubtful) if number in (0, len(choices) - 1) else rows
        if candidates := _draw(space, choices, random):
            row = max(candidates, key=lambda row: len(wanted.keys() & _credited(row, doubtful)))
            for covered in _credited(row, doubtful):
                wanted.pop(covered, None)
            yield row
        wanted.pop(pair, None)


def spread_out(space: Space) -> Iterator[Row]:
    """Every row that is not empty, once, in an order in which any first few are spread evenly over all the factors."""
    data, forms, places, (full, _) = space.factors
    total = prod(map(len, (data, forms, places)))
    step = next(step for step in range(int(total * _GOLDEN_RATIO) or 1, 2 * total + 1) if gcd(step, total) == 1)
    for turn in range(total):
        rest, form = divmod(turn * step % total, len(forms))
        place, datum = divmod(rest, len(data))
        row = data[datum] + forms[form] + places[place] + full
        if space.allows(row):
            yield row


def _doubtful(settings: list[Setting]) -> set[Setting]:
    """The settings that may keep a case from checking the others."""
    doubtful: set[Setting] = {("count", 0), ("values", "nan"), ("values", "overflow")}
    for axis, sure in _SURE.items():
        values = {value for name, value in settings if name == axis}
        doubtful |= {(axis, value) for value in values - sure if len(values) > 1}
    return doubtful


def _credited(row: Row, doubtful: set[Setting]) -> list[Pair]:
    """The pairs that a row covers. A doubtful setting may be refused, so only the pairs with it count."""
    doubts = doubtful.intersection(row)
    return [pair for pair in combinations(row, 2) if not doubts or doubts.issubset(pair)]


def _having(rows: list[Row], setting: Setting) -> list[Row]:
    return [row for row in rows if setting in row]


def _surest(rows: list[Row], doubtful: set[Setting]) -> list[Row]:
    """The rows with the fewest doubtful settings."""
    doubts = [len(doubtful.intersection(row)) for row in rows]
    fewest = min(doubts)
    return [row for row, count in zip(rows, doubts, strict=True) if count == fewest]


def _draw(space: Space, choices: list[list[Row]], random: Random) -> list[Row]:
    """A few random rows that the back end takes."""
    found: list[Row] = []
    for _ in range(_DRAWS):
        row = join(random.choice(rows) for rows in choices)
        if space.allows(row):
            found.append(row)
        if len(found) == _CANDIDATES:
            break
    return found
