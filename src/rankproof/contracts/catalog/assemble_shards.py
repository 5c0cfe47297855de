"""The assemble-shards contract."""

from collections.abc import Callable, Iterator
from itertools import product
from random import Random
from typing import Any

from rankproof.aggregate import assemble_shards
from rankproof.contracts.catalog import arithmetic
from rankproof.contracts.catalog.arithmetic import draw_float, draw_integer, replaced, shuffled
from rankproof.contracts.catalog.assemble_shards_mistakes import MISTAKES, check_each_start
from rankproof.contracts.contract import Args, ArrayLayout, AsArray, Contract, Family, NamedCase

_Draw = Callable[[Random], Args]


def _exact_cover(rng: Random, value: Callable[[Random], float] = draw_integer, least: int = 1, most: int = 5) -> Args:
    """Shards that cover their range exactly once, in order."""
    shards: list[Any] = []
    total, width = 0, rng.choice([None, None, 1, 2, 3])
    for _ in range(rng.randint(least, most)):
        shards.append([total, [value(rng) for _ in range(width or rng.randint(1, 4))]])
        total += len(shards[-1][1])
    return [shards, total]


def _shuffle(draw: _Draw) -> _Draw:
    def shuffle(rng: Random) -> Args:
        shards, total = draw(rng)
        return [shuffled(rng, shards), total]

    return shuffle


def _gap(rng: Random) -> Args:
    shards, total = _exact_cover(rng)
    values = rng.choice(shards)[1]
    del values[rng.randrange(len(values)) :]
    return [[shard for shard in shards if shard[1]], total]


def _overlap(rng: Random) -> Args:
    shards, total = _exact_cover(rng, least=2)
    place = rng.randrange(len(shards) - 1)
    start, values = shards[place]
    if rng.random() < 0.5:
        values.append(rng.choice([shards[place + 1][1][0], draw_integer(rng)]))
    else:
        shards.append([start + rng.randrange(len(values)), [draw_integer(rng)]])
    return [shards, total]


def _repeat(rng: Random) -> Args:
    shards, total = _exact_cover(rng)
    start, values = rng.choice(shards)
    return [[*shards, [start, rng.choice([values.copy(), [value + 1 for value in values]])]], total]


def _gap_and_overlap(rng: Random) -> Args:
    """A cover with the right number of values, in the wrong places."""
    shards, total = _exact_cover(rng, least=2, most=6)
    moved = rng.choice(shards)
    moved[0] = rng.choice([start for start in range(total - len(moved[1]) + 1) if start != moved[0]])
    if len(shards) > 3 and rng.random() < 0.5:
        # Opposite moves keep the sum of the positions, and the first and last shards in place.
        shards, total = [[start, [draw_integer(rng)]] for start in range(len(shards))], len(shards)
        shards[1][0] -= 1
        shards[-2][0] += 1
    return [shards, total]


def _out_of_range(rng: Random) -> Args:
    shards, total = _exact_cover(rng)
    step = rng.choice([1, 2])
    choices = [
        [shards, max(total - step, 0)],
        [[*shards, [total + step - 1, [draw_integer(rng)]]], total],
        [[[start + step, values] for start, values in shards], rng.choice([total, total + step])],
    ]
    return rng.choice(choices)


def _negative_start(rng: Random) -> Args:
    shards, total = _exact_cover(rng)
    choices = [
        [[[start - 1, values] for start, values in shards], rng.choice([total, total - 1])],
        [[*shards[:-1], [shards[-1][0] - total, shards[-1][1]]], total],
        [[[-1, [draw_integer(rng)]], *shards], total],
    ]
    return rng.choice(choices)


def _empty_last(rng: Random) -> Args:
    """A cover that ends in an empty shard, as a rank has when there are fewer rows than ranks."""
    shards, total = rng.choice([_exact_cover, _exact_cover, _gap])(rng)
    return [[*shards, [total, []]], total]


def _empty_anywhere(rng: Random) -> Args:
    shards, total = _exact_cover(rng)
    return [[*shards, [rng.choice(shards)[0], []]], total]


def _is_borderline(args: Args) -> bool:
    """Whether an empty shard lies anywhere but at the end."""
    shards, total = args
    return any(not values and start != total for start, values in shards)


def _agree(args: Args, actual: Any, expected: Any) -> bool:
    """Assembling does no arithmetic, so values must be equal. Python's True equals 1, and is refused."""
    if isinstance(actual, list) and any(isinstance(value, bool) for value in actual):
        return False
    return bool(actual == expected)


