"""Long runs of bytes, made of windows into a small table.

The table stays in the cache, so writing a stream costs about one memset and checking it one memcmp, for any dtype. An
elementwise function of streams with the same windows is the stream of that function of their tables: this is what makes
a reduction's answer as cheap as its input, however many ranks there are.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from rankproof.model.cases import Array


@dataclass(slots=True)
class Windows:
    """Block k of a stream shows `block` bytes of the table from `(first + k * step) % period`."""

    first: int
    step: int
    block: int
    period: int

    def cut(self, start: int, length: int) -> Iterable[tuple[int, int, int]]:
        """For the stream's bytes from `start`: each window's offset in them and in the table, and its length."""
        # Most calls are small, and a generator would cost them more than the copy does.
        return ((0, self.first + start, length),) if start + length <= self.block else self._cut_many(start, length)

    def _cut_many(self, start: int, length: int) -> Iterator[tuple[int, int, int]]:
        block, step, period = self.block, self.step, self.period
        number, skip = divmod(start, block)
        origin, done = self.first + number * step, 0
        while done < length:
            taken = block - skip
            if taken > length - done:  # `min` would double the cost of this loop.
                taken = length - done
            yield done, origin % period + skip, taken
            origin, done, skip = origin + step, done + taken, 0

    def locate(self, offsets: Array) -> Array:
        """Where in the table each of the stream's bytes lies."""
        located: Array = (self.first + offsets // self.block * self.step) % self.period + offsets % self.block
        return located


@dataclass(slots=True)
class Segment:
    """`length` bytes of a stream, from `start`."""

    table: bytes
    windows: Windows
    start: int
    length: int

    def write(self, memory: memoryview, at: int) -> None:
        """Copy its bytes into memory."""
        table = memoryview(self.table)
        for done, origin, taken in self.windows.cut(self.start, self.length):
            memory[at + done : at + done + taken] = table[origin : origin + taken]

    def is_at(self, memory: memoryview, at: int) -> bool:
        """Whether memory holds its bytes."""
        # bytes.startswith is a memcmp that copies nothing.
        starts_with = self.table.startswith
        for done, origin, taken in self.windows.cut(self.start, self.length):
            if not starts_with(memory[at + done : at + done + taken], origin):
                return False
        return True

    def is_at_then(self, memory: memoryview, at: int, following: "Segment") -> bool:
        """`is_at`, and then `following.write`, in one pass through the cache. If it is false, memory is unchanged."""
        starts_with, table = self.table.startswith, memoryview(following.table)
        cuts = (segment.windows.cut(segment.start, segment.length) for segment in (self, following))
        for (done, origin, taken), (_, source, _) in zip(*cuts, strict=True):
            window = memory[at + done : at + done + taken]
            if not starts_with(window, origin):
                self.part(0, done).write(memory, at)
                return False
            window[:] = table[source : source + taken]
        return True

    def filled_with(self, byte: int) -> "Segment":
        """A segment that is cut into windows as this one is, and holds only that byte."""
        block = self.windows.block
        return Segment(_constant(byte, block), Windows(0, 0, block, block), self.start, self.length)

    def part(self, start: int, stop: int) -> "Segment":
        """Its bytes from `start` to `stop`."""
        return Segment(self.table, self.windows, self.start + start, stop - start)

    def read(self, start: int = 0, stop: int | None = None) -> Array:
        """A copy of its bytes from `start` to `stop`."""
        data = np.empty((self.length if stop is None else stop) - start, np.uint8)
        self.part(start, start + len(data)).write(data.data, 0)
        return data


@cache
def _constant(byte: int, length: int) -> bytes:
    return bytes([byte]) * length


def read_joined(segments: list[Segment], start: int = 0, stop: int | None = None) -> Array:
    """A copy of bytes `start` to `stop` of the segments laid end to end."""
    stop = sum(segment.length for segment in segments) if stop is None else stop
    data, at = np.empty(stop - start, np.uint8), 0
    for segment in segments:
        low, high = max(start, at), min(stop, at + segment.length)
        if low < high:
            segment.part(low - at, high - at).write(data.data, low - start)
        at += segment.length
    return data
