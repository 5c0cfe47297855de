"""The header of a GGUF file, checked against the file. The layout and the types' sizes are ggml's."""

import struct
from dataclasses import dataclass
from math import prod

from rankproof.checkpoints import limits
from rankproof.checkpoints.containers import values
from rankproof.checkpoints.containers.safetensors import StoredTensor, check_tiling
from rankproof.checkpoints.description import Record
from rankproof.checkpoints.dtypes import BY_NAME, DType
from rankproof.checkpoints.folder import Folder, ReadAt
from rankproof.checkpoints.results import DamageError, Unsupported
from rankproof.model.audit import ShardFinding
from rankproof.units import MIB

MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_NEWEST_PLAUSIBLE = 64
"""A version or a tensor type up to this may be a later ggml's. A larger one is damage."""
_ALIGNMENT = 32
_DIMENSIONS = 4
_NUMBERS = {
    number: struct.Struct(f"<{code}")
    for number, code in {
        0: "B",
        1: "b",
        2: "H",
        3: "h",
        4: "I",
        5: "i",
        6: "f",
        7: "?",
        10: "Q",
        11: "q",
        12: "d",
    }.items()
}
_UINT32, _STRING, _ARRAY, _UINT64 = 4, 8, 9, 10
_PLAIN = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64", 30: "bfloat16",
}  # fmt: skip
_QUANTIZED = {
    2: ("Q4_0", 32, 18), 3: ("Q4_1", 32, 20), 6: ("Q5_0", 32, 22), 7: ("Q5_1", 32, 24), 8: ("Q8_0", 32, 34),
    10: ("Q2_K", 256, 84), 11: ("Q3_K", 256, 110), 12: ("Q4_K", 256, 144), 13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210), 15: ("Q8_K", 256, 292), 16: ("IQ2_XXS", 256, 66), 17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98), 19: ("IQ1_S", 256, 50), 20: ("IQ4_NL", 32, 18), 21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82), 23: ("IQ4_XS", 256, 136), 29: ("IQ1_M", 256, 56), 34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66), 39: ("MXFP4", 32, 17), 40: ("NVFP4", 64, 36), 41: ("Q1_0", 128, 18),
}  # fmt: skip
"""By ggml's number: the name, and the elements and bytes of a block."""


@dataclass(frozen=True)
class GgufHeader:
    """A file's tensors, and its keys. Arrays, such as the vocabulary, are only walked through, and stand as None."""

    tensors: list[StoredTensor]
    keys: dict[str, object]
    findings: tuple[ShardFinding, ...]
    """Where the header and the file's bytes do not match one to one."""


class _Cursor:
    """Reads the header's many small values in order, a window at a time."""

    def __init__(self, read: ReadAt, size: int) -> None:
        self._read, self._size = read, size
        self._window, self._base = b"", 0
        self.at = 0

    def skip(self, length: int) -> None:
        self.at += length
        if self.at > self._size:
            raise DamageError(f"has {self._size:,} bytes, but its header runs on to {self.at:,}", "truncated")
        limits.check_size("header", self.at, limits.JSON_BYTES)

    def take(self, length: int) -> bytes:
        start = self.at
        self.skip(length)
        if self.at > self._base + len(self._window):
            self._window, self._base = self._read(start, min(max(length, MIB), self._size - start)), start
        return self._window[start - self._base : self.at - self._base]

    def number(self, kind: int) -> int:
        number: int = _NUMBERS[kind].unpack(self.take(_NUMBERS[kind].size))[0]
        return number

    def count(self) -> int:
        """A number of things that follow, each of at least a byte."""
        if (count := self.number(_UINT64)) > self._size:
            raise DamageError(f"has {self._size:,} bytes, but its header counts {count:,} of something", "truncated")
        return count

    def name(self) -> str:
        try:
            return self.take(self.count()).decode()
        except UnicodeDecodeError:
            raise DamageError(f"has a garbled name before byte {self.at:,}") from None

    def value(self) -> object:
        kind = self.number(_UINT32)
        if kind in _NUMBERS:
            return self.number(kind)
        if kind == _STRING:
            return self.take(self.count()).decode(errors="replace")
        kind = self.number(_UINT32) if kind == _ARRAY else -1
        if kind in _NUMBERS:
            self.skip(self.count() * _NUMBERS[kind].size)
        elif kind == _STRING:
            for _ in range(self.count()):
                self.skip(self.count())
        else:  # llama.cpp reads no array of arrays either.
            raise DamageError(f"has a value of no known type before byte {self.at:,}")
        return None


def read_header(folder: Folder, file: str) -> GgufHeader:
    with folder.open(file) as (read, size):
        cursor = _Cursor(read, size)
        _check_start(cursor.take(len(MAGIC)), cursor.take(_NUMBERS[_UINT32].size))
        tensor_count, key_count = cursor.count(), cursor.count()
        keys: dict[str, object] = {}
        for _ in range(key_count):
            if (key := cursor.name()) in keys or not key:
                raise DamageError(f"has a key that is empty or repeated before byte {cursor.at:,}")
            keys[key] = cursor.value()
        entries = {}
        for _ in range(tensor_count):
            if (name := cursor.name()) in entries:
                raise DamageError(f"lists {name[:200]} twice", "duplicate")
            if (dimensions := cursor.number(_UINT32)) > _DIMENSIONS:
                raise DamageError(f"gives {name[:200]} more than {_DIMENSIONS} dimensions")
            shape = values.shape([cursor.number(_UINT64) for _ in range(dimensions)][::-1])
            entries[name] = (shape, cursor.number(_UINT32), cursor.number(_UINT64))
    alignment = values.whole(keys.get("general.alignment", _ALIGNMENT), "general.alignment")
    if alignment.bit_count() != 1:
        raise DamageError("has no valid general.alignment")
    base = cursor.at + -cursor.at % alignment
    tensors = [_stored(file, name, shape, kind, base + offset) for name, (shape, kind, offset) in entries.items()]
    return GgufHeader(tensors, keys, check_tiling(tensors, file, cursor.at, size, alignment))


def _check_start(magic: bytes, version: bytes) -> None:
    if magic != MAGIC:
        if any(magic):
            raise DamageError("does not start as a GGUF file does", "corrupt")
        raise DamageError("has zeros in place of its header, as after an unfinished write", "zeroed")
    number = int.from_bytes(version, "little")
    if int.from_bytes(version, "big") in _VERSIONS:
        raise Unsupported("it is big-endian GGUF, which rankproof cannot read")
    if not 0 < number <= _NEWEST_PLAUSIBLE:
        raise DamageError("has no valid GGUF version")
    if number not in _VERSIONS:
        raise Unsupported(f"it is GGUF of version {number}, and rankproof reads 2 and 3")


def _stored(file: str, name: str, shape: tuple[int, ...], kind: int, start: int) -> StoredTensor:
    if kind in _PLAIN:
        dtype = BY_NAME[_PLAIN[kind]]
        length = prod(shape) * dtype.size
    elif kind in _QUANTIZED:
        type_name, elements, block_bytes = _QUANTIZED[kind]
        if not shape or shape[-1] % elements:
            raise DamageError(f"gives {name} rows that are no whole blocks of {type_name}")
        dtype, length = DType(type_name, 1, is_packed=True), prod(shape) // elements * block_bytes
    elif kind <= _NEWEST_PLAUSIBLE:
        raise Unsupported(f"{name} has the ggml type {kind}, which rankproof does not know")
    else:
        raise DamageError(f"gives {name} no valid type")
    return StoredTensor(name, dtype, shape, Record(file, start, length, label=name))
