"""The right shards, joined wrongly: in another order, along another axis, or one in the place of another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, permutations

from rankproof.aggregate.cover import Box
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.diff.compare import Measurement, equal, is_varied, tile_sizes
from rankproof.checkpoints.diff.explain.cuts import (
    RANK_COUNTS,
    Cut,
    Part,
    even_edges,
    files_of,
    guessed_edges,
    stored_edges,
)
from rankproof.checkpoints.diff.explain.explanation import DiffExplanation, SideName
from rankproof.checkpoints.diff.stored import StoredView
from rankproof.checkpoints.diff.views import Cropped, Flattened, Joined, TensorView, slab, with_axis
from rankproof.text import some

_OPENING = 16
"""How many of a part's first elements it is looked up by."""
_ORDER_SHOWN = 16
_MOST_ALIKE = 8
"""How many parts that start alike are compared in full, for each place."""


def _opening(view: TensorView, corner: Shape, sizes: Shape) -> bytes:
    return view.read(Box(corner, tile_sizes(sizes, {len(sizes) - 1}, _OPENING))).tobytes()


def _all_edges(shape: Shape, stored: Sequence[StoredView]) -> Iterator[tuple[int, Shape]]:
    """The cuts along one axis that are worth trying, those that a checkpoint stores first."""
    known = [(axis, stored_edges(view, axis)) for view in stored if view.shape == shape for axis in range(len(shape))]
    yield from dict.fromkeys([*((axis, edges) for axis, edges in known if len(edges) > 2), *guessed_edges(shape)])


def explain_order(
    a: TensorView, b: TensorView, stored: Sequence[StoredView], cuts: Sequence[Cut]
) -> DiffExplanation | None:
    """Explain one view as the other's shards in another order. Either may be cut, since uneven edges move too."""
    for axis, edges in _all_edges(a.shape, stored):
        is_even = len({stop - start for start, stop in pairwise(edges)}) == 1
        for (source, name), (target, result) in permutations(((a, "A"), (b, "B"))):
            if order := _find_order(source, target, axis, edges):
                listed = some([str(number) for number in order], _ORDER_SHOWN)
                summary = f"{result} is {name} cut into {len(order)} shards along axis {axis}, "
                return DiffExplanation("reordered", summary + f"and joined in the order {listed}")
            if is_even:
                break
    for cut in cuts:
        moves = _find_moves(a, b, cut)
        if moves and sorted(moves) == sorted(moves.values()):
            lines = [f"in B, {cut[to]} holds what A has in {cut[at]}" for to, at in moves.items()]
            summary = f"B has {len(moves)} of A's {len(cut)} shards in each other's places"
            return DiffExplanation("reordered", summary, tuple(lines[:_ORDER_SHOWN]))
    return None


def _find_order(source: TensorView, target: TensorView, axis: int, edges: Shape) -> list[int] | None:
    """The order in which the source's parts along an axis make up the target."""
    shape, spans = source.shape, list(pairwise(edges))
    origin, least = (0,) * len(shape), with_axis(shape, axis, min(stop - start for start, stop in spans))
    unused: dict[bytes, list[int]] = defaultdict(list)
    for number, (start, _) in enumerate(spans):
        unused[_opening(source, with_axis(origin, axis, start), least)].append(number)
    # The openings alone refute nearly every wrong cut, so a part is read in full only to break a tie.
    order, at = [], 0
    while at < shape[axis]:
        alike = unused[_opening(target, with_axis(origin, axis, at), least)]
        fitting = alike if len(alike) == 1 else [
            number for number in alike[:_MOST_ALIKE] if _lies_at(source, target, axis, spans[number], at)
        ]  # fmt: skip
        if not fitting:
            return None
        order.append(number := fitting[0])
        alike.remove(number)
        at += spans[number][1] - spans[number][0]
    joined = Joined([Cropped(source, slab(shape, axis, *spans[number])) for number in order], axis)
    return order if order != sorted(order) and equal(joined, target) else None


def _lies_at(source: TensorView, target: TensorView, axis: int, span: tuple[int, int], at: int) -> bool:
    there = slab(target.shape, axis, at, at + span[1] - span[0])
    return equal(Cropped(source, slab(source.shape, axis, *span)), Cropped(target, there))


