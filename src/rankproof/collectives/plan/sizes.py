"""The element counts at which faults hide: beside switches and powers of two, and with every length of tail."""

from collections.abc import Iterable

from rankproof.collectives.plan.switches import most_wires, switches
from rankproof.units import KIB

# With more ranks than this, only the first and last few remainders are tried.
_EVERY_REMAINDER = 32


def around(counts: Iterable[int], most: int) -> set[int]:
    """Each count up to `most`, with one element fewer and one more."""
    return {count + step for count in counts if 0 < count <= most for step in (-1, 0, 1)}


def powers(most: int) -> list[int]:
    """The powers of two up to `most`."""
    return [1 << k for k in range(most.bit_length())]


def switch_counts(ranks: int, itemsize: int, op: str | None = None) -> set[int]:
    """Every library's switches, for one op or for all."""
    return {
        count for switch in switches() if op is None or op in switch.ops for count in switch.counts(ranks, itemsize)
    }


def smallest(ranks: int) -> set[int]:
    """Counts at which some ranks get no element, or only one."""
    return set(range(2 * min(ranks, _EVERY_REMAINDER) + 2)) | around((ranks, 2 * ranks), 2 * ranks)


def tails(start: int, ranks: int) -> set[int]:
    """Counts from `start` that leave every remainder modulo the ranks, and modulo twice the wires."""
    return {start + extra for extra in range(max(2 * most_wires(), min(ranks, _EVERY_REMAINDER)))}


def every_count(ranks: int, itemsize: int, most: int) -> set[int]:
    """The full ladder, up to `most` elements."""
    shares = [power // ranks for power in powers(most * ranks)]
    counts = around([*powers(most), *shares, *switch_counts(ranks, itemsize), most], most)
    # Tails take another path above a library's switches than below them.
    starts = (100, 66 * KIB // itemsize, 1100 * KIB // itemsize)
    extras = smallest(ranks).union(*(tails(start, ranks) for start in starts))
    return counts | {count for count in extras if count <= most}


def main_counts(op: str, ranks: int, itemsize: int, most: int) -> set[int]:
    """The powers of two and the op's own switches, up to `most` elements."""
    counts = around([*powers(most), *switch_counts(ranks, itemsize, op), most], most)
    return counts | {count for count in smallest(ranks) | tails(100, ranks) if count <= most}


def sample_counts(sizes: Iterable[int], itemsize: int, most: int) -> set[int]:
    """One element, and an odd count just past each size."""
    return {1} | {min(size // itemsize, most) + 1 for size in sizes}
