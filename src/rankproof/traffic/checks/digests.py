"""Shrinks a call's buffers to a few numbers on their own device, by ops that every array library has.

Nothing here waits for the device. A small buffer is copied whole, and the host does its arithmetic later.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import ml_dtypes
import numpy as np

from rankproof.units import KIB

LONGEST_BLOCK = 4096
SMALLEST_WEIGHT = 0.5
NO_CACHE = 1 << 40

# A stretch is a square of 64-bit words, which are summed by row and by column. Any two words differ in one of those,
# so two that change places, or two errors that cancel, change some sum.
_SIDE = 64
STRETCH_BYTES = 8 * _SIDE * _SIDE
# Up to these sizes, copying costs less than launching the ops.
_ALWAYS_SMALL, SMALL_CALL = 256, 64 * KIB
# The most elements for one op, which bounds the temporary copies. In any dtype it is whole stretches, and whole blocks.
_TILE = 1 << 24


class Arrays(Protocol):
    """What array libraries spell differently. Slicing, `reshape`, `sum` and `*` are the same in all."""

    def describe(self, array: Any) -> tuple[str, int]:
        """Its dtype's name, and its size in bytes."""

    def snapshot(self, array: Any) -> Any:
        """A copy of its bytes, on its way to the host."""

    def fetch(self, array: Any) -> Any:
        """A result, on its way to the host."""

    def unseen(self) -> AbstractContextManager[object]:
        """The setting for our own ops, in which the script's modes and defaults do not reach them."""

    def cached_bytes(self, array: Any) -> int:
        """How much of it the device's cache keeps between two ops. `NO_CACHE` where fewer ops matter more."""

    def plain(self, array: Any) -> Any:
        """The array, apart from automatic differentiation."""

    def constant(self, name: str, length: int, like: Any) -> Any:
        """The first so many of `weights(name)`, on the device of `like`."""

    def cast(self, array: Any, dtype: str) -> Any: ...

    def reinterpret(self, vector: Any, dtype: str) -> Any: ...

    def split(self, array: Any, parts: int) -> Sequence[Any]:
        """Its rows, in at most so many runs of about one length."""

    def join(self, arrays: list[Any], axis: int) -> Any: ...

    def project(self, matrix: Any, vector: Any) -> Any:
        """Their product, at the dtype's full precision."""

    def norms(self, matrix: Any) -> Any:
        """Each row's Euclidean norm."""

    def peak(self, vector: Any) -> Any:
        """A vector of one number, which is a NaN exactly if any of these is."""


@dataclass(frozen=True)
class Number:
    """What is known of a dtype whose sums can be checked."""

    dtype: np.dtype[Any]
    is_float: bool
    wide: str
    """The dtype that its sums are taken in."""


@cache
def number_type(name: str) -> Number | None:
    if name.removeprefix("u") in ("int8", "int16", "int32", "int64"):
        return Number(np.dtype(name), False, "int64")
    if name in ("float16", "bfloat16", "float32", "float64"):
        return Number(np.dtype(getattr(ml_dtypes, name, name)), True, "float64" if name == "float64" else "float32")
    return None


@cache
def weights(dtype: str) -> Any:
    """Fixed random factors: odd integers, or floats of either sign between a half and one. All hosts get the same."""
    words = np.frombuffer(hashlib.shake_256(b"rankproof guard").digest(8 * STRETCH_BYTES), "<i8")
    if dtype == "int64":
        return words | 1
    fractions = (words >> 8 & 0xFFFF) / (1 << 16)  # Few enough bits to be exact in float32.
    return (np.where(words & 1, 1, -1) * (1 - fractions * (1 - SMALLEST_WEIGHT))).astype(dtype)


