"""Reads any box of a tensor from the shards that hold it, in memory that does not grow with the tensor."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import product
from math import prod
from tempfile import SpooledTemporaryFile
from typing import Self

import numpy as np
from numpy.typing import NDArray

from rankproof.aggregate.cover import Box
from rankproof.checkpoints.description import Record, Shape, Shard, Tensor, row_major
from rankproof.checkpoints.diff.views import Elements, TensorView, boxes_of_run, intersection, slices, whole
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.results import DamageError
from rankproof.checkpoints.stream.blocks import BLOCK, BlockReader
from rankproof.units import KIB, MIB

_KEPT = 64 * KIB
"""A tensor up to this size is read once and kept, since each explanation reads it anew."""
_NEAR = 8 * KIB
"""Runs that lie closer than this are cheaper to read together, with what lies between them."""
_WINDOW = 4 * MIB
"""The most that is read at once to pick runs from."""
_SPOOLED = 4 * MIB
"""How much of a tensor's unpacked chunks stays in memory. The rest goes to a temporary file."""
_OWN_REQUEST = 128 * KIB
"""From this size on, object storage is asked for exactly a box. Smaller ones share what is fetched."""
_FEW_SHARDS = 8
"""Up to here, trying every shard is faster than asking numpy which of them meet a box."""

_ReadInto = Callable[[memoryview, int], int]


@dataclass
class TensorSource:
    """A checkpoint's folder, and what all the views of its tensors share."""

    folder: Folder
    stop: threading.Event = field(default_factory=threading.Event)
    """Set from another thread, to end all reading."""


class ReadingStopped(Exception):
    """Another thread has failed, or the user has interrupted."""