def _tiny() -> Iterator[Args]:
    for total in range(3):
        yield [[], total]
        for start, values in product((0, 1, -1), ([1], [0], [1, 2])):
            yield [[[start, values]], total]
        for first, second in product((0, 1), repeat=2):
            yield [[[first, [1]], [second, [2]]], total]


def _simpler(args: Args) -> Iterator[Args]:
    """Smaller inputs: fewer shards, fewer positions, neighbours joined, and last of all simpler values."""
    shards, total = args
    candidates: list[Args] = [[fewer, total] for fewer in arithmetic.shorter_lists(shards)]
    for start, values in shards:
        candidates.append(_cut_out(shards, total, start, start + len(values)))
    for at in range(-1, total + 1):
        candidates.append(_cut_out(shards, total, at, at + 1))
    for place, (start, values) in enumerate(shards):
        for other, (following, more) in enumerate(shards):
            if other != place and following == start + len(values):
                joined = replaced(shards, place, [start, values + more])
                candidates.append([joined[:other] + joined[other + 1 :], total])
        for shorter in arithmetic.shorter_lists(values):
            candidates.append([replaced(shards, place, [start, shorter]), total])
        candidates.append([replaced(shards, place, [start - 1 if start > 0 else 0, values]), total])
    candidates.append([shards, total - 1])
    for shards_left, total_left in candidates:
        # Whether an empty shard outside the range, or inside another shard, spoils a cover is not for us to say.
        edges = {total_left, *(start for start, values in shards_left if values and 0 <= start <= total_left)}
        if total_left >= 0 and all(values or start in edges for start, values in shards_left):
            yield [shards_left, total_left]
    for place, (start, values) in enumerate(shards):
        for at, value in enumerate(values):
            for new in arithmetic.simpler_numbers(value):
                yield [replaced(shards, place, [start, replaced(values, at, new)]), total]


def _cut_out(shards: list[Any], total: int, first: int, stop: int) -> Args:
    """Removes these positions from every shard and from the total, and closes the hole."""

    def moved(at: int) -> int:
        return at - max(min(at, stop) - max(first, 0), 0)

    cut = [
        [moved(start), [value for at, value in enumerate(values, start) if not first <= at < stop]]
        for start, values in shards
    ]
    return [[new for new, old in zip(cut, shards, strict=True) if new[1] or not old[1]], moved(total)]


CONTRACT = Contract(
    name="assemble-shards",
    parameters="shards, total",
    rule="Each shard is [start, values]. The result is the joined values if the shards cover 0..total once each, "
    "and null if not.",
    root_cause="Joining pieces shows nothing about which positions they cover.",
    cases=(
        NamedCase("whole, out of order", [[[2, [2, 3]], [0, [0, 1]]], 4], [0, 1, 2, 3]),
        NamedCase("overlap", [[[0, [0, 1, 2]], [2, [2, 3]]], 4], None),
        NamedCase("gap at the start", [[[1, [1]]], 2], None),
        NamedCase("gap at the end", [[[0, [0]]], 2], None),
        NamedCase("nothing expected", [[], 0], []),
        NamedCase("no shards, one value expected", [[], 1], None),
    ),
    array_layouts=(
        ArrayLayout(
            "each shard's values as one {}",
            lambda args: [[[start, AsArray(values)] for start, values in args[0]], args[1]],
        ),
    ),
    families=(
        Family("shuffled shards", _shuffle(_exact_cover)),
        Family(
            "zeros and equal values", _shuffle(lambda rng: _exact_cover(rng, lambda rng: rng.choice([0, 0, -1, 7])))
        ),
        Family("fractions", _shuffle(lambda rng: _exact_cover(rng, draw_float))),
        Family("many shards", _shuffle(lambda rng: _exact_cover(rng, least=6, most=70))),
        Family("gaps", _shuffle(_gap)),
        Family("overlaps", _shuffle(_overlap)),
        Family("repeated shards", _shuffle(_repeat)),
        Family("gaps that cancel overlaps", _shuffle(_gap_and_overlap)),
        Family("shifted or past the end", _shuffle(_out_of_range)),
        Family("negative starts", _shuffle(_negative_start)),
        Family("an empty shard at the end", _shuffle(_empty_last)),
    ),
    strict_families=(
        Family(
            "values keep every bit",
            _shuffle(lambda rng: _exact_cover(rng, lambda rng: rng.choice([0.1, 2**63 + 1, 1e308]))),
        ),
    ),
    borderline_families=(Family("an empty shard between others", _shuffle(_empty_anywhere)),),
    is_borderline=_is_borderline,
    answer=assemble_shards,
    agree=_agree,
    tiny=_tiny,
    simpler=_simpler,
    mistakes=MISTAKES,
    repair=check_each_start,
)
