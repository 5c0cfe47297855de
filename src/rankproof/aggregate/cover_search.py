"""Finds the gaps and overlaps among boxes whose coordinates are small numbers.

Space is halved until a region's own edges make a small grid, whose cells are then counted. A region in which the
boxes' corners cancel is exactly covered and is skipped, so a few faults cost about as much as none.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

_SMALL_GRID = 1 << 15
_CELLS_PER_BOX = 16
"""A region is counted cell by cell once it has at most `_SMALL_GRID` cells, and this many more for each box."""
_CORNERS_PER_BOX = 16
"""The test for cancelling corners gives up beyond this, since their number can double with each axis."""
_WORK_EXPONENT = 1.2
"""Above 1, so that of two cuts that split equally many boxes, the more even one is chosen."""
_LOPSIDED = 0.95
"""A cut that leaves more than this share of the boxes on one side makes too little progress."""

Hole = tuple[list[int], list[int]]
"""The low and high corners of a gap."""


@dataclass(frozen=True)
class Cells:
    """Boxes from `low` to `high` (ndim x n), none empty, inside a space from 0 to `end`."""

    low: Any
    high: Any
    end: Any

    def meeting(self, low: Any, high: Any) -> Any:
        """A mask of the boxes that share a cell with the box from `low` to `high`."""
        return ((self.low < high[:, None]) & (self.high > low[:, None])).all(axis=0)


@dataclass(frozen=True)
class _Grid:
    """How many boxes cover each cell of a region. `edges` are the cells' bounds in the whole space."""

    edges: list[Any]
    counts: Any

    def first(self, flags: Any) -> tuple[Any, Any]:
        """The bounds of the first flagged cell."""
        places = iter(np.unravel_index(flags.argmax(), flags.shape))
        bounds = np.array([edge[next(places) :][:2] if len(edge) > 2 else edge for edge in self.edges])
        return bounds[:, 0], bounds[:, 1]

    def clear(self, flags: Any, low: Any, high: Any) -> None:
        """Unflag the cells that lie wholly in a box."""
        spans = [
            slice(edge.searchsorted(start), max(edge.searchsorted(stop, "right") - 1, 0))
            for edge, start, stop in zip(self.edges, low, high, strict=True)
        ]
        if all(span.start < span.stop for span in spans):
            flags[tuple(span for span, edge in zip(spans, self.edges, strict=True) if len(edge) > 2)] = False


def search(cells: Cells, enough: int) -> tuple[list[Hole], list[tuple[int, int]]]:
    """Find disjoint gaps, and pairs of boxes that meet: all of each, or at least `enough`."""
    holes: list[Hole] = []
    pairs: set[tuple[int, int]] = set()
    seen: set[int] = set()

    def has_no_news(region: Cells) -> bool:
        return (len(holes) >= enough and region.low.shape[1] < 2) or (len(pairs) >= enough and _slabs_fill(region))

    for grid in _faulty_grids(cells, has_no_news):
        bare, crowded = grid.counts == 0, grid.counts > 1
        if len(holes) < enough and bare.any():
            _find_holes(cells, grid, bare, holes, enough)
        while len(pairs) < enough and crowded.any():
            at, _ = grid.first(crowded)
            here = np.flatnonzero(cells.meeting(at, at + 1)).tolist()
            _find_pairs(cells, here, seen, pairs, enough)
            grid.clear(crowded, cells.low[:, here[0]], cells.high[:, here[0]])
        if min(len(holes), len(pairs)) >= enough:
            break
    return sorted(holes), sorted(pairs)


def _find_pairs(cells: Cells, boxes: list[int], seen: set[int], pairs: set[tuple[int, int]], enough: int) -> None:
    """Add the pairs that these boxes are in, following each to all that it meets so that none stays hidden."""
    for box in boxes:
        if len(pairs) >= enough:
            return
        if box not in seen:
            seen.add(box)
            others = np.flatnonzero(cells.meeting(cells.low[:, box], cells.high[:, box]))[: enough + 1].tolist()
            pairs.update((min(box, other), max(box, other)) for other in others if other != box)
            boxes.extend(others)


