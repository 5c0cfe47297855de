"""Chooses the memory that a back end's buffers lie in: numpy's on the host, or a tensor's on any torch device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from rankproof.backends.protocol import View
from rankproof.collectives.payload.stream import Segment
from rankproof.collectives.run.memory import HostMemory, Memory
from rankproof.model.cases import Array


class DeviceMemory:
    """A segment goes to the device as its table, once, and a list of window offsets: a few kernels at any size."""

    def __init__(self, device: str) -> None:
        from rankproof.backends.torch.memory import TensorArena

        self._tensors = TensorArena(device)

    @property
    def arena(self) -> Any:
        return self._tensors.bytes

    def reserve(self, length: int) -> None:
        self._tensors.reserve(length)

    def write(self, at: int, segment: Segment) -> None:
        for done, origins, width in _runs(segment):
            self._tensors.write_windows(at + done, segment.table, origins, width)

    def holds(self, at: int, segment: Segment) -> bool:
        runs = [(at + done, origins, width) for done, origins, width in _runs(segment)]
        return self._tensors.holds_windows(segment.table, runs)

    def holds_then(self, at: int, segment: Segment, following: Segment) -> bool:
        if holds := self.holds(at, segment):
            self.write(at, following)
        return holds

    def paint(self, at: int, length: int, byte: int) -> None:
        self._tensors.paint(at, length, byte)

    def is_painted(self, at: int, length: int, byte: int) -> bool:
        return self._tensors.is_painted(at, length, byte)

    def copy(self, source: View, target: View) -> None:
        self._tensors.copy(source, target)

    def copier(self, source: int, target: int, length: int) -> Callable[[], object]:
        return partial(self.arena[target : target + length].copy_, self.arena[source : source + length])

    def read(self, at: int, length: int) -> Array:
        return self._tensors.read(at, length)


def open_memory(device: str) -> Memory:
    return HostMemory() if device == "host" else DeviceMemory(device)


def _runs(segment: Segment) -> Iterator[tuple[int, Array, int]]:
    """A partial window, the whole ones and another partial one: each run's offset, its windows' origins and width."""
    windows = segment.windows
    head = min(-segment.start % windows.block, segment.length)
    whole, tail = divmod(segment.length - head, windows.block)
    for done, count, width in ((0, 1, head), (head, whole, windows.block), (segment.length - tail, 1, tail)):
        if count and width:
            yield done, windows.locate(segment.start + done + np.arange(count, dtype=np.int64) * windows.block), width
