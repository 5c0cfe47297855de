"""An arena in one torch tensor. The same code runs on any device, and only `read` brings data to the host."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import wraps
from math import gcd
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch

from rankproof.backends.protocol import DeviceError, View
from rankproof.backends.torch.device import device_is_full
from rankproof.errors import UsageError, first_line
from rankproof.model.cases import Array
from rankproof.units import MIB, rough_size

P = ParamSpec("P")
T = TypeVar("T")

_WORD = 8
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TABLES_KEPT = 8
# The right answer is made in pieces: on a GPU large enough to hide a kernel's launch, on a CPU within the cache.
_PIECE = {"cpu": MIB, "cuda": 64 * MIB}


def _on_device(method: Callable[Concatenate["TensorArena", P], T]) -> Callable[Concatenate["TensorArena", P], T]:
    """A kernel of ours that meets a full or failing GPU has met no bug of ours."""

    @wraps(method)
    def guarded(arena: "TensorArena", /, *args: P.args, **keywords: P.kwargs) -> T:
        try:
            return method(arena, *args, **keywords)
        except torch.cuda.OutOfMemoryError as error:
            raise device_is_full(arena.bytes.device, error) from error
        except RuntimeError as error:
            # Before torch 2.8 it has no class of its own. The words choose only how an inconclusive verdict reads.
            if str(error).startswith(("CUDA error", "HIP error")):
                raise DeviceError(f"{arena.bytes.device} failed ({first_line(error)}): check that GPU") from error
            raise

    return guarded


class TensorArena:
    """Kernels move the widest words that an offset allows, because a byte a thread leaves a GPU's memory idle."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self.bytes = self._allocate(0)
        self._scratch = self._allocate(0)
        self._piece = _PIECE[self._device.type]
        self._tables: OrderedDict[int, tuple[bytes, Any]] = OrderedDict()

    def reserve(self, length: int) -> None:
        if length + MIB > len(self.bytes):
            self.bytes = self._allocate(0)  # Freed first: a device has no room for both.
            # The spare bytes save growing again, and give an overrun somewhere to land.
            self.bytes = self._allocate((length + min(length // 2, 64 * MIB)) // MIB * MIB + 8 * MIB)

    @_on_device
    def write_windows(self, at: int, table: bytes, origins: Array, width: int) -> None:
        """Lay `width` bytes of the table from each origin end to end."""
        word = gcd(at, width, _WORD)
        rows, index = self._windows(table, origins, width, word)
        torch.index_select(rows, 0, index, out=_as_rows(self.bytes, at, len(origins), width, word))

    @_on_device
    def holds_windows(self, table: bytes, runs: Iterable[tuple[int, Array, int]]) -> bool:
        """Whether each run is as `write_windows` would leave it. The host waits for the device once."""
        verdicts = []
        for at, origins, width in runs:
            word, most = gcd(at, width, _WORD), max(1, self._piece // width)
            rows, index = self._windows(table, origins, width, word)
            if len(self._scratch) < (needed := min(most, len(origins)) * width):
                self._scratch = self._allocate(needed)
            for first in range(0, len(origins), most):
                count = min(most, len(origins) - first)
                right = _as_rows(self._scratch, 0, count, width, word)
                torch.index_select(rows, 0, index[first : first + count], out=right)
                verdicts.append(torch.eq(_as_rows(self.bytes, at + first * width, count, width, word), right).all())
        return not verdicts or bool(torch.stack(verdicts).all())

    @_on_device
    def paint(self, at: int, length: int, byte: int) -> None:
        self.bytes[at : at + length].fill_(byte)

    @_on_device
    def is_painted(self, at: int, length: int, byte: int) -> bool:
        pieces = self.bytes[at : at + length].split(self._piece)
        return all(bool(torch.eq(piece, byte).all()) for piece in pieces)

    @_on_device
    def copy(self, source: View, target: View) -> None:
        self._as_bytes(target).copy_(self._as_bytes(source))

    @_on_device
    def read(self, at: int, length: int) -> Array:
        data: Array = self.bytes[at : at + length].cpu().numpy()
        return data

    def _allocate(self, length: int) -> Any:
        try:
            return torch.empty(length, dtype=torch.uint8, device=self._device)
        except torch.cuda.OutOfMemoryError as error:
            raise UsageError(f"{self._device} has no {rough_size(length)} free: lower --sizes or --max-size") from error

    def _as_bytes(self, view: View) -> Any:
        item = view.dtype.size
        return self.bytes.as_strided((*view.shape, item), (*(step * item for step in view.strides), 1), view.at)

    def _windows(self, table: bytes, origins: Array, width: int, word: int) -> tuple[Any, Any]:
        """Every window of this width as the rows of a view, and the rows that start at these origins."""
        shifted = self._upload(table)
        words = shifted.view(-1).view(_WORDS[word])
        rows = words.as_strided((len(words) - width // word + 1, width // word), (1, 1))
        starts = origins % _WORD * shifted.shape[1] + origins // _WORD * _WORD
        return rows, torch.from_numpy(starts // word).to(self._device)

    def _upload(self, table: bytes) -> Any:
        """Row k is the table from byte k, so that a window from any byte starts on a word in one of the rows."""
        if id(table) not in self._tables:
            length = -(-len(table) // _WORD) * _WORD
            padded = torch.from_numpy(np.frombuffer(table.ljust(length + _WORD, b"\0"), np.uint8).copy())
            shifted = padded.to(self._device).as_strided((_WORD, length), (1, 1)).contiguous()
            self._tables[id(table)] = table, shifted  # Holding the table keeps its id from being used again.
            if len(self._tables) > _TABLES_KEPT:
                self._tables.popitem(last=False)
        self._tables.move_to_end(id(table))
        return self._tables[id(table)][1]


def _as_rows(arena: Any, at: int, count: int, width: int, word: int) -> Any:
    return arena[at : at + count * width].view(_WORDS[word]).view(count, width // word)
