"""The cases of the `deep` profile. None is written for a particular bug."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from math import sqrt
from random import Random

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options
from rankproof.collectives.plan import covering, sizes
from rankproof.collectives.plan.algorithms import reached_by
from rankproof.collectives.plan.axes import Row, Space, explore
from rankproof.collectives.plan.profiles import calls_for, largest_size, plain_trials, why_unsupported
from rankproof.model.cases import DTYPES, OPS, REDUCTIONS, VALUES, Case
from rankproof.model.meaning import buffer_counts
from rankproof.units import KIB, MIB

# Seconds for the fuller combinations: of one op and dtype, of the whole profile, and under one forced algorithm.
_NARROW_SECONDS, _MOST_SECONDS, _FORCED_SECONDS = 6.0, 40.0, 0.5
# Rough costs at 2 ranks. The plan must be the same on every rank and in every run, so it cannot ask a clock.
_OTHER_CASE_SECONDS = 0.002
_BYTES_A_SECOND = 400 * MIB

# Long enough for a vector loop and its tail, and with a factor, so that every layout has its gaps.
_SMALL = (35, 45, 66, 70, 75, 99, 102, 105)
# Past every library's eager limit. Now and then a large case takes the largest size instead.
_LARGE, _ONE_LARGEST_IN = (66 * KIB, 130 * KIB, 260 * KIB), 24


def deep_trials(options: Options, capabilities: Capabilities) -> list[Trial]:
    """The quick profile's cases, each setting alone, pairwise coverage, and fuller combinations as time allows."""
    reaches = reached_by(options)

    def accepts(case: Case) -> bool:
        return reaches(case) and why_unsupported(case, capabilities) is None

    spaces = [space for op in options.ops or OPS if (space := explore(op, options, capabilities, accepts))]
    seconds = min(_MOST_SECONDS, _NARROW_SECONDS * sqrt(len(spaces) * len(options.dtypes or DTYPES)))
    seconds = _FORCED_SECONDS if options.forced else seconds
    # One setting at a time comes first, so that a hang or crash is met in the case that says most about it.
    first: list[Case] = []
    rest: list[Case] = []
    for space in spaces:
        random = Random(f"{options.seed} {space.op}")
        sizer = _Sizer(space, options, capabilities.size, random)
        first += chain.from_iterable(map(sizer.small_and_large, covering.alone(space)))
        rows = chain(() if options.forced else _every_datum(space), covering.in_pairs(space, random))
        rest += chain.from_iterable(map(sizer.small_and_large, rows))
        rest += _fuller(space, sizer, seconds / len(spaces), _pricer(options, capabilities.size))
    rest.sort(key=lambda case: _table_order(case, capabilities.size))
    cases = dict.fromkeys(chain(filter(reaches, _ladder(options, capabilities)), first, rest))
    return [Trial(case, calls_for(case, options, capabilities.size)) for case in cases]


def _ladder(options: Options, capabilities: Capabilities) -> Iterator[Case]:
    """The quick profile's cases, which bring the size switches, and the count of what the back end lacks."""
    return (trial.case for trial in plain_trials(replace(options, profile="quick"), capabilities))


def _every_datum(space: Space) -> Iterator[Row]:
    """A plain row for each dtype, reduction and kind of value, since a library has a kernel for each."""
    data, *others = space.factors
    plain = tuple(chain.from_iterable(factor[0] for factor in others))
    return filter(space.allows, (row + plain for row in data))


class _Sizer:
    """Gives rows their sizes."""

    def __init__(self, space: Space, options: Options, ranks: int, random: Random) -> None:
        self._space, self._random, self._sizes = space, random, options.sizes
        self._largest = largest_size(options, space.op, ranks)
        self._ladders = {
            item: _switch_ladder(space.op, ranks, item, min(self._largest, MIB // 2) // item)
            for item in {dtype.size for dtype in DTYPES.values()}
        }

    def small_and_large(self, row: Row) -> list[Case]:
        """A row's case at one small and one large size."""
        case, random = self._space.case(row), self._random
        most = self._largest // case.itemsize
        if self._sizes is not None:
            return self._as_asked(case)
        if not (case.count and most):
            return [case] if most else []
        size = self._largest if random.randrange(_ONE_LARGEST_IN) == 0 else random.choice(_LARGE)
        large = min(size // case.itemsize, most)
        # An odd multiple of 15 has two small factors, and leaves a tail after any vector loop.
        large -= (large - 15) % 30 if large >= 15 else 0
        return [replace(case, count=min(count, most)) for count in (random.choice(_SMALL), large)]

    def anywhere(self, row: Row) -> list[Case]:
        """A row's case at one size from the ladder of switches."""
        case = self._space.case(row)
        if self._sizes is not None:
            return self._as_asked(case)
        ladder = self._ladders[case.itemsize]
        return [replace(case, count=self._random.choice(ladder))] if ladder else []

    def _as_asked(self, case: Case) -> list[Case]:
        counts = [size // case.itemsize for size in self._sizes or () if size % case.itemsize == 0]
        return [replace(case, count=count) for count in counts if bool(count) == bool(case.count)]


def _switch_ladder(op: str, ranks: int, itemsize: int, most: int) -> list[int]:
    return sorted(count for count in sizes.main_counts(op, ranks, itemsize, most) if 0 < count <= most)


def _fuller(space: Space, sizer: _Sizer, seconds: float, price: Callable[[Case], float]) -> Iterator[Case]:
    """As far through every combination as the time goes: first at any one size, then at a small and a large one."""
    for give_sizes in (sizer.anywhere, sizer.small_and_large):
        for row in covering.spread_out(space):
            cases = give_sizes(row)
            seconds -= sum(map(price, cases)) or _OTHER_CASE_SECONDS
            if seconds < 0:
                return
            yield from cases


def _pricer(options: Options, ranks: int) -> Callable[[Case], float]:
    """A function that estimates the seconds which a case takes."""
    fixed, repeats = options.traits.case_seconds, (options.repeat or 3) / 3

    def price(case: Case) -> float:
        moved = 3 * sum(buffer_counts(case, case.group_size(ranks))) * case.itemsize
        return (fixed + moved / _BYTES_A_SECOND) * case.depth * repeats * ranks / 2

    return price


def _table_order(case: Case, world: int) -> tuple[int, ...]:
    """A sort key under which neighbours share the tables that their payloads are cut from."""
    reduction = REDUCTIONS.index(case.reduce) if case.reduce else -1
    return list(DTYPES).index(case.dtype), reduction, VALUES.index(case.values), case.group_size(world)