def _find_moves(source: TensorView, target: TensorView, parts: Sequence[Part]) -> dict[int, int] | None:
    """For each part in which the target differs, the source's part that it equals. None if one equals none."""
    views = [_as_one(source, part) for part in parts]
    alike: dict[tuple[Shape, bytes], list[int]] = defaultdict(list)
    for number, view in enumerate(views):
        alike[view.shape, _opening(view, (0,) * len(view.shape), view.shape)].append(number)
    moves = {}
    for number, part in enumerate(parts):
        held = _as_one(target, part)
        if not equal(views[number], held):
            candidates = alike[held.shape, _opening(held, (0,) * len(held.shape), held.shape)][:_MOST_ALIKE]
            if (origin := next((at for at in candidates if equal(views[at], held)), None)) is None:
                return None
            moves[number] = origin
    return moves


def _as_one(view: TensorView, part: Part) -> TensorView:
    if len(part.boxes) == 1:
        return Cropped(view, part.boxes[0])
    return Joined([Flattened(Cropped(view, box)) for box in part.boxes], 0)


def explain_repeat(measured: Measurement, cut: Cut) -> DiffExplanation | None:
    """One side holds a part twice, and so has lost another."""
    views: dict[SideName, tuple[TensorView, TensorView]] = {
        "b": (measured.a, measured.b),
        "a": (measured.b, measured.a),
    }
    for side, (source, target) in views.items():
        moves = _find_moves(source, target, cut)
        if moves and not moves.keys() & moves.values():
            place, origin = (cut[number] for number in next(iter(moves.items())))
            if is_varied(_as_one(source, origin)):
                summary = f"in {side.upper()}, {place} is a copy of {origin}"
                more = (f"{len(moves):,} of its {len(cut):,} parts are such copies",) if len(moves) > 1 else ()
                return DiffExplanation("repeated", summary, more, side, files_of([cut[number] for number in moves]))
    return None


def explain_axis(a: TensorView, b: TensorView, stored: Sequence[StoredView]) -> DiffExplanation | None:
    """One side was cut along one axis and joined along another, and perhaps given its old shape again."""
    if a.count != b.count or len(a.shape) < 2:
        return None
    for cut_axis, edges in _cuts_for_axis(a, b, stored):
        for (source, name), (target, result) in permutations(((a, "A"), (b, "B"))):
            if source.shape[cut_axis : cut_axis + 1] != edges[-1:]:
                continue
            parts = [Cropped(source, slab(source.shape, cut_axis, *span)) for span in pairwise(edges)]
            if how := _find_join(parts, cut_axis, target, is_reshaped=source.shape == target.shape):
                summary = f"{result} is {name} cut into {len(parts)} shards along axis {cut_axis}, and joined {how}"
                return DiffExplanation("wrong-axis", summary)
    return None


def _cuts_for_axis(a: TensorView, b: TensorView, stored: Sequence[StoredView]) -> Iterator[tuple[int, Shape]]:
    if a.shape == b.shape:
        yield from _all_edges(a.shape, stored)
        return
    # The shapes tell the number of ranks: the factor by which an axis has shrunk, or the length of a new first axis.
    for source, target in permutations((a.shape, b.shape)):
        counts = {target[0]} | {old // new for old, new in zip(source, target, strict=False)}
        for ranks in sorted(counts & {*RANK_COUNTS, *(len(view.shards) for view in stored)} - {1}):
            for axis, length in enumerate(source):
                yield from ((axis, edges) for edges in even_edges(length, ranks) if length % ranks == 0)


def _find_join(parts: Sequence[TensorView], cut_axis: int, target: TensorView, *, is_reshaped: bool) -> str | None:
    """How the parts must be joined to give the target, in words."""
    first = parts[0].shape
    is_even = all(part.shape == first for part in parts)
    for axis in range(len(first)):
        if axis == cut_axis or (axis and not is_even):
            continue
        # Along the first axis, shards simply follow each other, as in the buffer of an all_gather.
        joined = Joined(parts, axis) if is_even else Joined([Flattened(part) for part in parts], 0)
        if joined.shape == target.shape and equal(joined, target):
            return f"along axis {axis}"
        is_stacked = axis == 0 and target.shape == (len(parts), *first)
        if (is_reshaped or is_stacked) and equal(Flattened(joined), Flattened(target)):
            return "along a new first axis" if is_stacked else f"along axis {axis}, then reshaped to what it was"
    return None
