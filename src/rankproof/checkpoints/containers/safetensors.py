"""A safetensors header, checked against the file. The library hides where values lie, and repeated names."""

from dataclasses import dataclass
from math import prod
from typing import NoReturn

from rankproof.checkpoints import limits
from rankproof.checkpoints.containers import values
from rankproof.checkpoints.description import Record, Shape, Shard, Tensor
from rankproof.checkpoints.dtypes import BY_CODE, PACKED_BITS, DType
from rankproof.checkpoints.folder import Folder, ReadAt
from rankproof.checkpoints.results import BeyondLimit, DamageError, finding
from rankproof.model.audit import ShardFinding
from rankproof.text import some

SHARDING_KEY = "DCP_SHARDING_INFO"
_HEADER_TAIL = 64


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """One entry of a header."""

    name: str
    dtype: DType
    shape: Shape
    record: Record

    def at(self, offsets: Shape) -> Shard:
        """This entry as the shard at `offsets` of a larger tensor."""
        return Shard(offsets, self.shape, self.record.file, self.record)

    def whole(self) -> Tensor:
        """This entry as a tensor of one shard."""
        if self.dtype.is_packed:
            shard = Shard((0,), (self.record.length,), self.record.file, self.record)
            return Tensor(self.name, self.dtype, self.shape, (shard,), flat=self.record.length)
        return Tensor(self.name, self.dtype, self.shape, (self.at((0,) * len(self.shape)),))


@dataclass(frozen=True)
class Header:
    """A file's entries, and its free-form metadata."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str]
    findings: tuple[ShardFinding, ...]
    """Where the header and the file's bytes do not match one to one. The values are then not worth reading."""

    def saved_offsets(self) -> dict[str, Shape]:
        """Where DCP says that each of the file's tensors belongs."""
        places = values.parse_json(values.take(self.metadata, SHARDING_KEY, str), SHARDING_KEY)
        if odd := sorted(places.keys() ^ self.tensors.keys()):
            raise DamageError(f"has {some(odd)} in only one of its header and its {SHARDING_KEY}")
        offsets = {name: values.point(values.take(places[name], "saved_offsets", list), "offset") for name in places}
        for name, stored in self.tensors.items():
            if len(offsets[name]) != len(stored.shape) or stored.dtype.is_packed:
                raise DamageError(f"has offsets for {name} that do not fit its shape and dtype")
        return offsets


def read_header(folder: Folder, file: str, start: int = 0) -> Header:
    """Read the header at byte `start`, and check that its entries tile the rest of the file."""
    with folder.open(file) as (read, size):
        length = int.from_bytes(read(start, 8), "little")
        if not length:
            raise DamageError("has zeros in place of its header, as after an unfinished write", "zeroed")
        if length > limits.HEADER_BYTES:
            _refuse_long_header(read, start + 8, length, size)
        text = read(start + 8, length)
    if bytes(8) in text:
        raise DamageError("has a run of zeros in its header, as after an unfinished write", "zeroed")
    entries = values.parse_json(text, "JSON in its header")
    metadata = values.expect(entries.pop("__metadata__", None) or {}, dict, "__metadata__")
    for value in metadata.values():
        values.expect(value, str, "__metadata__")
    base = start + 8 + length
    tensors = {name: _stored(name, entry, file, base) for name, entry in entries.items()}
    return Header(tensors, metadata, check_tiling(list(tensors.values()), file, base, size))


def _refuse_long_header(read: ReadAt, start: int, length: int, size: int) -> NoReturn:
    """Tell a damaged header length from a true one that is beyond the limit.

    A damaged length points beyond the file or into its values. A true one points at the end of some JSON.
    """
    if start + length > size:
        raise DamageError(f"claims a header of {length:,} bytes, but has only {size:,} in all")
    tail = read(start + length - _HEADER_TAIL, _HEADER_TAIL).rstrip()
    if tail and (not tail.endswith(b"}") or min(b"".join(tail.split())) < ord(" ")):
        raise DamageError(f"claims a header of {length:,} bytes, but no header ends there")
    raise BeyondLimit(f"has a header of {length:,} bytes, above safetensors' own limit of {limits.HEADER_BYTES:,}")


def _stored(name: str, entry: object, file: str, base: int) -> StoredTensor:
    try:
        code = values.take(entry, "dtype", str)
        shape = values.shape(values.take(entry, "shape", list))
        span = [values.whole(number, "data offset") for number in values.take(entry, "data_offsets", list)]
        if code not in BY_CODE:
            raise DamageError(f"names the unknown dtype {code[:50]!r}")
        if len(span) != 2 or 8 * (span[1] - span[0]) != prod(shape) * PACKED_BITS.get(code, 8 * BY_CODE[code].size):
            raise DamageError(f"has data offsets that do not fit {code} {list(shape)}")
    except DamageError as damage:
        raise DamageError(f"{damage.what} for {name}") from None
    return StoredTensor(name, BY_CODE[code], shape, Record(file, base + span[0], span[1] - span[0], label=name))


def check_tiling(
    tensors: list[StoredTensor], file: str, reached: int, size: int, alignment: int = 1
) -> tuple[ShardFinding, ...]:
    """Findings for bytes from `reached` to `size` that no entry claims, or two do, and for entries cut off.

    Each entry starts at the next multiple of `alignment`, and the file may be padded to one.
    """
    found, previous = [], ""
    tensors.sort(key=lambda stored: (stored.record.start, stored.record.length))
    for stored in tensors:
        start, name = stored.record.start, stored.name
        reached += -reached % alignment
        if start > reached:
            summary = f"no tensor in the header of {file} claims bytes {reached:,}..{start - 1:,}, before {name}"
            found.append(finding("gap", summary, file=file, tensor=name))
        elif start < reached:
            summary = f"{previous} and {name} both claim the bytes from {start:,} of {file}"
            found.append(finding("overlap", summary, file=file, tensor=name, box=_box(stored)))
        reached, previous = max(reached, start + stored.record.length), name
    if reached > size:
        cut = [stored for stored in tensors if stored.record.start + stored.record.length > size]
        summary = f"{file} has {size:,} bytes, but its header needs {reached:,}"
        lost = f"cut off: {some([stored.name for stored in cut])}"
        found.append(finding("truncated", summary, lost, file=file, tensor=cut[0].name, box=_box(cut[0])))
    elif reached + -reached % alignment < size:
        summary = f"{file} has {size:,} bytes, but its header accounts for only {reached:,}"
        found.append(finding("extra-bytes", summary, file=file))
    return tuple(found)


def _box(stored: StoredTensor) -> str:
    return stored.at((0,) * len(stored.shape)).box