def _find_holes(cells: Cells, grid: _Grid, bare: Any, holes: list[Hole], enough: int) -> None:
    """Add the gaps that a grid's bare cells lie in.

    Holes grow beyond the region, so that one missing box is one gap wherever space was halved.
    """
    while len(holes) < enough and bare.any():
        low, high = grid.first(bare)
        grid.clear(bare, low, high)
        # An earlier hole may have taken all of this cell, or only a part.
        while len(holes) < enough and (at := _free_point(low, high, holes)) is not None:
            holes.append(_grow(cells, holes, at))
            grid.clear(bare, *holes[-1])


def _free_point(low: Any, high: Any, holes: list[Hole]) -> Any:
    """A point of the box that lies in no hole, or None."""
    parts = [(low.tolist(), high.tolist())]
    for hole in holes:
        parts = [rest for part in parts for rest in _subtract(part, hole)]
    return np.array(min(parts)[0]) if parts else None


def _subtract(box: Hole, hole: Hole) -> Iterator[Hole]:
    """The parts of a box that lie outside a hole, as disjoint boxes."""
    low, high = list(box[0]), list(box[1])
    if any(b <= c or d <= a for a, b, c, d in zip(low, high, *hole, strict=True)):
        yield box
        return
    for axis, (start, stop) in enumerate(zip(*hole, strict=True)):
        if low[axis] < start:
            yield list(low), [*high[:axis], start, *high[axis + 1 :]]
            low[axis] = start
        if high[axis] > stop:
            yield [*low[:axis], stop, *low[axis + 1 :]], list(high)
            high[axis] = stop


def _grow(cells: Cells, holes: list[Hole], at: Any) -> Hole:
    """Stretch an uncovered point along each axis in turn, until it touches a box or an earlier hole."""
    earlier = np.array(holes, np.int64).reshape(-1, 2, len(at))
    walls = Cells(np.hstack([cells.low, earlier[:, 0].T]), np.hstack([cells.high, earlier[:, 1].T]), cells.end)
    low, high = at.copy(), at + 1
    for axis in reversed(range(len(at))):
        low[axis], high[axis] = 0, cells.end[axis]
        in_line = walls.meeting(low, high)
        starts, stops = walls.low[axis, in_line], walls.high[axis, in_line]
        low[axis] = stops[stops <= at[axis]].max(initial=0)
        high[axis] = starts[starts > at[axis]].min(initial=cells.end[axis])
    return low.tolist(), high.tolist()


def _faulty_grids(cells: Cells, skip: Callable[[Cells], bool]) -> Iterator[_Grid]:
    """Grids that together hold every gap and overlap."""
    regions = [(cells, [np.arange(end + 1) for end in cells.end])]
    while regions:
        region, edges = regions.pop()
        count = region.low.shape[1]
        if skip(region):
            continue
        if prod(region.end.tolist()) <= _SMALL_GRID + _CELLS_PER_BOX * count:
            yield _Grid(edges, _count(region))
        elif not _corners_cancel(region):
            axis, at = _best_cut(region)
            regions += [_part(region, edges, axis, *span) for span in ((at, region.end[axis]), (0, at))]


def _count(region: Cells) -> Any:
    """How many boxes cover each cell of a region. Axes of one cell are left out.

    Each box adds +1 or -1 at its corners, and running sums fill it in.
    """
    cut = region.end > 1
    shape = region.end[cut].tolist()
    boxes = np.arange(region.low.shape[1])
    places, signs = np.zeros_like(boxes), np.ones(len(boxes))
    summed = []
    for axis, (low, high, length) in enumerate(zip(region.low[cut], region.high[cut], shape, strict=True)):
        widths, places = (high - low)[boxes], places * length + low[boxes]
        inner = np.flatnonzero(high[boxes] < length)
        if widths.sum() <= len(boxes) + len(inner):
            # Listing the cells of thin boxes is less work, and does not double with each axis.
            steps = np.arange(widths.sum()) - (widths.cumsum() - widths).repeat(widths)
            places, boxes, signs = places.repeat(widths) + steps, boxes.repeat(widths), signs.repeat(widths)
        else:
            places = np.concatenate([places, places[inner] + widths[inner]])
            boxes, signs = np.concatenate([boxes, boxes[inner]]), np.concatenate([signs, -signs[inner]])
            summed.append(axis)
    counts = np.bincount(places, signs, prod(shape)).reshape(shape or 1)
    for axis in summed:
        np.cumsum(counts, axis, out=counts)
    return counts