@dataclass(slots=True)
class Digest:
    """What is kept of a buffer of some equal pieces. The lists hold a part for each tile, in order."""

    dtype: str
    pieces: int
    piece_bytes: int
    raw: Any = None
    """A small buffer's bytes, in place of all that follows."""
    words: Sequence[Any] = ()
    """For each piece, a checksum of each stretch."""
    sums: Sequence[Any] = ()
    """For each piece, a weighted sum of each block."""
    norms: Sequence[Any] = ()
    peaks: Sequence[Any] = ()
    """These show a NaN where there are no sums."""

    def arrays(self) -> list[Any]:
        copy = [self.raw] if self.raw is not None and self.piece_bytes else []
        return [*copy, *self.words, *self.sums, *self.norms, *self.peaks]

    def convert(self, to_host: Callable[[Any], Any]) -> None:
        if self.raw is not None and self.piece_bytes:
            self.raw = to_host(self.raw)
        measures = (self.words, self.sums, self.norms, self.peaks)
        self.words, self.sums, self.norms, self.peaks = ([to_host(part) for part in parts] for parts in measures)

    def piece_data(self) -> list[memoryview]:
        """For each piece, bytes that are equal only if the pieces are."""
        data = memoryview(self.raw if self.raw is not None else flattened(self.words).tobytes())
        length = len(data) // self.pieces
        return [data[piece * length : (piece + 1) * length] for piece in range(self.pieces)]

    def checksums(self) -> list[int]:
        if self.pieces == 1 and self.raw is not None:
            return [zlib.crc32(self.raw)]
        return [zlib.crc32(data) for data in self.piece_data()]

    def has_nan(self) -> bool:
        if (number := number_type(self.dtype)) is None or not number.is_float:
            return False
        values = np.frombuffer(self.raw, number.dtype) if self.raw is not None else flattened(self.peaks)
        return bool(np.count_nonzero(values != values))


def flattened(parts: Sequence[Any]) -> Any:
    return np.concatenate([part.ravel() for part in parts]) if parts else np.empty(0)


class Wanted(NamedTuple):
    """What to measure of a buffer."""

    checksums: bool = False
    in_order: bool = False
    """Whether the checksums must show words that changed places. Weighted sums show that anyway."""
    peaks: bool = False
    block: int = 0
    """The length of the blocks to take weighted sums of, if any."""
    norms: bool = False
    fan: int = 1
    """How many such pieces one rank may have in the call. Both ends of a piece must give the same."""


