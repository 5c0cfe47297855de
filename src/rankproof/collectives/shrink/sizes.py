"""At which counts a fault shows: from where, up to where, and in what pattern. Pure, given a way to try counts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import gcd

Fails = Callable[[Iterable[int]], dict[int, bool]]
"""Tries each count. It may leave out some that the library refuses."""

# Counts this small are all tried, since a fault may skip any of them.
_SMALL_COUNTS = 9
_MOST_NEIGHBOURS = 32


@dataclass(frozen=True)
class Pattern:
    """The fault shows when the count leaves one of these remainders."""

    modulus: int = 1
    remainders: frozenset[int] = frozenset({0})

    def words(self, itemsize: int, ranks: int) -> str | None:
        """A line for the finding, or None if every count fails."""
        modulus, remainders = self.modulus, sorted(self.remainders)
        if modulus == 1:
            return None
        if modulus == 2:
            return f"only when the count is {'odd' if remainders == [1] else 'even'}"
        of = f"the {ranks} ranks" if modulus == ranks else f"{modulus} ({modulus * itemsize} bytes)"
        if remainders == [0] or remainders == list(range(1, modulus)):
            return f"only when the count is {'a' if remainders == [0] else 'no'} multiple of {of}"
        return f"only when the count leaves {' or '.join(map(str, remainders))} modulo {modulus}"


def find_pattern(fails: Fails, start: int, width: int, others: Iterable[int]) -> Pattern:
    """The period of the failing counts, from `width` counts in a row, in which it must repeat.

    A longer period shows only as the common divisor of the `others` that are known to fail.
    """
    tried = fails(range(start, start + width))
    wrong = [count for count, failed in tried.items() if failed]
    for modulus in range(1, width // 2 + 1):
        remainders = frozenset(count % modulus for count in wrong)
        if wrong and all(failed == (count % modulus in remainders) for count, failed in tried.items()):
            return Pattern(modulus, remainders)
    known = {start, *others}
    if wrong == [start] and len(known) > 2 and (common := gcd(*known)) > width // 2:
        return Pattern(common)
    return Pattern()


def find_smallest(fails: Fails, failing: int, pattern: Pattern) -> int:
    """The least count that fails, given one that does. A ladder below it finds any lower band."""
    step = pattern.modulus
    base = failing % step or step
    rungs = sorted({base + (failing - base >> shift) // step * step for shift in range(failing.bit_length() + 1)})
    tried = fails([*rungs[:-1], *range(1, min(failing, _SMALL_COUNTS))])
    high = min([failing, *(count for count, failed in tried.items() if failed)])
    low = max((count for count in rungs if count < high and (high - count) % step == 0), default=high)
    high = _bisect(fails, low, high, step)
    neighbours = fails(range(max(1, high - min(step, _MOST_NEIGHBOURS)), high))
    return min([high, *(count for count, failed in neighbours.items() if failed)])


def find_end(fails: Fails, failing: int, most: int, pattern: Pattern) -> int | None:
    """The last failing count of the band, if the largest counts up to `most` pass."""
    step = pattern.modulus
    top = failing + (most - failing) // step * step
    if top <= failing or any(fails(range(top, max(failing, top - 2 * step), -step)).values()):
        return None
    rungs = [failing + (step << shift) for shift in range(top.bit_length()) if failing + (step << shift) < top]
    for low, high in zip([failing, *rungs], [*rungs, top], strict=True):
        if not fails([high]).get(high):
            return _bisect(fails, high, low, step)
    return None


def _bisect(fails: Fails, right: int, wrong: int, step: int) -> int:
    """The failing count next to the edge between one that passes and one that fails."""
    while abs(wrong - right) > step:
        middle = min(right, wrong) + abs(wrong - right) // step // 2 * step
        right, wrong = (right, middle) if fails([middle]).get(middle) else (middle, wrong)
    return wrong