class StoredView(TensorView):
    """A tensor of a checkpoint, for one thread. Use it in a `with` block.

    A scalar has the shape `(1,)` here, and a packed tensor is its bytes. What no shard holds is zero, as in zarr.
    """

    def __init__(self, source: TensorSource, tensor: Tensor) -> None:
        shape = (tensor.extent if tensor.dtype.is_packed else tensor.shape) or (1,)
        self.tensor, self._source = tensor, source
        self.shards = [box for shard in tensor.shards if shard.count for box in _as_boxes(tensor, shard, shape)]
        """The shards as boxes of `shape`, also where the tensor was cut flat."""
        super().__init__(tensor.dtype, shape, _fastest_axis(self.shards[0]) if self.shards else len(shape) - 1)
        self._kept: Elements | None = None
        self._spool: SpooledTemporaryFile[bytes] | None = None
        self._spooled: dict[Record, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._spool is not None:
            self._spool.close()

    def read(self, box: Box) -> Elements:
        if self._source.stop.is_set():
            raise ReadingStopped
        if self.count * self.dtype.size > _KEPT:
            return self._assemble(box)
        if self._kept is None:
            self._kept = self._assemble(whole(self.shape))
        return self._kept[slices(box, (0,) * len(self.shape))]

    def _assemble(self, box: Box) -> Elements:
        met = [
            (shard, part)
            for shard in self._near(box)
            if (part := intersection(box, Box(shard.offsets, shard.sizes))) is not None
        ]
        is_covered = sum(prod(part.sizes) for _, part in met) == prod(box.sizes)
        # In the order of the storage, so that the bytes can be read straight into their place.
        order = [*(axis for axis in range(len(self.shape)) if axis != self.fastest), self.fastest]
        result = (np.empty if is_covered else np.zeros)([box.sizes[axis] for axis in order], f"V{self.dtype.size}")
        result = result.transpose([order.index(axis) for axis in range(len(order))])
        for shard, part in met:
            self._read_part(shard, part, result[slices(part, box.offsets)])
        return result

    def _near(self, box: Box) -> list[Shard]:
        """Shards, among which are all that meet the box."""
        if len(self.shards) <= _FEW_SHARDS:
            return self.shards
        (lows, highs), start = self._bounds, np.array(box.offsets)
        return [self.shards[at] for at in np.flatnonzero(((lows < start + box.sizes) & (highs > start)).all(axis=1))]

    @cached_property
    def _bounds(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        lows = np.array([shard.offsets for shard in self.shards])
        return lows, lows + np.array([shard.sizes for shard in self.shards])

    def _read_part(self, shard: Shard, part: Box, target: Elements) -> None:
        assert shard.record is not None
        steps = tuple(stride * self.dtype.size for stride in shard.strides or row_major(shard.sizes))
        start = shard.first * self.dtype.size
        start += sum((at - low) * step for at, low, step in zip(part.offsets, shard.offsets, steps, strict=True))
        order = sorted(range(len(steps)), key=lambda axis: -steps[axis])
        target, steps = target.transpose(order), tuple(steps[axis] for axis in order)
        stop = start + _span(target, steps) if target.nbytes >= _OWN_REQUEST else None
        with self._open(shard.record, stop) as (read_into, base):
            _gather(partial(_fill, read_into, shard.file), base + start, steps, target)

    @contextmanager
    def _open(self, record: Record, stop: int | None) -> Iterator[tuple[_ReadInto, int]]:
        """A function that reads from the file that holds a record's plain bytes, and where in it the record starts."""
        if record.wrapping is not None:
            yield self._read_spool, self._unpack(record)
            return
        with self._source.folder.stream(record.file, 0 if stop is None else record.start + stop) as file:
            yield file.read_into, record.start

    def _unpack(self, record: Record) -> int:
        """Unpack a record into the spool once, since a compressed stream cannot be read out of order."""
        assert record.wrapping is not None
        if self._spool is None:
            self._spool = SpooledTemporaryFile(_SPOOLED)  # noqa: SIM115 (closed with the view)
        if record not in self._spooled:
            self._spooled[record] = self._spool.seek(0, 2)
            for block in self._unpacked_blocks(record, record.wrapping.start + record.wrapping.length):
                if self._source.stop.is_set():
                    raise ReadingStopped
                self._spool.write(block)
        return self._spooled[record]

    def _unpacked_blocks(self, record: Record, upto: int) -> Iterator[memoryview]:
        """A generator of its own, so that a full temporary folder is not blamed on the checkpoint's file."""
        with self._source.folder.stream(record.file, upto) as file:
            yield from BlockReader(file).blocks(record, np.empty(min(BLOCK, record.length), np.uint8).data)

    def _read_spool(self, buffer: memoryview, start: int) -> int:
        assert self._spool is not None
        self._spool.seek(start)
        return self._spool.readinto(buffer)


def _as_boxes(tensor: Tensor, shard: Shard, shape: Shape) -> Iterator[Shard]:
    if not tensor.extent:
        yield Shard((0,), (1,), shard.file, shard.record, shard.first)
    elif tensor.extent == shape:
        yield shard
    else:
        first, (step,) = shard.first, shard.strides or (1,)
        for box in boxes_of_run(shape, shard.offsets[0], shard.count):
            strides = tuple(step * stride for stride in row_major(box.sizes))
            yield Shard(box.offsets, box.sizes, shard.file, shard.record, first, strides)
            first += step * prod(box.sizes)


def _fastest_axis(shard: Shard) -> int:
    """The axis with the smallest stride, among those along which there is anything to read."""
    axes = [axis for axis, stride in enumerate(shard.strides or ()) if stride and shard.sizes[axis] > 1]
    return min(axes, key=(shard.strides or ()).__getitem__, default=len(shard.sizes) - 1)


def _span(target: Elements, steps: Shape) -> int:
    return sum((size - 1) * step for size, step in zip(target.shape, steps, strict=True)) + target.itemsize


def _fill(read_into: _ReadInto, file: str, buffer: memoryview, start: int) -> None:
    while buffer:
        if not (count := read_into(buffer, start)):
            raise DamageError(f"ends before byte {start + len(buffer):,}, which is needed", "truncated", file)
        buffer, start = buffer[count:], start + count


def _gather(fill: Callable[[memoryview, int], None], start: int, steps: Shape, target: Elements) -> None:
    """Read a box whose first element is at byte `start`, and whose axes are `steps` bytes apart, the widest first.

    Runs that lie far apart are read one by one, and close ones are picked from a window. A box that is too large for
    a window is halved.
    """
    sizes = target.shape
    outer, run = len(sizes), target.itemsize
    while outer and (sizes[outer - 1] == 1 or steps[outer - 1] == run):
        outer -= 1
        run *= sizes[outer]
    span = _span(target, steps)
    if not outer or steps[outer - 1] - run > _NEAR:
        dense = target if target.flags.c_contiguous else np.empty(sizes, target.dtype)
        content = dense.reshape(-1).view(np.uint8).data
        places = product(*(range(0, sizes[axis] * (steps[axis] or 1), steps[axis] or 1) for axis in range(outer)))
        for number, place in enumerate(places):
            fill(content[number * run : (number + 1) * run], start + sum(place))
        if dense is not target:
            target[...] = dense
    elif span <= _WINDOW:
        window = np.empty(span, np.uint8)
        fill(window.data, start)
        target[...] = np.ndarray(sizes, target.dtype, window, 0, steps)
    else:
        axis = next(axis for axis, size in enumerate(sizes) if size > 1)
        low, high = np.split(target, [sizes[axis] // 2], axis)
        _gather(fill, start, steps, low)
        _gather(fill, start + sizes[axis] // 2 * steps[axis], steps, high)
