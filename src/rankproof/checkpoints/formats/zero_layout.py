"""Which elements of which rank's partition make up each parameter under ZeRO."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from math import prod

from rankproof.checkpoints.description import Shape


@dataclass(frozen=True, slots=True)
class Fragment:
    """A parameter's elements in one rank: `count` from its own `offset`, at `start` of partition `group`."""

    name: str
    offset: int
    count: int
    group: int
    start: int


@dataclass(frozen=True)
class FlatGroup:
    """A group under stage 1 or 2: its parameters end to end, cut into equal partitions."""

    starts: tuple[int, ...]
    shapes: dict[str, Shape]
    share: int

    def fragments(self, number: int, rank: int) -> Iterator[Fragment]:
        """The fragments in one rank's partition. `number` is this group's."""
        low, high = rank * self.share, (rank + 1) * self.share
        for start, (name, shape) in zip(self.starts, self.shapes.items(), strict=False):
            first, stop = max(start, low), min(start + prod(shape), high)
            if first < stop:
                yield Fragment(name, first - start, stop - first, number, first - low)


def flatten(shapes: dict[str, Shape], paddings: Shape, ranks: int) -> FlatGroup:
    """Lay a group out as DeepSpeed does, which pads the whole to a multiple of twice the number of ranks."""
    lengths = [prod(shape) + (paddings[at] if at < len(paddings) else 0) for at, shape in enumerate(shapes.values())]
    starts = tuple(accumulate(lengths, initial=0))
    return FlatGroup(starts, shapes, 2 * share_of(starts[-1], 2 * ranks))


def share_of(count: int, ranks: int) -> int:
    """Each rank's part of `count` elements, rounded up."""
    return -(-count // ranks)


def stage_three(shapes: dict[str, Shape], lengths: list[int], rank: int, ranks: int) -> Iterator[Fragment]:
    """The fragments of one rank under stage 3, where each parameter takes an equal share of every rank.

    The rank's partitions, of these `lengths`, run on as one.
    """
    group = used = 0
    for name, shape in shapes.items():
        total = prod(shape)
        left = share_of(total, ranks)
        offset = rank * left
        while left and group < len(lengths):
            taken = min(left, lengths[group] - used)
            if taken and offset < total:
                yield Fragment(name, offset, min(taken, total - offset), group, used)
            offset, left, used = offset + taken, left - taken, used + taken
            if used == lengths[group]:
                group, used = group + 1, 0