def _slabs_fill(region: Cells) -> bool:
    """Whether the boxes that span every axis but one leave no gap between them. It spares a search of a crowd."""
    short = (region.low > 0) | (region.high < region.end[:, None])
    short_axes = short.sum(axis=0)
    for axis, end in enumerate(region.end):
        slabs = short_axes == short[axis]
        starts, stops = (np.bincount(edge[axis, slabs], minlength=end + 1) for edge in (region.low, region.high))
        if (starts - stops).cumsum()[:-1].all():
            return True
    return False


def _corners_cancel(region: Cells) -> bool:
    """Whether the boxes minus the region sum to zero everywhere. False also when that would take too long to tell.

    The sum is zero if its differences along every axis are. Those of a box are +1 where it starts and -1 where it
    stops, and in a good cover they cancel those of its neighbours.
    """
    # Volumes first, which is quick. They may wrap round, but equal ones stay equal.
    if (region.high - region.low).prod(axis=0).sum() != region.end.prod():
        return False
    low = np.hstack([region.low, np.zeros_like(region.end)[:, None]])
    high = np.hstack([region.high, region.end[:, None]])
    weights = np.append(np.ones(region.low.shape[1], np.int64), -1)
    most = _CORNERS_PER_BOX * len(weights)
    for axis, end in enumerate(region.end):
        inner = np.flatnonzero(high[axis] < end)
        stops = high[axis, inner]
        low, high = np.hstack([low, low[:, inner]]), np.hstack([high, high[:, inner]])
        low[axis, len(weights) :], high[axis] = stops, 0
        weights = np.concatenate([weights, -weights[inner]])
        keys = _keys(np.vstack([low, high]))
        order = np.argsort(keys)
        firsts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        weights = np.add.reduceat(weights[order], firsts)
        left = order[firsts[weights != 0]]
        low, high, weights = low[:, left], high[:, left], weights[weights != 0]
        if not 0 < len(weights) <= most:
            break
    return not len(weights)


def _keys(table: Any) -> Any:
    """One number for each column, equal where the columns are."""
    keys, span = np.zeros(table.shape[1], np.int64), 1
    for row in table:
        base = int(row.max()) + 1
        if span * base >= 2**62:
            keys, span = np.unique(keys, return_inverse=True)[1], len(keys)
        keys, span = keys * base + row, span * base
    return keys


def _best_cut(region: Cells) -> tuple[int, int]:
    """The cut that leaves the least work, which favours even halves and few boxes in both."""
    choices = []
    for axis, end in enumerate(region.end):
        if end > 1:
            before = np.bincount(region.low[axis], minlength=end).cumsum()[:-1]
            after = region.low.shape[1] - np.bincount(region.high[axis], minlength=end + 1).cumsum()[1:-1]
            work = before**_WORK_EXPONENT + after**_WORK_EXPONENT
            at = int(work.argmin())
            choices.append((work[at], max(before[at], after[at]), axis, at + 1))
    _, larger_side, axis, at = min(choices)
    if larger_side > _LOPSIDED * region.low.shape[1]:
        # Among nested boxes the best cut peels off one at a time. Halving the space bounds the depth.
        axis = int(region.end.argmax())
        at = int(region.end[axis]) // 2
    return axis, at


def _part(region: Cells, edges: list[Any], axis: int, start: int, stop: int) -> tuple[Cells, list[Any]]:
    """One side of a cut, numbered afresh with only the edges that it uses."""
    inside = (region.low[axis] < stop) & (region.high[axis] > start)
    low, high = region.low[:, inside], region.high[:, inside]
    low[axis], high[axis] = np.maximum(low[axis], start), np.minimum(high[axis], stop)
    kept = []
    for dim, edge in enumerate(edges):
        used = np.zeros(len(edge), bool)
        used[low[dim]] = used[high[dim]] = used[[start, stop] if dim == axis else [0, -1]] = True
        places = used.cumsum() - 1
        low[dim], high[dim] = places[low[dim]], places[high[dim]]
        kept.append(edge[used])
    return Cells(low, high, np.array([len(edge) - 1 for edge in kept])), kept
