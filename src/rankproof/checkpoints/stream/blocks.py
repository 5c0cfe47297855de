"""Reads records as blocks in one reused buffer, and finds the parts of a shard that lie in a block."""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from rankproof.checkpoints.containers import zstd
from rankproof.checkpoints.description import Record, Shape, Shard, Wrapping, row_major
from rankproof.checkpoints.results import DamageError
from rankproof.checkpoints.storage.store import OpenFile
from rankproof.units import MIB

BLOCK = MIB
"""Small enough to stay in the processor's cache from the read to the last check."""


class BlockReader:
    """Reads the records of one open file, and takes the file's SHA-256 on the way if `digest` is set.

    Records should be read in the file's order, so that no byte is read twice. `tick` is told the size of each read.
    """

    def __init__(self, file: OpenFile, *, digest: bool = False, tick: Callable[[int], None] = lambda _: None) -> None:
        self._file, self._tick = file, tick
        self._hash = hashlib.sha256() if digest else None
        self._hashed = 0

    def blocks(self, record: Record, buffer: memoryview) -> Iterator[memoryview]:
        """A record's bytes, as views of `buffer`. Each block but the last fills it."""
        if record.wrapping is not None:
            yield from self._unwrapped(record, record.wrapping, buffer)
            return
        for at in range(0, record.length, len(buffer)):
            block = buffer[: record.length - at]
            self._fill(block, record.start + at)
            yield block

    def digest(self) -> str:
        """The whole file's SHA-256, after reading whatever the records left out."""
        assert self._hash is not None
        self._catch_up(self._file.size)
        return self._hash.hexdigest()

    def _unwrapped(self, record: Record, wrapping: Wrapping, buffer: memoryview) -> Iterator[memoryview]:
        """The blocks of a record that is compressed or held inline. The whole stream must have its declared length."""
        held = wrapping.held
        read = self._read if held is None else lambda start, length: held[start : start + length]
        at = filled = 0
        for part in (
            zstd.unpack(read, wrapping.start, wrapping.length)
            if wrapping.zstd
            else [read(wrapping.start, wrapping.length)]
        ):
            rest = memoryview(part)[max(record.start - at, 0) : max(record.start + record.length - at, 0)]
            at += len(part)
            if at > wrapping.unwrapped_length:
                raise DamageError(f"unpacks to more than the {wrapping.unwrapped_length:,} bytes needed", "corrupt")
            while rest:
                taken = min(len(rest), len(buffer) - filled)
                buffer[filled : filled + taken] = rest[:taken]
                rest, filled = rest[taken:], (filled + taken) % len(buffer)
                if not filled:
                    yield buffer
        if at < wrapping.unwrapped_length:
            raise DamageError(f"unpacks to {at:,} bytes, but {wrapping.unwrapped_length:,} are needed", "truncated")
        if filled:
            yield buffer[:filled]

    def _read(self, start: int, length: int) -> bytes:
        content = bytearray(length)
        self._fill(memoryview(content), start)
        return bytes(content)

    def _fill(self, block: memoryview, start: int) -> None:
        if self._hash is not None:
            self._catch_up(start)
        filled = 0
        while filled < len(block):
            if not (count := self._file.read_into(block[filled:], start + filled)):
                raise DamageError(f"ends before byte {start + len(block):,}, which is needed", "truncated")
            filled += count
        if self._hash is not None and start + filled > self._hashed:
            self._hash.update(block[self._hashed - start :])
            self._hashed = start + filled
        self._tick(filled)

    def _catch_up(self, stop: int) -> None:
        """Hash the bytes before `stop` that no record has covered, such as headers."""
        if self._hashed < stop:
            buffer = memoryview(bytearray(min(BLOCK, stop - self._hashed)))
            while self._hashed < stop:
                self._fill(buffer[: stop - self._hashed], self._hashed)


def reach(shard: Shard) -> int:
    """The index in its record of the element after a shard's last."""
    if shard.strides is None:
        return shard.first + shard.count
    return shard.first + 1 + sum((size - 1) * stride for size, stride in zip(shard.sizes, shard.strides, strict=True))


def pieces(shard: Shard, block: NDArray[np.void], low: int) -> Iterator[tuple[Shape, NDArray[np.void]]]:
    """The boxes of a shard that lie in a block, whatever its strides, as their offsets and their values.

    `block` holds the record's elements from `low` on.
    """
    strides = shard.strides or row_major(shard.sizes)
    steps = tuple(stride * block.itemsize for stride in strides)
    high = low + len(block)
    pending = [(shard.offsets, shard.sizes, shard.first)]
    while pending:
        corner, sizes, first = pending.pop()
        span = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
        if first >= high or first + span < low:
            continue
        if low <= first and first + span < high:
            yield corner, np.ndarray(sizes, block.dtype, block.data, (first - low) * block.itemsize, steps)
            continue
        # Cut along the widest stride: the slices wholly inside make one box, and those at the edges are cut further.
        axis = max((axis for axis, size in enumerate(sizes) if size > 1), key=strides.__getitem__)
        stride, count = strides[axis], sizes[axis]
        inner = span - (count - 1) * stride
        touched = range(max(0, -((first + inner - low) // stride)), min(count, (high - 1 - first) // stride + 1))
        inside = range(max(0, -((first - low) // stride)), min(count, (high - 1 - first - inner) // stride + 1))
        edges = [*range(touched.start, inside.start), *range(inside.stop, touched.stop)] if inside else touched
        for start, length in [(edge, 1) for edge in edges] + ([(inside.start, len(inside))] if inside else []):
            moved = (*corner[:axis], corner[axis] + start, *corner[axis + 1 :])
            pending.append((moved, (*sizes[:axis], length, *sizes[axis + 1 :]), first + start * stride))
