"""Whether boxes cover a shape exactly once, and if not, where they fail to."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import index
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rankproof.aggregate.cover_search import Cells, search
from rankproof.aggregate.values import as_whole
from rankproof.errors import UsageError

__all__ = ["Box", "Cover", "Overlap", "Overrun", "check_cover"]

_Point = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    """A block of an N-dimensional array, given by its first index and its length along each axis."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"[{', '.join(f'{at}:{at + size}' for at, size in zip(self.offsets, self.sizes, strict=True))}]"


@dataclass(frozen=True)
class Overlap:
    """Two boxes that meet. `box` is all that those numbered `first` and `second` share; `first < second`."""

    box: Box
    first: int
    second: int


@dataclass(frozen=True)
class Overrun:
    """A box that leaves the shape or has a negative size, with its number, as it was given."""

    index: int
    box: Box


@dataclass(frozen=True)
class Cover:
    """What `check_cover` found. The gaps are disjoint, and there is one overlap for each pair of boxes that meet."""

    gaps: tuple[Box, ...] = ()
    overlaps: tuple[Overlap, ...] = ()
    overruns: tuple[Overrun, ...] = ()
    truncated: bool = False
    """One of the lists was cut at the limit. Each list is searched on its own, so an empty one means none."""

    @property
    def exact(self) -> bool:
        return not (self.gaps or self.overlaps or self.overruns or self.truncated)


_EXACT = Cover()
_FEW = 256
"""Up to this many boxes are checked faster in plain Python than with numpy."""


def check_cover(shape: Sequence[int], offsets: ArrayLike, sizes: ArrayLike, *, limit: int = 20) -> Cover:
    """Check n boxes, given as n x ndim offsets and sizes. Time and memory depend on n, never on the volume.

    An empty box covers nothing, and may start anywhere from 0 to the shape's end. The part of an overrun that lies
    inside the shape counts as covering.
    """
    (extent,) = _points("shape", [shape], None)
    if extent and min(extent) < 0:
        raise UsageError(f"shape must not be negative: {extent}")
    limit = as_whole(limit, "limit")
    if limit < 0:
        raise UsageError(f"limit must not be negative: {limit}")
    starts, lengths = _table(offsets, len(extent)), _table(sizes, len(extent))
    if starts is None or lengths is None:
        starts, lengths = _points("offsets", offsets, len(extent)), _points("sizes", sizes, len(extent))
    if len(starts) != len(lengths):
        raise UsageError(f"there are {len(starts)} offsets but {len(lengths)} sizes: each box needs one of each")
    if isinstance(starts, list) and is_grid(extent, starts, lengths):
        return _EXACT
    return _find_faults(extent, starts, lengths, limit)


def _table(rows: Any, ndim: int) -> Any:
    """Many boxes as an int64 array. None if they are too few to repay numpy's overhead, or need a closer look."""
    if isinstance(rows, list | tuple | np.ndarray) and getattr(rows, "ndim", 2) == 2 and len(rows) > _FEW:
        with suppress(ValueError):
            table = np.asarray(rows)
            if table.dtype.kind == "i" and table.shape[1:] == (ndim,):
                return table.astype(np.int64, copy=False)
    return None


def _points(name: str, rows: Any, ndim: int | None) -> list[_Point]:
    """Each row as a tuple of integers, of length `ndim` if that is given."""
    try:
        points = [tuple(map(index, row)) for row in (rows.tolist() if isinstance(rows, np.ndarray) else rows)]
    except TypeError as error:
        raise UsageError(f"{name} must hold whole numbers, one for each dimension: {error}") from None
    if ndim is not None and not set(map(len, points)) <= {ndim}:
        wrong = next(point for point in points if len(point) != ndim)
        raise UsageError(f"{name} {wrong} do not have the shape's {ndim} dimensions")
    return points


