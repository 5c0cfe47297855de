"""Differences that keep to some ranks' parts: zero, stale, a copy of another, or simply other values."""

from collections.abc import Iterator, Sequence

import numpy as np

from rankproof.checkpoints.diff.compare import Measurement, equal_in, is_varied
from rankproof.checkpoints.diff.explain.cuts import Cut, Part, cut_at, files_of, guessed_edges
from rankproof.checkpoints.diff.explain.explanation import DiffExplanation, SideName
from rankproof.checkpoints.diff.explain.joins import explain_repeat
from rankproof.checkpoints.diff.views import Cropped, TensorView, Zeros, slab, whole
from rankproof.text import some

SPARSEST = 8
"""A part counts as different throughout if one in so many of its elements is. In bfloat16, a step leaves many alone."""
_FEWEST = 2
"""A single element that differs shows nothing about the part in which it lies."""
_FEW_RANKS, _THINNEST = 4, 3
"""Beyond so many parts, a guessed part must be so thick. A row or two stand out for other reasons, as tokens do."""
_PARTS_SHOWN = 3


def explain_parts(measured: Measurement, stored: Sequence[Cut], earlier: TensorView | None) -> DiffExplanation | None:
    """Try each explanation on each cut. `earlier` is the tensor in the checkpoint that a stale part would be from."""
    cuts = [*stored, *_fitting_cuts(measured)]
    changes = [(cut, [part for part in cut if any(map(measured.differs_in, part.boxes))]) for cut in cuts]
    some_parts = [(cut, changed) for cut, changed in changes if len(changed) < len(cut)]
    bounds = Part((measured.bounds,), "the box")
    regions = [changed for _, changed in some_parts]
    regions += [[Part((whole(measured.a.shape),), "the whole tensor")], [bounds]]
    if measured.differing < min(_FEWEST, measured.a.count):
        return None
    for region in regions:
        if found := _explain_zeros(measured, region):
            return found
    for region in regions:
        if earlier is not None and (found := _explain_stale(measured, region, earlier)):
            return found
    for cut, _ in some_parts:
        if found := explain_repeat(measured, cut):
            return found
    for cut, changed in some_parts:
        if found := _explain_one_part(measured, cut, changed, has_earlier=earlier is not None):
            return found
    return None


def _fitting_cuts(measured: Measurement) -> Iterator[Cut]:
    """The coarsest even cut along each axis whose parts differ either at every index or at none."""
    shape, bounds = measured.a.shape, measured.bounds
    switches = {}
    for axis, (start, size) in enumerate(zip(bounds.offsets, bounds.sizes, strict=True)):
        profile = measured.profile(axis)
        inner = () if profile is None else (np.flatnonzero(profile[1:] != profile[:-1]) + 1).tolist()
        # The differences must reach across all the other axes, as a part does.
        if bounds == slab(shape, axis, start, start + size) and (
            edges := {start, start + size, *inner} - {0, shape[axis]}
        ):
            switches[axis] = edges
    for axis, candidate in guessed_edges(shape) if switches else ():
        is_plausible = len(candidate) - 1 <= max(_FEW_RANKS, shape[axis] // _THINNEST)
        if axis in switches and is_plausible and switches[axis] <= {*candidate}:
            del switches[axis]
            yield cut_at(shape, axis, candidate)


def _sides(measured: Measurement) -> dict[SideName, TensorView]:
    return {"b": measured.b, "a": measured.a}


def _list(parts: Sequence[Part]) -> str:
    return some([str(part) for part in parts], _PARTS_SHOWN) + (" is" if len(parts) == 1 else " are")


def _is_everything(measured: Measurement, region: Sequence[Part]) -> bool:
    return sum(part.count for part in region) == measured.a.count


def _rest(measured: Measurement, region: Sequence[Part]) -> str:
    return "" if _is_everything(measured, region) else ", and the rest is equal"


def _explain_zeros(measured: Measurement, region: Sequence[Part]) -> DiffExplanation | None:
    for side, view in _sides(measured).items():
        if all(equal_in(view, Zeros(view), box) for part in region for box in part.boxes):
            summary = f"in {side.upper()}, {_list(region)} all zero{_rest(measured, region)}"
            return DiffExplanation("zeroed", summary, side=side, files=files_of(region))
    return None


def _explain_stale(measured: Measurement, region: Sequence[Part], earlier: TensorView) -> DiffExplanation | None:
    for side, view in _sides(measured).items():
        if all(equal_in(view, earlier, box) for part in region for box in part.boxes):
            summary = f"in {side.upper()}, {_list(region)} still as in the earlier checkpoint{_rest(measured, region)}"
            return DiffExplanation("stale", summary, side=side, files=files_of(region))
    return None


def _explain_one_part(
    measured: Measurement, cut: Cut, changed: list[Part], *, has_earlier: bool
) -> DiffExplanation | None:
    """One part differs and no other does, or the reverse."""
    if measured.differing * SPARSEST < sum(part.count for part in changed):
        return None
    if len(changed) == 1:
        summary = f"only {changed[0]} differs, and the rest is equal"
        details = ["it is not that of the earlier checkpoint on either side"] if has_earlier else [
            "it may be stale on one side: to find out, give the step before as --earlier PATH"
        ]  # fmt: skip
        if len(cut) == 2 and not has_earlier:
            details.append("if A and B are different steps, it is the other part that is stale in the later one")
        return DiffExplanation("one-part", summary, tuple(details), files=files_of(changed))
    if len(changed) == len(cut) - 1:
        (same,) = set(cut).difference(changed)
        if any(is_varied(Cropped(measured.a, box)) for box in same.boxes):
            summary = f"{same} is the same in A and B, while each of the other {len(changed):,} parts has changed"
            detail = "the later of the two holds that part's old values: it was not saved anew, or it did not train"
            return DiffExplanation("stale", summary, (detail,), files=files_of([same]))
    return None
