"""One array in zarr 2 or 3, with the codecs that Orbax uses, wherever its keys are stored."""

import re
import struct
from dataclasses import dataclass
from math import prod
from typing import Any

from rankproof.checkpoints.containers import values
from rankproof.checkpoints.containers.ocdbt import StoredValue
from rankproof.checkpoints.description import Record, Shape, Shard, Wrapping, row_major
from rankproof.checkpoints.dtypes import BY_NAME, DType
from rankproof.checkpoints.folder import Folder
from rankproof.checkpoints.results import DamageError
from rankproof.errors import UsageError

_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}
_OTHER_CODECS = ("blosc", "gzip", "zlib", "bz2", "transpose", "crc32c")
_INDEX_ENTRY = struct.Struct("<2Q")
_CRC_BYTES = 4
_ABSENT = (1 << 64) - 1
"""The offset and length of an inner chunk that was not written."""


@dataclass(frozen=True)
class ZarrArray:
    """An array's header. A cell is a chunk's place in the grid of chunks."""

    dtype: DType
    shape: Shape
    chunk: Shape
    inner: Shape | None
    """The shape of the smaller chunks that each chunk holds with zarr 3's sharding, before their index."""
    zstd: bool
    prefix: str
    separator: str
    fills_with_zero: bool

    @property
    def grid(self) -> Shape:
        return tuple(-(-size // chunk) for size, chunk in zip(self.shape, self.chunk, strict=True))

    @property
    def chunk_count(self) -> int:
        """The number of chunks, or of inner chunks if the array has those."""
        return prod(self.grid) * (prod(self.chunk) // prod(self.inner or self.chunk))

    def key(self, cell: Shape) -> str:
        return self.separator.join([*self.prefix, *map(str, cell)]) or "0"

    def cell(self, key: str) -> Shape | None:
        """The cell that a key names. None for a key that is no chunk of this array."""
        cell = tuple(map(int, re.findall("[0-9]{1,18}", key))) if self.shape else ()
        inside = len(cell) == len(self.shape) and all(at < end for at, end in zip(cell, self.grid, strict=True))
        return cell if inside and self.key(cell) == key else None

    def corner(self, cell: Shape) -> Shape:
        return tuple(at * size for at, size in zip(cell, self.chunk, strict=True))

    def clip(self, corner: Shape, sizes: Shape) -> Shape:
        """The sizes of the part of a box that lies inside the array."""
        return tuple(max(0, min(size, end - at)) for at, size, end in zip(corner, sizes, self.shape, strict=True))


def unravel(number: int, grid: Shape) -> Shape:
    """The cell with this number in row-major order."""
    return tuple(number // stride % size for stride, size in zip(row_major(grid), grid, strict=True))


def parse_array(fields: dict[str, Any], version: int) -> ZarrArray:
    """Read a header of zarr 2 or 3. A valid one that uses what Orbax does not is a `UsageError`."""
    if fields.get("zarr_format") != version:
        raise DamageError(f"does not say that it is zarr {version}")
    values.check_spelling(fields, ("dimension_separator", "fill_value"))
    array = _parse_three(fields) if version == 3 else _parse_two(fields)
    for sizes in (array.chunk, array.chunk if array.inner is None else array.inner):
        if len(sizes) != len(array.shape) or 0 in sizes:
            raise DamageError("has a chunk shape that does not fit the array")
    if array.inner and any(outer % inner for outer, inner in zip(array.chunk, array.inner, strict=True)):
        raise DamageError("has inner chunks that do not divide the outer ones")
    return array


def _parse_two(fields: dict[str, Any]) -> ZarrArray:
    name = values.take(fields, "dtype", str)
    if match := re.fullmatch(r"[<|]([fiuc])([0-9]{1,2})", name):
        name = f"{_KINDS[match[1]]}{8 * int(match[2])}"
    if not fields.keys() >= {"compressor", "fill_value", "filters"}:
        raise DamageError("lacks a field that zarr requires")
    if fields.get("order") == "F" or name.startswith(">") or fields["filters"]:
        raise UsageError("an array is stored in Fortran order, big-endian or filtered, which rankproof cannot read")
    separator = fields.get("dimension_separator", ".")
    if fields.get("order") != "C" or separator not in (".", "/"):
        raise DamageError("has no valid order or dimension_separator")
    codecs = [] if fields["compressor"] is None else [values.take(fields["compressor"], "id", str)]
    values.check_spelling(fields["compressor"] or (), ("level",))
    shape, chunk = values.shape(fields.get("shape")), values.shape(fields.get("chunks"), "chunk shape")
    dtype = _dtype("bool" if name == "|b1" else name)
    return ZarrArray(dtype, shape, chunk, None, _is_zstd(codecs), "", separator, not fields["fill_value"])


def _parse_three(fields: dict[str, Any]) -> ZarrArray:
    codecs, inner = values.take(fields, "codecs", list), None
    if _names(codecs) == ["sharding_indexed"]:
        sharding = values.take(codecs[0], "configuration", dict)
        if _names(values.take(sharding, "index_codecs", list)) != ["bytes", "crc32c"]:
            raise DamageError("has no valid index_codecs")
        if sharding.get("index_location") == "start":
            raise UsageError("an array has its chunk index at the start, which rankproof cannot read")
        codecs, inner = values.take(sharding, "codecs", list), values.shape(sharding.get("chunk_shape"), "chunk shape")
    zstd = _is_zstd([name for name in _names(codecs) if name != "bytes"])
    if _names(codecs)[:1] != ["bytes"] or _setting(codecs[0], "endian", "little") != "little":
        raise DamageError("does not store its values as little-endian bytes")
    encoding = values.take(fields, "chunk_key_encoding", dict)
    prefix = {"default": "c", "v2": ""}.get(values.take(encoding, "name", str))
    separator = _setting(encoding, "separator", "/" if prefix else ".")
    if prefix is None or separator not in (".", "/") or fields.get("node_type") != "array":
        raise DamageError("has no valid chunk_key_encoding or node_type")
    chunk = values.shape(_setting(fields.get("chunk_grid"), "chunk_shape", None), "chunk shape")
    dtype, shape = _dtype(values.take(fields, "data_type", str)), values.shape(fields.get("shape"))
    return ZarrArray(dtype, shape, chunk, inner, zstd, prefix, separator, not fields.get("fill_value"))


def _names(codecs: list[Any]) -> list[str]:
    return [values.take(codec, "name", str) for codec in codecs]


def _setting(part: object, key: str, default: object) -> Any:
    return values.expect(values.expect(part, dict, key).get("configuration", {}), dict, key).get(key, default)


def _dtype(name: str) -> DType:
    if name not in BY_NAME:
        raise DamageError(f"names the unknown dtype {name[:50]!r}")
    return BY_NAME[name]


def _is_zstd(codecs: list[str]) -> bool:
    if other := next((codec for codec in codecs if codec in _OTHER_CODECS), None):
        raise UsageError(f"an array is stored with the codec {other}; rankproof reads Orbax's own, zstd or none")
    if codecs not in ([], ["zstd"]):
        raise DamageError(f"names the unknown codec {codecs[-1][:50]!r}")
    return bool(codecs)


def read_chunk(folder: Folder, array: ZarrArray, cell: Shape, value: StoredValue, label: str) -> list[Shard]:
    """The shards of one stored chunk: itself, or those of its inner chunks that are present."""
    corner = array.corner(cell)
    if array.inner is None:
        return [_shard(array, corner, array.chunk, value, 0, value.length, label)]
    grid = tuple(outer // inner for outer, inner in zip(array.chunk, array.inner, strict=True))
    end = value.length - _INDEX_ENTRY.size * prod(grid) - _CRC_BYTES
    if end < 0:
        raise DamageError("is too short for the index that a chunk ends in", "truncated")
    index = value.read(folder, end, value.length - end)
    if _crc32c(index[:-_CRC_BYTES]) != int.from_bytes(index[-_CRC_BYTES:], "little"):
        raise DamageError(
            "has a chunk whose index fails its CRC: cut short, or changed", "corrupt" if any(index) else "zeroed"
        )
    shards = []
    for number, (start, length) in enumerate(_INDEX_ENTRY.iter_unpack(index[:-_CRC_BYTES])):
        if (start, length) != (_ABSENT, _ABSENT):
            if start + length > end:
                raise DamageError("has a chunk whose index points beyond its end", "truncated")
            steps = zip(corner, unravel(number, grid), array.inner, strict=True)
            place = tuple(at + step * size for at, step, size in steps)
            shards.append(_shard(array, place, array.inner, value, start, length, label))
    return shards


def _shard(
    array: ZarrArray, corner: Shape, stored: Shape, value: StoredValue, start: int, length: int, label: str
) -> Shard:
    """The shard for a range of a value. A chunk at the array's edge is stored at full size, and clipped here."""
    size, sizes = prod(stored) * array.dtype.size, array.clip(corner, stored)
    if not array.zstd and length != size:
        raise DamageError(
            f"has a chunk of {length:,} bytes, not {size:,}", "truncated" if length < size else "extra-bytes"
        )
    if value.held is not None:
        record = Record(value.file, 0, size, None, label, Wrapping(start, length, size, array.zstd, value.held))
    elif array.zstd:
        record = Record(value.file, 0, size, None, label, Wrapping(value.start + start, length, size, zstd=True))
    else:
        record = Record(value.file, value.start + start, size, None, label)
    return Shard(corner, sizes, value.file, record, 0, None if sizes == stored else row_major(stored))


def _crc32c(content: bytes) -> int:
    """The Castagnoli CRC, bit by bit, which will do for an index of 16 bytes per chunk."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc ^= byte
        for _ in range(8):
            crc = (crc >> 1) ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF
