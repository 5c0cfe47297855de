"""Goes through two views of one shape and dtype a tile at a time, to say whether they differ, where and how much."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from math import isfinite, isqrt, prod, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rankproof.aggregate.cover import Box
from rankproof.checkpoints.casts import as_numbers, has_numbers
from rankproof.checkpoints.description import Shape
from rankproof.checkpoints.diff.views import Cropped, Elements, TensorView, intersection, with_axis

TILE = 1 << 19
"""In elements. Smaller tiles cost more in the interpreter, and larger ones in memory."""
_SPOT = 64
"""The elements of a spot check, which refutes most wrong explanations before any tile is read."""
_SPOT_PLACES = ((0.61, 0.29), (0.23, 0.83))
"""How far along the even and the odd axes each spot lies. None is a simple fraction, where shards would meet."""
_VARIED = 3
"""Masks and identity matrices have two values."""
_LONGEST_PROFILE = 1 << 20
"""The longest axis for which it is noted which indices differ."""
_WORKING_SET = 1 << 15
"""The elements whose differences are computed at once, so that their float64 copies stay in the processor's cache."""


def tile_sizes(shape: Shape, fastest: set[int], most: int) -> Shape:
    """The sizes of a tile of at most `most` elements, which has long runs along each of the `fastest` axes."""
    sizes = [1] * len(shape)
    for axis in fastest:
        sizes[axis] = min(shape[axis], isqrt(most))
    for axis in (*sorted(fastest, reverse=True), *reversed(range(len(shape)))):
        sizes[axis] = min(shape[axis], most // (prod(sizes) // sizes[axis]))
    return tuple(sizes)


def _tiles(a: TensorView, b: TensorView) -> Iterator[Box]:
    if not a.count:
        return
    sizes = tile_sizes(a.shape, {a.fastest, b.fastest}, TILE)
    for corner in product(*(range(0, whole, size) for whole, size in zip(a.shape, sizes, strict=True))):
        yield Box(corner, tuple(min(size, whole - at) for size, whole, at in zip(sizes, a.shape, corner, strict=True)))


def _spots(view: TensorView) -> Iterator[Box]:
    """A few small boxes, away from the corners, which most rearrangements leave in place."""
    sizes = tile_sizes(view.shape, {view.fastest}, _SPOT)
    for shares in _SPOT_PLACES:
        room = enumerate(zip(view.shape, sizes, strict=True))
        yield Box(tuple(int((whole - size + 1) * shares[axis % 2]) for axis, (whole, size) in room), sizes)


def _unequal(a: Elements, b: Elements) -> NDArray[np.bool_]:
    bits = f"u{a.itemsize}" if a.itemsize <= 8 else a.dtype
    mask: NDArray[np.bool_] = a.view(bits) != b.view(bits)
    return mask


def equal(a: TensorView, b: TensorView) -> bool:
    """Whether two views have the same dtype, shape and bits."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    spots = _spots(a) if a.count > _WORKING_SET else ()
    return not any(_unequal(a.read(box), b.read(box)).any() for boxes in (spots, _tiles(a, b)) for box in boxes)


def equal_in(a: TensorView, b: TensorView, box: Box) -> bool:
    return equal(Cropped(a, box), Cropped(b, box))


def is_varied(view: TensorView) -> bool:
    """Whether a view is seen to hold several values. Constant tensors equal each other by chance."""
    if not view.count:
        return False
    return len({element.tobytes() for box in _spots(view) for element in view.read(box).flat}) >= _VARIED


def value_at(view: TensorView, place: Shape) -> Any:
    return as_numbers(view.dtype, view.read(Box(place, (1,) * len(place)))).flat[0]


@dataclass
class Measurement:
    """How two views differ. Only `differing` means anything while that is 0."""

    a: TensorView
    b: TensorView
    differing: int = 0
    bounds: Box = field(default_factory=lambda: Box((), ()))
    """The smallest box that holds every differing element."""
    first: Shape = ()
    non_finite: int = 0
    largest: float | None = None
    largest_at: Shape | None = None
    _squared_difference: float = 0.0
    _squared_a: float = 0.0
    _balance: int = 0
    """The sum of A's bit patterns less the sum of B's. Only as many bits count as an element has."""
    _profiles: dict[int, NDArray[np.bool_]] = field(default_factory=dict)
    """For each axis that is short enough, which of its indices have a differing element."""

    @property
    def relative(self) -> float | None:
        ratio = self._squared_difference / self._squared_a if self._squared_a else None
        return sqrt(ratio) if ratio is not None and isfinite(ratio) else None

    @property
    def may_be_rearranged(self) -> bool:
        """False if one side certainly has a value that the other lacks."""
        return self._balance % (1 << 8 * min(self.a.dtype.size, 8)) == 0

    def profile(self, axis: int) -> NDArray[np.bool_] | None:
        return self._profiles.get(axis)

    def differs_in(self, box: Box) -> bool:
        """Whether any element of a box differs. Mostly that is known without reading it again."""
        if (part := intersection(box, self.bounds)) is None:
            return False
        cut = [axis for axis, size in enumerate(part.sizes) if size != self.bounds.sizes[axis]]
        if not cut:
            return True
        if len(cut) == 1 and (profile := self.profile(cut[0])) is not None:
            start = part.offsets[cut[0]]
            return bool(profile[start : start + part.sizes[cut[0]]].any())
        return not equal_in(self.a, self.b, part)

    def add(self, tile: Box, a: Elements, b: Elements) -> None:
        mask = _unequal(a, b)
        if not (count := int(np.count_nonzero(mask))):
            return
        self._locate(tile, mask)
        self.differing += count
        places = None if count == mask.size else np.flatnonzero(mask)
        a, b = a.reshape(-1), b.reshape(-1)
        for start in range(0, count, _WORKING_SET):
            taken = slice(start, start + _WORKING_SET) if places is None else places[start : start + _WORKING_SET]
            if (at := self._weigh(a[taken], b[taken])) is not None:
                self.largest_at = _place(tile, start + at if places is None else int(places[start + at]))

    def _locate(self, tile: Box, mask: NDArray[np.bool_]) -> None:
        first = _place(tile, int(mask.argmax()))
        if not self.differing:
            self.first, self.bounds = first, Box(first, (1,) * len(first))
            lengths = enumerate(self.a.shape)
            self._profiles = {axis: np.zeros(size, bool) for axis, size in lengths if size <= _LONGEST_PROFILE}
        self.first = min(self.first, first)
        offsets, sizes = self.bounds.offsets, self.bounds.sizes
        for axis, start in enumerate(tile.offsets):
            touched = np.atleast_1d(mask.any(axis=tuple(other for other in range(mask.ndim) if other != axis)))
            if axis in self._profiles:
                self._profiles[axis][start : start + len(touched)] |= touched
            low = min(offsets[axis], start + int(touched.argmax()))
            high = max(offsets[axis] + sizes[axis], start + len(touched) - int(touched[::-1].argmax()))
            offsets, sizes = with_axis(offsets, axis, low), with_axis(sizes, axis, high - low)
        self.bounds = Box(offsets, sizes)

    def _weigh(self, a: Elements, b: Elements) -> int | None:
        """Take in differing elements. If the largest difference so far is among them, return its index."""
        dtype, bits = self.a.dtype, f"u{min(a.itemsize, 8)}"
        sums = [int(np.ascontiguousarray(side).view(bits).sum(dtype=bits)) for side in (a, b)]
        self._balance += sums[0] - sums[1]
        if not has_numbers(dtype):
            return None
        with np.errstate(all="ignore"):
            left, right = as_numbers(dtype, a), as_numbers(dtype, b)
            if left.dtype.kind in "iu" and left.itemsize == 8:  # float64 would lose a difference in the low bits.
                gap = (np.maximum(left, right).view(np.uint64) - np.minimum(left, right).view(np.uint64)).astype(float)
                size = left.astype(float)
            else:
                wide = complex if dtype.lanes > 1 else float
                size = left.astype(wide)
                gap = np.abs(size - right.astype(wide))
                size = np.abs(size) if dtype.lanes > 1 else size
            if not isfinite(gap[at := int(gap.argmax())]):
                finite = np.isfinite(gap)
                self.non_finite += len(gap) - int(np.count_nonzero(finite))
                if not finite.any():
                    return None
                gap, size = np.where(finite, gap, 0), np.where(finite, size, 0)
                at = int(np.where(finite, gap, -1).argmax())
            # Not `dot`, which starts threads of its own.
            self._squared_difference += float(np.einsum("i,i", gap, gap))
            self._squared_a += float(np.einsum("i,i", size, size))
        if self.largest is not None and gap[at] <= self.largest:
            return None
        self.largest = float(gap[at])
        return at


def measure(a: TensorView, b: TensorView) -> Measurement:
    measurement = Measurement(a, b)
    for tile in _tiles(a, b):
        measurement.add(tile, a.read(tile), b.read(tile))
    return measurement


def _place(tile: Box, index: int) -> Shape:
    return tuple(int(at) + start for at, start in zip(np.unravel_index(index, tile.sizes), tile.offsets, strict=True))