def measure(arrays: Arrays, array: Any, pieces: int, wanted: Wanted) -> Digest:
    dtype, size = arrays.describe(array)
    if size <= pieces * max(_ALWAYS_SMALL, SMALL_CALL // wanted.fan):
        return Digest(dtype, pieces, size // pieces, arrays.snapshot(array) if size else b"")
    with arrays.unseen():
        matrix = arrays.plain(array).reshape(pieces, -1)
        stretch = STRETCH_BYTES * pieces * matrix.shape[1] // size
        meter = _TileMeter(arrays, wanted, number_type(dtype), stretch)
        for tile in _tiles(matrix, arrays.cached_bytes(array) * stretch // STRETCH_BYTES):
            meter.measure(tile)
        digest = Digest(dtype, pieces, size // pieces, None, meter.words, meter.sums, meter.norms, meter.peaks)
        digest.convert(arrays.fetch)
    return digest


def _tiles(matrix: Any, longest_copied: int) -> Iterator[Any]:
    """Several whole rows, or a part of one. Rows that go together are copied, to leave out their odd ends."""
    rows, length = matrix.shape
    height = max(1, _TILE // length) if length <= longest_copied else 1
    if height >= rows and length <= _TILE:
        yield matrix
        return
    for top in range(0, rows, height):
        for left in range(0, length, _TILE):
            yield matrix[top : top + height, left : left + _TILE]


class _TileMeter:
    """Collects the measures of one buffer's tiles."""

    def __init__(self, arrays: Arrays, wanted: Wanted, number: Number | None, stretch: int) -> None:
        """`stretch` is in elements."""
        self.words: list[Any] = []
        self.sums: list[Any] = []
        self.norms: list[Any] = []
        self.peaks: list[Any] = []
        self._arrays, self._wanted, self._number, self._stretch = arrays, wanted, number, stretch
        self._is_float = number is not None and number.is_float

    def measure(self, tile: Any) -> None:
        arrays, wanted = self._arrays, self._wanted
        stretches, short_stretch = _whole_and_rest(tile, self._stretch) if wanted.checksums else (None, None)
        blocks, short_block = _whole_and_rest(tile, wanted.block) if wanted.block else (None, None)
        squares = None
        if stretches is not None:
            squares = arrays.reinterpret(stretches.reshape(-1), "int64").reshape(-1, _SIDE, _SIDE)
        values = tile.reshape(-1) if wanted.peaks and self._is_float else None
        weighed, rows, columns, peaks = _scan_in_turns(
            arrays,
            tile,
            (blocks, self._weigh),
            (squares, lambda part: [part.sum(2)]),
            (squares if wanted.in_order else None, lambda part: [part.sum(1)]),
            (values, lambda part: [arrays.peak(part)]),
        )
        self.peaks += [arrays.cast(peak, "float32") for peak in peaks]
        if wanted.checksums:
            whole = [] if squares is None else [self._checksums(_join(arrays, [*rows, *columns], 1))]
            rest = [] if short_stretch is None else [self._checksums(short_stretch)]
            self.words.append(_by_piece(arrays, whole + rest, tile))
        if wanted.block:
            parts = [] if blocks is None else [weighed]
            if short_block is not None:
                parts.append(self._weigh(short_block))
            self.sums.append(_by_piece(arrays, [part[0] for part in parts], tile))
            if wanted.norms and self._is_float:
                self.norms.append(_by_piece(arrays, [part[1] for part in parts], tile))

    def _weigh(self, blocks: Any) -> list[Any]:
        """Each block's weighted sum, and its norm if that is wanted."""
        assert self._number is not None
        arrays, wide = self._arrays, self._arrays.cast(blocks, self._number.wide)
        factors = arrays.constant(self._number.wide, blocks.shape[1], blocks)
        if not self._is_float:
            return [(wide * factors).sum(-1)]  # GPUs have no product of integer matrices.
        sums = arrays.project(wide, factors)
        return [sums, arrays.norms(wide)] if self._wanted.norms else [sums]

    def _checksums(self, matrix: Any) -> Any:
        """One for each row."""
        arrays, rows = self._arrays, matrix.shape[0]
        if arrays.describe(matrix)[1] // rows % 4:
            matrix = arrays.cast(arrays.reinterpret(matrix.reshape(-1), "uint8"), "int32")
        # In halves, since a product would push a change in a word's top bits out of the sum.
        halves = arrays.reinterpret(matrix.reshape(-1), "int32").reshape(rows, -1)
        return (halves * arrays.constant("int64", halves.shape[1], halves)).sum(-1)


def _scan_in_turns(arrays: Arrays, tile: Any, *scans: tuple[Any, Callable[[Any], list[Any]]]) -> list[list[Any]]:
    """Reduce several views of a tile, each by its own function of rows. A view that is None gives no results.

    They take turns, a cache's worth at a time, so that only the first reads from memory.
    """
    turns = -(-arrays.describe(tile)[1] // arrays.cached_bytes(tile))
    if turns == 1:
        return [[] if view is None else reduce(view) for view, reduce in scans]
    results: list[list[list[Any]]] = [[] for _ in scans]
    for parts in zip_longest(*(() if view is None else arrays.split(view, turns) for view, _ in scans)):
        for part, (_, reduce), so_far in zip(parts, scans, results, strict=True):
            if part is not None:
                so_far.append(reduce(part))
    return [[_join(arrays, parts, 0) for parts in zip(*result, strict=True)] for result in results]


def _whole_and_rest(tile: Any, unit: int) -> tuple[Any, Any]:
    """A tile's whole units as rows, and what is left of each of its own rows. An empty one is None."""
    length = tile.shape[1]
    whole = length // unit * unit
    if whole in (0, length):
        return (tile.reshape(-1, unit), None) if whole else (None, tile)
    return tile[:, :whole].reshape(-1, unit), tile[:, whole:]


def _join(arrays: Arrays, parts: Sequence[Any], axis: int) -> Any:
    return parts[0] if len(parts) == 1 else arrays.join(list(parts), axis)


def _by_piece(arrays: Arrays, parts: Sequence[Any], tile: Any) -> Any:
    return parts[0] if len(parts) == 1 else arrays.join([part.reshape(tile.shape[0], -1) for part in parts], 1)