def is_grid(extent: _Point, starts: Sequence[_Point], lengths: Sequence[_Point]) -> bool:
    """Whether the boxes form a regular grid: each axis is cut into pieces, and each combination appears once.

    That is the usual exact cover, and is recognised here without numpy's overhead.
    """
    boxes = list(zip(starts, lengths, strict=True))
    if any(0 in length for length in lengths):
        empty = [(start, length) for start, length in boxes if 0 in length]
        if any(min(length) < 0 or not all(map(_within, start, extent)) for start, length in empty):
            return False
        boxes = [box for box in boxes if 0 not in box[1]]
    if not boxes:
        return 0 in extent
    combinations = 1
    for axis, end in enumerate(extent):
        pieces = sorted({(start[axis], length[axis]) for start, length in boxes})
        reached = 0
        for at, size in pieces:
            if at != reached or size < 0:
                return False
            reached += size
        if reached != end:
            return False
        combinations *= len(pieces)
    return combinations == len(boxes) == len({start for start, _ in boxes})


def _within(at: int, end: int) -> bool:
    return 0 <= at <= end


def _find_faults(extent: _Point, starts: Any, lengths: Any, limit: int) -> Cover:
    """The general case: find overruns directly, and gaps and overlaps by a search over the boxes' edges."""
    end, low, length = _arrays(extent, starts, lengths)
    high = low + length
    empty = (length == 0).any(axis=1, keepdims=True)
    outside = ((low < 0) | (length < 0) | (np.where(empty, low, high) > end)).any(axis=1)
    overruns = [
        Overrun(at, Box(tuple(low[at].tolist()), tuple(length[at].tolist())))
        for at in np.flatnonzero(outside)[: limit + 1].tolist()
    ]
    gaps: list[Box] = []
    overlaps: list[Overlap] = []
    if 0 not in extent:
        low, high = np.maximum(low, 0), np.minimum(high, end)
        kept = np.flatnonzero((low < high).all(axis=1))
        cells, marks = _number_edges(low[kept], high[kept], end[0])

        def box(lows: Sequence[int], highs: Sequence[int]) -> Box:
            spans = [(int(marks[axis][lows[axis]]), int(marks[axis][highs[axis]])) for axis in range(len(extent))]
            return Box(tuple(a for a, _ in spans), tuple(b - a for a, b in spans))

        holes, pairs = search(cells, limit + 1)
        gaps = [box(*hole) for hole in holes]
        for a, b in pairs:
            shared = box(cells.low[:, [a, b]].max(axis=1), cells.high[:, [a, b]].min(axis=1))
            overlaps.append(Overlap(shared, int(kept[a]), int(kept[b])))
    truncated = max(len(gaps), len(overlaps), len(overruns)) > limit
    return Cover(tuple(gaps[:limit]), tuple(overlaps[:limit]), tuple(overruns[:limit]), truncated)


def _arrays(extent: _Point, starts: Any, lengths: Any) -> list[Any]:
    """The shape, offsets and sizes as arrays, with a scalar taken as one element.

    They are int64 where no sum of two can overflow, and hold Python integers otherwise.
    """
    parts = [[extent], starts, lengths] if extent else [[(1,)], [(0,)] * len(starts), [(1,)] * len(starts)]
    ndim = len(extent) or 1
    try:
        arrays = [np.asarray(part, np.int64).reshape(-1, ndim) for part in parts]
        if all(array.min(initial=0) > -(2**62) and array.max(initial=0) < 2**62 for array in arrays):
            return arrays
    except OverflowError:
        pass
    return [np.array(part, object).reshape(-1, ndim) for part in parts]


def _number_edges(low: Any, high: Any, end: Any) -> tuple[Cells, list[Any]]:
    """Replace each coordinate by its place among those that occur on its axis, which `marks` lists."""
    count = len(low)
    marks, places = [], []
    for axis in range(len(end)):
        edges = np.concatenate([low[:, axis], high[:, axis], np.array([0, end[axis]], low.dtype)])
        mark, place = np.unique(edges, return_inverse=True)
        marks.append(mark)
        places.append(place)
    table = np.array(places)
    return Cells(table[:, :count], table[:, count : 2 * count], table[:, -1]), marks
