"""The arena that a rank's buffers lie in."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from rankproof.backends.protocol import View
from rankproof.collectives.payload.stream import Segment
from rankproof.model.cases import Array
from rankproof.units import KIB, MIB

ALIGNMENT = 4096
# The arena starts this far into a page. It is the alignment of torch's CUDA allocator, and on AMD Zen 3 MPICH's large
# all_reduce takes a third longer on buffers that start a page.
_PAGE_OFFSET = 512
_STRIPE = 64 * KIB


class Memory(Protocol):
    """Offsets and lengths are in bytes. Only `read` brings data to the host."""

    @property
    def arena(self) -> Any: ...

    def reserve(self, length: int) -> None:
        """Make the arena at least this long. What it held may be lost."""

    def write(self, at: int, segment: Segment) -> None: ...

    def holds(self, at: int, segment: Segment) -> bool: ...

    def holds_then(self, at: int, segment: Segment, following: Segment) -> bool:
        """`holds`; and if it does, write `following` there, which is cut into the same windows."""

    def paint(self, at: int, length: int, byte: int) -> None: ...

    def is_painted(self, at: int, length: int, byte: int) -> bool: ...

    def copy(self, source: View, target: View) -> None:
        """Between two views of one shape, bit for bit."""

    def copier(self, source: int, target: int, length: int) -> Callable[[], object]:
        """A function that copies these bytes at the least cost, and never waits for a device."""

    def read(self, at: int, length: int) -> Array: ...


class HostMemory:
    """An arena in a numpy array."""

    def __init__(self) -> None:
        self.arena: Array = np.empty(0, np.uint8)
        self._bytes = self.arena.data

    def reserve(self, length: int) -> None:
        if length + MIB > len(self.arena):
            # Untouched pages cost nothing. The spare ones save growing again, and give an overrun somewhere to land.
            whole = np.empty((length + length // 2 + 8 * MIB) // ALIGNMENT * ALIGNMENT, np.uint8)
            start = (_PAGE_OFFSET - whole.ctypes.data) % ALIGNMENT
            self.arena = whole[start : start + len(whole) - ALIGNMENT]
            self._bytes = self.arena.data

    def write(self, at: int, segment: Segment) -> None:
        segment.write(self._bytes, at)

    def holds(self, at: int, segment: Segment) -> bool:
        return segment.is_at(self._bytes, at)

    def holds_then(self, at: int, segment: Segment, following: Segment) -> bool:
        return segment.is_at_then(self._bytes, at, following)

    def paint(self, at: int, length: int, byte: int) -> None:
        if length <= _STRIPE:
            self._bytes[at : at + length] = memoryview(_stripe(byte))[:length]  # Half the cost of a numpy call.
        else:
            self.arena[at : at + length].fill(byte)

    def is_painted(self, at: int, length: int, byte: int) -> bool:
        starts_with, stop = _stripe(byte).startswith, at + length
        if length <= _STRIPE:
            return starts_with(self._bytes[at:stop])
        return all(starts_with(self._bytes[start : min(start + _STRIPE, stop)]) for start in range(at, stop, _STRIPE))

    def copy(self, source: View, target: View) -> None:
        raw = f"V{source.dtype.size}" if source.dtype.size > 8 else f"u{source.dtype.size}"
        target.numpy().view(raw)[...] = source.numpy().view(raw)

    def copier(self, source: int, target: int, length: int) -> Callable[[], object]:
        return partial(self._bytes.__setitem__, slice(target, target + length), self._bytes[source : source + length])

    def read(self, at: int, length: int) -> Array:
        return self.arena[at : at + length]


@cache
def _stripe(byte: int) -> bytes:
    return bytes([byte]) * _STRIPE
