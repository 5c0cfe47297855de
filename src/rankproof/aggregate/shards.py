"""assemble-shards: every position is filled exactly once."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np

from rankproof.aggregate.cover import Box, Cover, check_cover, is_grid
from rankproof.aggregate.values import as_array, as_list, as_record, as_whole
from rankproof.errors import RankproofError, UsageError
from rankproof.typechecks import as_flag, brief

_NAMED = 1000
"""How many gaps, overlaps and overruns a `CoverError` lists of each kind."""


class CoverError(RankproofError, ValueError):
    """The shards do not cover their range exactly once. `cover` numbers them in the order that they were given."""

    def __init__(self, cover: Cover, total: int) -> None:
        super().__init__(cover, total)
        self.cover, self.total = cover, total

    def __str__(self) -> str:
        cover = self.cover
        faults = [f"gap at {gap}" for gap in cover.gaps]
        faults += [f"overlap at {pair.box} between shards {pair.first} and {pair.second}" for pair in cover.overlaps]
        faults += [f"overrun by shard {overrun.index} at {overrun.box}" for overrun in cover.overruns]
        more = "; and more" if cover.truncated else ""
        return f"the shards do not cover {Box((0,), (self.total,))} exactly once: {'; '.join(faults)}{more}"


def assemble_shards(shards: Iterable[Any], total: int, *, strict: bool = False) -> Any:
    """The values of `[start, values]` shards joined in order, or None unless they cover 0..total exactly once.

    Lists give a list, and arrays give an array, joined along their first axis. With `strict`, a bad cover raises
    CoverError, which names each gap, overlap and overrun.
    """
    total, strict = as_whole(total, "total"), as_flag(strict, "strict")
    if total < 0:
        raise UsageError(f"total must not be negative: {total}")
    read = read_shards(shards)
    starts, sizes = [(start,) for start, _ in read], [(len(values),) for _, values in read]
    # In one dimension every exact cover is a grid.
    if not is_grid((total,), starts, sizes):
        if strict:
            raise CoverError(check_cover((total,), starts, sizes, limit=_NAMED), total)
        return None
    pieces = [values for _, values in sorted(read, key=lambda shard: shard[0])]
    # An empty shard has no say in the result's type or shape, unless all are empty.
    pieces = [piece for piece in pieces if len(piece)] or [piece for piece in pieces if not isinstance(piece, list)][:1]
    if all(isinstance(piece, list) for piece in pieces):
        return list(chain.from_iterable(pieces))
    return _join([as_array(piece, "a shard") for piece in pieces])


def read_shards(shards: Any) -> list[tuple[int, Any]]:
    """Check the shards, and return each start as an integer with its values as a list or an array."""
    read = []
    for place, shard in enumerate(as_list(shards, "the shards")):
        try:
            start, values = as_record(shard)
        except (TypeError, ValueError):
            raise UsageError(f"shard {place} must be [start, values], not {brief(shard)}") from None
        if isinstance(values, Sequence) and not isinstance(values, str):
            piece = values if isinstance(values, list) else list(values)
        elif not (piece := as_array(values, f"shard {place}")).ndim:
            raise UsageError(f"the values of shard {place} must be a list or an array, not {brief(values)}")
        read.append((as_whole(start, f"the start of shard {place}"), piece))
    return read


def _join(pieces: list[Any]) -> Any:
    """Concatenate arrays, and refuse if their common dtype would change a value."""
    shapes = sorted({piece.shape[1:] for piece in pieces})
    if len(shapes) > 1:
        raise UsageError(f"the shards have different shapes past their first axis, {shapes[0]} and {shapes[1]}")
    dtypes = {piece.dtype for piece in pieces}
    refusal = UsageError(f"no one dtype holds the values of these shards: {', '.join(sorted(map(str, dtypes)))}")
    try:
        joined = np.concatenate(pieces)
    except TypeError:
        raise refusal from None
    for piece in pieces:
        kinds = piece.dtype.kind + joined.dtype.kind
        may_change = kinds[0] != kinds[1] and (kinds[0] in "iu" or kinds[1] in "SU")
        if may_change and piece.astype(joined.dtype).tolist() != piece.tolist():
            raise refusal
    return joined
