"""Safetensors files that are written in any order, and given their names only when they are whole."""

import json
import os
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np
from numpy.typing import NDArray

from rankproof.checkpoints import limits
from rankproof.checkpoints.casts import cast, count_overflows
from rankproof.checkpoints.description import Shape, Shard, Tensor, row_major
from rankproof.checkpoints.dtypes import BY_NAME, DType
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


@dataclass(frozen=True)
class OutputTensor:
    """A tensor, with the name and dtype under which it is written."""

    tensor: Tensor
    name: str
    dtype: DType

    @classmethod
    def of(cls, tensor: Tensor) -> "OutputTensor":
        """The tensor as its format's own loader gives it."""
        return cls(tensor, tensor.name, BY_NAME["float32"] if tensor.widen else tensor.dtype)

    @property
    def size(self) -> int:
        return prod(self.tensor.extent) * self.dtype.size


@dataclass(frozen=True, slots=True)
class _Slot:
    """Where a tensor's values go."""

    draft: Draft
    start: int
    dtype: DType


class SafetensorsWriter:
    """Lays tensors out in one draft or several, and takes their shards' values in any order and from any thread."""

    def __init__(self, files: Mapping[Draft, Sequence[OutputTensor]], metadata: Mapping[str, str]) -> None:
        self._slots: dict[Tensor, _Slot] = {}
        for draft, outputs in files.items():
            self._lay_out(draft, outputs, {"format": "pt", **metadata})
        # Patching a window rewrites its neighbours' bytes, so such a tensor takes one writer at a time.
        self._patched = {
            tensor: threading.Lock()
            for tensor in self._slots
            if not all(_is_slab(tensor, shard) for shard in tensor.shards)
        }
        self.overflows: Counter[Tensor] = Counter()
        """For each tensor, the finite values that are too large for the dtype in which it is written."""
        self._counting = threading.Lock()

    def _lay_out(self, draft: Draft, outputs: Sequence[OutputTensor], metadata: Mapping[str, str]) -> None:
        entries: dict[str, object] = {"__metadata__": metadata}
        starts, end = [], 0
        # The widest types come first, so that every tensor is aligned.
        for output in sorted(outputs, key=lambda output: (-output.dtype.size, output.name)):
            name, dtype = output.name, output.dtype
            if dtype.code is None:
                raise UsageError(f"cannot write {name}: safetensors has no type for {dtype.name}")
            if name in entries or not _is_unicode(name):
                raise UsageError(f"cannot write {name}: safetensors cannot hold a tensor under that name")
            starts.append((output, end))
            entries[name] = {
                "dtype": dtype.code,
                "shape": output.tensor.shape,
                "data_offsets": (end, end + output.size),
            }
            end += output.size
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        if len(header) > limits.HEADER_BYTES or end >= _LARGEST_FILE:
            raise UsageError(
                f"cannot write the output: {len(outputs):,} tensors of {end:,} bytes exceed what one file can hold"
            )
        for output, start in starts:
            self._slots[output.tensor] = _Slot(draft, 8 + len(header) + start, output.dtype)
        with draft.writing():
            os.ftruncate(draft.descriptor, 8 + len(header) + end)
        draft.write(len(header).to_bytes(8, "little") + header, 0)

    def wants(self, tensor: Tensor) -> bool:
        """Whether a tensor is one of those written."""
        return tensor in self._slots

    def is_one_run(self, tensor: Tensor, shard: Shard) -> bool:
        """Whether a shard can be written with `write_run`. Any other needs `write_box`."""
        return tensor not in self._patched and shard.strides is None

    def write_run(self, tensor: Tensor, shard: Shard, skipped: int, elements: NDArray[np.void]) -> None:
        """Write consecutive elements of a shard, after the first `skipped`."""
        slot = self._slots[tensor]
        first = _position(shard.offsets, row_major(tensor.extent)) + skipped
        slot.draft.write(self._converted(tensor, elements).view(np.uint8).data, slot.start + first * slot.dtype.size)

    def write_box(self, tensor: Tensor, corner: Shape, elements: NDArray[np.void]) -> None:
        """Write a box of a tensor whose first element is at `corner`."""
        slot = self._slots[tensor]
        if elements.nbytes > _LARGEST_BOX:
            axis = next(axis for axis, size in enumerate(elements.shape) if size > 1)
            low, high = np.split(elements, [elements.shape[axis] // 2], axis)
            self.write_box(tensor, corner, low)
            self.write_box(tensor, (*corner[:axis], corner[axis] + low.shape[axis], *corner[axis + 1 :]), high)
            return
        elements = self._converted(tensor, elements)
        steps = tuple(stride * slot.dtype.size for stride in row_major(tensor.extent))
        with self._patched[tensor]:
            _scatter(slot.draft, slot.start + _position(corner, steps), elements, steps)

    def _converted(self, tensor: Tensor, elements: NDArray[np.void]) -> NDArray[np.void]:
        dtype = self._slots[tensor].dtype
        if dtype == tensor.dtype or not elements.size:
            return elements
        result = cast(elements, tensor.dtype, dtype)
        if count := count_overflows(elements, tensor.dtype, result, dtype):
            with self._counting:
                self.overflows[tensor] += count
        return result


def _scatter(draft: Draft, at: int, elements: NDArray[np.void], steps: Shape) -> None:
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
    if span > _WINDOW and not (far and (not outer or steps[outer - 1] > _NEAR)):
        axis = next(axis for axis, size in enumerate(sizes) if size > 1)
        low, high = np.split(elements, [sizes[axis] // 2], axis)
        _scatter(draft, at, low, steps)
        _scatter(draft, at + sizes[axis] // 2 * steps[axis], high, steps)
    elif far or not outer:
        content = np.ascontiguousarray(elements).reshape(-1).view(np.uint8).data
        places = product(*(range(0, sizes[axis] * steps[axis], steps[axis]) for axis in range(outer)))
        for number, place in enumerate(places):
            draft.write(content[number * run : (number + 1) * run], at + sum(place))
    else:
        with draft.writing():
            window = bytearray(os.pread(draft.descriptor, span, at))
        np.ndarray(sizes, elements.dtype, window, 0, steps)[...] = elements
        draft.write(memoryview(window), at)


def _is_slab(tensor: Tensor, shard: Shard) -> bool:
    """Whether the shard is one run of the merged tensor, in the same order."""
    axis = next((axis for axis, size in enumerate(shard.sizes) if size != 1), len(shard.sizes))
    return not shard.count or (shard.strides is None and shard.sizes[axis + 1 :] == tensor.extent[axis + 1 :])


def _position(corner: Shape, steps: Shape) -> int:
    return sum(at * step for at, step in zip(corner, steps, strict=True))


def _is_unicode(name: str) -> bool:
    return not any("\ud800" <= letter <= "\udfff" for letter in name)
