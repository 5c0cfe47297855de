"""Tensors that are read a box at a time, and rearrangements of them that copy nothing until they are read."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod

import numpy as np
from numpy.typing import NDArray

from rankproof.aggregate.cover import Box
from rankproof.checkpoints.casts import as_numbers, cast, count_overflows, is_real_float
from rankproof.checkpoints.description import Shape, row_major
from rankproof.checkpoints.dtypes import BY_NAME, DType, count_non_finite

Elements = NDArray[np.void]
_NAN = np.array([np.nan], np.float32).view("V4")


class TensorView(ABC):
    """A tensor of at least one axis. `fastest` is the axis along which its elements are cheapest to read."""

    def __init__(self, dtype: DType, shape: Shape, fastest: int) -> None:
        self.dtype, self.shape, self.fastest = dtype, shape, fastest

    @abstractmethod
    def read(self, box: Box) -> Elements:
        """The raw elements of a box that is not empty. The caller must not change them."""

    @property
    def count(self) -> int:
        return prod(self.shape)

    def _blank(self, sizes: Shape) -> Elements:
        return np.zeros(sizes, f"V{self.dtype.size}")


class Zeros(TensorView):
    """As many zero bytes as another view has bytes."""

    def __init__(self, like: TensorView) -> None:
        super().__init__(like.dtype, like.shape, like.fastest)

    def read(self, box: Box) -> Elements:
        return self._blank(box.sizes)


class Cropped(TensorView):
    """A box of another view."""

    def __init__(self, source: TensorView, box: Box) -> None:
        super().__init__(source.dtype, box.sizes, source.fastest)
        self._source, self._corner = source, box.offsets

    def read(self, box: Box) -> Elements:
        offsets = tuple(at + corner for at, corner in zip(box.offsets, self._corner, strict=True))
        return self._source.read(Box(offsets, box.sizes))


class Permuted(TensorView):
    """Another view with its axes in the order `axes`."""

    def __init__(self, source: TensorView, axes: Shape) -> None:
        super().__init__(source.dtype, tuple(source.shape[axis] for axis in axes), axes.index(source.fastest))
        self._source, self._axes = source, axes

    def read(self, box: Box) -> Elements:
        back = [self._axes.index(axis) for axis in range(len(self._axes))]
        before = Box(tuple(box.offsets[axis] for axis in back), tuple(box.sizes[axis] for axis in back))
        return self._source.read(before).transpose(self._axes)


class Flattened(TensorView):
    """Another view's elements in row-major order."""

    def __init__(self, source: TensorView) -> None:
        super().__init__(source.dtype, (source.count,), 0)
        self._source = source

    def read(self, box: Box) -> Elements:
        boxes = boxes_of_run(self._source.shape, box.offsets[0], box.sizes[0])
        return np.concatenate([self._source.read(part).reshape(-1) for part in boxes])


class Joined(TensorView):
    """Views, one after the other along an axis."""

    def __init__(self, parts: Sequence[TensorView], axis: int) -> None:
        self._parts, self._axis = parts, axis
        self._starts = [0, *accumulate(part.shape[axis] for part in parts)]
        super().__init__(parts[0].dtype, with_axis(parts[0].shape, axis, self._starts[-1]), parts[0].fastest)

    def read(self, box: Box) -> Elements:
        axis, pieces = self._axis, []
        for part, start in zip(self._parts, self._starts, strict=False):
            low = max(box.offsets[axis] - start, 0)
            high = min(box.offsets[axis] + box.sizes[axis] - start, part.shape[axis])
            if low < high:
                pieces.append(part.read(Box(with_axis(box.offsets, axis, low), with_axis(box.sizes, axis, high - low))))
        return np.concatenate(pieces, axis)


class Converted(TensorView):
    """Another view cast to `dtype`. Libraries disagree on the bits of a cast NaN, so every NaN is given the same."""

    def __init__(self, source: TensorView, dtype: DType) -> None:
        super().__init__(dtype, source.shape, source.fastest)
        self._source = source
        self.has_overflowed = False
        """Whether a finite value among those read so far was too large for `dtype`."""

    def read(self, box: Box) -> Elements:
        source = self._source
        elements = source.read(box)
        result = cast(elements, source.dtype, self.dtype)
        if is_real_float(self.dtype) and count_non_finite(self.dtype, result):
            if is_real_float(source.dtype) and count_overflows(elements, source.dtype, result, self.dtype):
                self.has_overflowed = True
            result = result.copy()
            with np.errstate(invalid="ignore"):
                result[np.isnan(as_numbers(self.dtype, result))] = cast(_NAN, BY_NAME["float32"], self.dtype)
        return result


class Truncated(TensorView):
    """A float32 view with the 16 bits cleared that bfloat16 lacks, as the cheapest cast does."""

    def __init__(self, source: TensorView) -> None:
        super().__init__(source.dtype, source.shape, source.fastest)
        self._source = source

    def read(self, box: Box) -> Elements:
        kept: Elements = (self._source.read(box).view("<u4") & np.uint32(0xFFFF_0000)).view("V4")
        return kept


class Relabelled(TensorView):
    """Another view's bytes, taken for a dtype of the same size."""

    def __init__(self, source: TensorView, dtype: DType) -> None:
        super().__init__(dtype, source.shape, source.fastest)
        self._source = source

    def read(self, box: Box) -> Elements:
        return self._source.read(box)


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def slab(shape: Shape, axis: int, start: int, stop: int) -> Box:
    """The box that is cut along one axis only."""
    return Box(with_axis((0,) * len(shape), axis, start), with_axis(shape, axis, stop - start))


def with_axis(point: Shape, axis: int, value: int) -> Shape:
    return (*point[:axis], value, *point[axis + 1 :])


def slices(box: Box, origin: Shape) -> tuple[slice, ...]:
    """The index of a box in an array whose first element lies at `origin`."""
    axes = zip(box.offsets, box.sizes, origin, strict=True)
    return tuple(slice(at - start, at - start + size) for at, size, start in axes)


def intersection(one: Box, other: Box) -> Box | None:
    offsets = tuple(map(max, one.offsets, other.offsets))
    axes = zip(one.offsets, one.sizes, other.offsets, other.sizes, offsets, strict=True)
    sizes = tuple(min(at + size, other_at + other_size) - low for at, size, other_at, other_size, low in axes)
    return Box(offsets, sizes) if min(sizes) > 0 else None


def boxes_of_run(shape: Shape, first: int, count: int) -> Iterator[Box]:
    """Consecutive elements of a row-major tensor as a few boxes, in their order. Each box is one run too."""
    strides = row_major(shape)
    while count:
        axis = next(axis for axis, stride in enumerate(strides) if first % stride == 0 and stride <= count)
        corner = tuple(first // stride % size for stride, size in zip(strides, shape, strict=True))
        rows = min(count // strides[axis], shape[axis] - corner[axis])
        yield Box(corner, (*(1,) * axis, rows, *shape[axis + 1 :]))
        first, count = first + rows * strides[axis], count - rows * strides[axis]
