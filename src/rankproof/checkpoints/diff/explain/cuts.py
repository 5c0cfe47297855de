"""The ways in which a tensor may have been cut among ranks: as either checkpoint stores it, or evenly."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from rankproof.aggregate.cover import Box
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.diff.explain.explanation import SideName
from rankproof.checkpoints.diff.stored import StoredView
from rankproof.checkpoints.diff.views import slab
from rankproof.text import some

RANK_COUNTS = (*range(2, 17), 24, 32, 48, 64, 128, 256)
"""The numbers of ranks that are tried for a tensor whose shards are no longer known."""
_SMALLEST_GUESS = 2
"""Parts of one element would explain anything."""

_RANK_IN_FILE = ((re.compile(r"(?:^|/)__(\d+)_\d+\.distcp$"), 0), (re.compile(r"zero_pp_rank_(\d+)_"), 0),
                 (re.compile(r"(?:^|/)shard-(\d+)-model-"), 1))  # fmt: skip
"""Where the writers put the rank in a file's name, and the number that they give the first. This only chooses words."""


@dataclass(frozen=True)
class Part:
    """What one rank held of a tensor. Cut flat, that is several boxes."""

    boxes: tuple[Box, ...]
    name: str
    file: str = ""
    """For a part that a checkpoint stores, with `side`."""
    side: SideName | None = None

    @property
    def count(self) -> int:
        return sum(prod(box.sizes) for box in self.boxes)

    def __str__(self) -> str:
        place = some([str(box) for box in self.boxes], 3)
        return f"{self.name} ({place} in {self.side.upper()}'s {self.file})" if self.side else f"{self.name} ({place})"


Cut = tuple[Part, ...]
"""Parts that make up a tensor."""


def files_of(parts: Sequence[Part]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.file for part in parts if part.file))


def stored_cuts(a: StoredView, b: StoredView) -> list[Cut]:
    """The cut of each side that has several shards, B's first."""
    views: dict[SideName, StoredView] = {"b": b, "a": a}
    cuts = [_stored_cut(view, side) for side, view in views.items()]
    return [cut for cut in cuts if len(cut) > 1]


def _stored_cut(view: StoredView, side: SideName) -> Cut:
    boxes: dict[tuple[str, object], list[Box]] = defaultdict(list)
    for shard in view.shards:
        rank = _rank_of(shard.file)
        boxes[shard.file, shard.record if rank is None else rank].append(Box(shard.offsets, shard.sizes))
    return tuple(
        Part(tuple(held), f"rank {owner}'s part" if isinstance(owner, int) else "one shard", file, side)
        for (file, owner), held in boxes.items()
    )


def _rank_of(file: str) -> int | None:
    return next((int(found[1]) - first for pattern, first in _RANK_IN_FILE if (found := pattern.search(file))), None)


def even_edges(length: int, ranks: int) -> list[Shape]:
    """Where an axis is cut among ranks: as `torch.chunk` and DTensor do it, and as `numpy.array_split` does."""
    if ranks > length:
        return []
    small, larger = divmod(length, ranks)
    chunked = (*range(0, length, small + bool(larger)), length)
    split = tuple(rank * small + min(rank, larger) for rank in range(ranks + 1))
    return [edges for edges in dict.fromkeys((chunked, split)) if len(edges) == ranks + 1]


def guessed_edges(shape: Shape) -> Iterator[tuple[int, Shape]]:
    """Each axis with each even cut of it, the fewest ranks first."""
    for ranks in RANK_COUNTS:
        for axis, length in enumerate(shape) if prod(shape) >= ranks * _SMALLEST_GUESS else ():
            yield from ((axis, edges) for edges in even_edges(length, ranks))


def cut_at(shape: Shape, axis: int, edges: Shape) -> Cut:
    spans = enumerate(pairwise(edges))
    name = f"of {len(edges) - 1} along axis {axis}"
    return tuple(Part((slab(shape, axis, *span),), f"part {rank} {name}") for rank, span in spans)


def stored_edges(view: StoredView, axis: int) -> Shape:
    """Where a side's shards start along an axis, and the axis' length."""
    return (*sorted({0, *(shard.offsets[axis] for shard in view.shards)}), view.shape[axis])
