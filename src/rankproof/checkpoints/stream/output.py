"""The merged safetensors file: written in any order, and given its name only when it is whole."""

import json
import os
import threading
from collections.abc import Sequence
from itertools import product
from math import prod

import numpy as np
from numpy.typing import NDArray

from rankproof.checkpoints import limits
from rankproof.checkpoints.description import Shape, Shard, Tensor, row_major
from rankproof.checkpoints.dtypes import BY_NAME, DType, to_float32
from rankproof.errors import UsageError
from rankproof.files import Draft
from rankproof.units import KIB, MIB

_NEAR = 8 * KIB
"""Runs that lie closer than this are cheaper to patch into a window than to write one by one."""
_WINDOW = MIB
"""The most of the file that is read, patched and written back at once."""

_LARGEST_BOX = 8 * MIB
"""A box is copied to be written, so this bounds the memory that an expanded view can take."""
_LARGEST_FILE = 1 << 62
"""Well inside the signed 64 bits of a file offset."""


class MergedFile:
    """Lays the tensors out in a draft, and takes their shards' values in any order and from any thread."""

    def __init__(self, draft: Draft, tensors: Sequence[Tensor]) -> None:
        self._draft = draft
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        # The widest types come first, so that every tensor is aligned.
        for tensor in sorted(tensors, key=lambda tensor: (-_merged_dtype(tensor).size, tensor.name)):
            dtype = _merged_dtype(tensor)
            if dtype.code is None:
                raise UsageError(f"cannot merge {tensor.name}: safetensors has no type for {dtype.name}")
            if tensor.name in entries or not _is_unicode(tensor.name):
                raise UsageError(f"cannot merge {tensor.name}: safetensors cannot hold a tensor under that name")
            starts[tensor], end = end, end + prod(tensor.extent) * dtype.size
            entries[tensor.name] = {"dtype": dtype.code, "shape": tensor.shape, "data_offsets": (starts[tensor], end)}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        if len(header) > limits.HEADER_BYTES or end >= _LARGEST_FILE:
            raise UsageError(f"cannot merge: {len(tensors):,} tensors of {end:,} bytes exceed what one file can hold")
        self._starts = {tensor: 8 + len(header) + start for tensor, start in starts.items()}
        self.size = 8 + len(header) + end
        # Patching a window rewrites its neighbours' bytes, so such a tensor takes one writer at a time.
        self._patched = {
            tensor: threading.Lock()
            for tensor in tensors
            if not all(_is_slab(tensor, shard) for shard in tensor.shards)
        }
        with draft.writing():
            os.ftruncate(draft.descriptor, self.size)
        draft.write(len(header).to_bytes(8, "little") + header, 0)

    def wants(self, tensor: Tensor) -> bool:
        """Whether a tensor is one of those merged."""
        return tensor in self._starts

    def is_one_run(self, tensor: Tensor, shard: Shard) -> bool:
        """Whether a shard can be written with `write_run`. Any other needs `write_box`."""
        return tensor not in self._patched and shard.strides is None

    def write_run(self, tensor: Tensor, shard: Shard, skipped: int, elements: NDArray[np.void]) -> None:
        """Write consecutive elements of a shard, after the first `skipped`."""
        elements = _converted(tensor, elements)
        first = _position(shard.offsets, row_major(tensor.extent)) + skipped
        self._draft.write(elements.view(np.uint8).data, self._starts[tensor] + first * elements.itemsize)

    def write_box(self, tensor: Tensor, corner: Shape, elements: NDArray[np.void]) -> None:
        """Write a box of a tensor whose first element is at `corner`."""
        elements = _converted(tensor, elements)
        steps = tuple(stride * elements.itemsize for stride in row_major(tensor.extent))
        with self._patched[tensor]:
            self._scatter(self._starts[tensor] + _position(corner, steps), elements, steps)

    def _scatter(self, at: int, elements: NDArray[np.void], steps: Shape) -> None:
        """Write a box whose first element goes to byte `at`, and whose axes are `steps` bytes apart in the file.

        Runs that lie far apart are written one by one, and close ones are patched into a window. A box that is too
        large for either is halved.
        """
        sizes = elements.shape
        outer, run = len(sizes), elements.itemsize
        while outer and (sizes[outer - 1] == 1 or steps[outer - 1] == run):
            outer -= 1
            run *= sizes[outer]
        span = _position(tuple(size - 1 for size in sizes), steps) + elements.itemsize
        far = span > _NEAR * prod(sizes[:outer])
        if (span > _WINDOW and not (far and (not outer or steps[outer - 1] > _NEAR))) or elements.nbytes > _LARGEST_BOX:
            axis = next(axis for axis, size in enumerate(sizes) if size > 1)
            low, high = np.split(elements, [sizes[axis] // 2], axis)
            self._scatter(at, low, steps)
            self._scatter(at + sizes[axis] // 2 * steps[axis], high, steps)
        elif far or not outer:
            content = np.ascontiguousarray(elements).reshape(-1).view(np.uint8).data
            places = product(*(range(0, sizes[axis] * steps[axis], steps[axis]) for axis in range(outer)))
            for number, place in enumerate(places):
                self._draft.write(content[number * run : (number + 1) * run], at + sum(place))
        else:
            with self._draft.writing():
                window = bytearray(os.pread(self._draft.descriptor, span, at))
            np.ndarray(sizes, elements.dtype, window, 0, steps)[...] = elements
            self._draft.write(memoryview(window), at)


def _is_slab(tensor: Tensor, shard: Shard) -> bool:
    """Whether the shard is one run of the merged tensor, in the same order."""
    axis = next((axis for axis, size in enumerate(shard.sizes) if size != 1), len(shard.sizes))
    return not shard.count or (shard.strides is None and shard.sizes[axis + 1 :] == tensor.extent[axis + 1 :])


def _position(corner: Shape, steps: Shape) -> int:
    return sum(at * step for at, step in zip(corner, steps, strict=True))


def _merged_dtype(tensor: Tensor) -> DType:
    return BY_NAME["float32"] if tensor.widen else tensor.dtype


def _converted(tensor: Tensor, elements: NDArray[np.void]) -> NDArray[np.void]:
    if not tensor.widen:
        return elements
    return to_float32(tensor.dtype, elements.reshape(-1)).view("V4").reshape(elements.shape)


def _is_unicode(name: str) -> bool:
    return not any("\ud800" <= letter <= "\udfff" for letter in name)
