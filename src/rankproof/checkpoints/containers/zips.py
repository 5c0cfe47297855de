"""The zip that `torch.save` writes, with every byte of its framing accounted for.

`zipfile` trusts the framing, cannot be told where a zip ends in a run of them, and reads a value to find its place.
"""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from rankproof.checkpoints import limits
from rankproof.checkpoints.folder import ReadAt
from rankproof.checkpoints.results import DamageError, Unsupported
from rankproof.model.audit import ShardKind

MAGIC, END_MAGIC = b"PK\3\4", b"PK\5\6"
_LOCAL = struct.Struct("<4s10s3L2H")
_CENTRAL = struct.Struct("<4s2s10s3L3H8sL")
_END = struct.Struct("<4s4H2LH")
_END64 = struct.Struct("<4sQ4s2L4Q")
_LOCATOR = struct.Struct("<4sLQL")
_TRAILERS = {16: struct.Struct("<4s3L"), 24: struct.Struct("<4sL2Q")}
_WIDE = 0xFFFFFFFF
"""Stands for a number that is given in the zip64 extra field."""
_HAS_TRAILER = 8
_LONGEST_EXTRA = 0xFFFF
_ZIP64_VERSIONS = (b"\x1e\3-\0", b"-\0-\0", b"-\3-\0")
"""The accepted pairs of "made by" and "needed" versions in a zip64 end record."""
_SMALL = 4096
"""Entries below this size that are not tensors are read and checked along with the framing."""


class ZipEntry(NamedTuple):
    """Where an entry's content lies. The CRC is None if the writer turned them off."""

    start: int
    length: int
    crc: int | None


@dataclass(frozen=True, slots=True)
class Archive:
    """A torch zip: its pickle, and where its other entries lie."""

    folder: str
    """The folder that holds all entries, which torch names after the file that it was told to write."""
    pickle: bytes
    entries: dict[str, ZipEntry]
    """The entries whose content has not been read and checked here."""


class _DirectoryEntry(NamedTuple):
    """What the central directory says of an entry. `at` is the place of its local header."""

    at: int
    name: bytes
    method: bytes
    """The version, flags, method and time, which the local header repeats."""
    crc: int
    stored: int
    length: int


def read_archive(read: ReadAt, base: int, length: int) -> Archive:
    """Read and check the framing of the zip that takes exactly `length` bytes from `base`."""
    listed, end = _read_directory(read, base, length)
    has_crcs = any(entry.crc for entry in listed)
    folder = listed[0].name.partition(b"/")[0] + b"/"
    pickle, entries = None, {}
    if listed[0].at:
        raise _garbled(read, base, "first entry")
    if listed[-1].at > end:
        raise DamageError(f"has a zip directory that places an entry beyond byte {base + end:,}", "corrupt")
    for entry, stop in zip(listed, [*(entry.at for entry in listed[1:]), end], strict=True):
        name = entry.name.removeprefix(folder).decode(errors="replace")
        wanted = name == "data.pkl" or (entry.length < _SMALL and not name.startswith("data/"))
        start, content = _read_entry(read, base, entry, stop, wanted)
        if content is None:
            entries[name] = ZipEntry(start, entry.length, entry.crc if has_crcs else None)
        elif has_crcs and crc32(content) != entry.crc:
            raise DamageError(f"fails the CRC of its entry {name} at byte {start:,}", _kind(content))
        elif name == "data.pkl":
            pickle = content
        elif name == "byteorder" and content != b"little":
            if content == b"big":
                raise Unsupported("it was saved on a big-endian machine, which rankproof cannot read")
            raise _garbled(read, start, "byte order")
    if pickle is None:
        raise DamageError("holds a zip without data.pkl", "corrupt")
    return Archive(folder[:-1].decode(errors="replace"), pickle, entries)


def _read_directory(read: ReadAt, base: int, length: int) -> tuple[list[_DirectoryEntry], int]:
    """The directory's entries in the order of the file, and the place where the directory starts."""
    longest = _END64.size + _LOCATOR.size + _END.size
    if length < longest:
        raise DamageError(f"has only {length} bytes where a zip should be", "truncated")
    tail = read(base + length - longest, longest)
    magic, disk, first_disk, here, count, size, start, comment = _END.unpack_from(tail, longest - _END.size)
    if magic != END_MAGIC and any(tail[-_END.size :]) and read(base, 4) == MAGIC:
        raise DamageError(f"holds a zip that does not end at byte {base + length:,}, where it should", "truncated")
    stop = length - _END.size
    sound = magic == END_MAGIC and not (disk or first_disk or comment) and here == count
    if tail.startswith(b"PK\6\6"):
        stop = length - longest
        short = (count, size, start)
        _, rest, versions, disk, first_disk, here, count, size, start = _END64.unpack_from(tail)
        sound &= (rest, disk, first_disk, here) == (44, 0, 0, count) and versions in _ZIP64_VERSIONS
        sound &= _LOCATOR.unpack_from(tail, _END64.size) == (b"PK\6\7", 0, stop, 1)
        sound &= short[0] in (count, 0xFFFF) and short[1] in (size, _WIDE) and short[2] in (start, _WIDE)
    if not sound or start + size != stop or not count:
        raise _garbled(read, base + length - longest, "end record", longest)
    limits.check_size("zip directory", size, limits.PICKLE_BYTES)
    directory = read(base + start, size)
    listed, origins, at = [], set(), 0
    while at + _CENTRAL.size <= size:
        magic, maker, method, crc, stored, plain, named, extra, comment, traits, place = _CENTRAL.unpack_from(
            directory, at
        )
        if magic != b"PK\1\2":
            break
        at += _CENTRAL.size + named
        name = directory[at - named : at]
        if _WIDE in (plain, stored, place):
            wide = (int.from_bytes(directory[i : i + 8], "little") for i in range(at + 4, at + 28, 8))
            plain, stored, place = (next(wide) if number == _WIDE else number for number in (plain, stored, place))
        origins.add((maker, traits))
        listed.append(_DirectoryEntry(place, name, method, crc, stored, plain))
        at += extra + comment
    # Torch leaves the attributes of all entries at zero, so one that differs has been changed.
    if at != size or len(listed) != count or (len(origins) > 1 and (bytes(2), bytes(8)) in origins):
        raise _garbled(read, base + start + min(at, size), "directory")
    return sorted(listed), start


def _read_entry(read: ReadAt, base: int, entry: _DirectoryEntry, stop: int, wanted: bool) -> tuple[int, bytes | None]:
    """Check that an entry's header and trailer match the directory, and that it ends at `stop`.

    Returns where its content starts, and that content if it is `wanted`.
    """
    at, room = base + entry.at, stop - entry.at - entry.stored
    fixed = _LOCAL.size + len(entry.name)
    if not fixed <= room <= fixed + _LONGEST_EXTRA + max(_TRAILERS):
        raise DamageError(f"has a zip directory that does not match the entries near byte {base + stop:,}", "corrupt")
    if wanted:
        limits.check_size("pickle", entry.stored, limits.PICKLE_BYTES)
    trailed = entry.method[2] & _HAS_TRAILER
    if wanted:
        head = read(at, room + entry.stored)
    elif trailed:
        head = read(at, max(fixed, room - min(_TRAILERS)))
    else:
        head = read(at, room)
    magic, method, crc, stored, plain, named, extra = _LOCAL.unpack_from(head)
    start = fixed + extra
    sound = (magic, method, named) == (MAGIC, entry.method, len(entry.name)) and head[_LOCAL.size : fixed] == entry.name
    if not sound or not _is_padding(head[fixed:start], extra):
        raise _garbled(read, at, "entry header", len(head))
    if method[4:6] != b"\0\0":
        raise Unsupported("it is a compressed zip, as TorchScript writes and torch.save never does")
    if not trailed:
        sound = room == start and crc == entry.crc and {stored, plain} <= {entry.length, _WIDE}
    elif sound := room - start in _TRAILERS:
        trailer = head[start + entry.stored :] if wanted else read(at + start + entry.stored, room - start)
        sound = _TRAILERS[room - start].unpack(trailer) == (b"PK\7\x08", entry.crc, entry.length, entry.length)
        sound &= not crc and {stored, plain} <= {0, _WIDE}
    if not sound or entry.stored != entry.length:
        raise _garbled(read, at + min(start, room) + entry.stored, "entry trailer", min(16, max(room - start, 0)))
    return at + start, head[start : start + entry.length] if wanted else None


def _is_padding(extra: bytes, length: int) -> bool:
    """Whether an entry's extra fields are well formed.

    Torch aligns each value with an extra field full of the letter Z. Other tools add fields of their own.
    """
    if len(extra) != length:
        return False
    at = 0
    while at + 4 <= length:
        stop = at + 4 + int.from_bytes(extra[at + 2 : at + 4], "little")
        tag, body = extra[at : at + 2], extra[at + 4 : stop]
        if bool(body.strip(b"Z")) == (tag == b"FB"):
            return False
        at = stop
    return at == length


def _kind(content: bytes) -> ShardKind:
    return "zeroed" if content and (bytes(32) in content or not any(content)) else "corrupt"


def _garbled(read: ReadAt, at: int, part: str, length: int = 4) -> DamageError:
    """The error for a damaged part of the framing, which tells zeros from other damage."""
    if _kind(read(at, length)) == "zeroed":
        return DamageError(
            f"has zeros in place of a zip's {part} near byte {at:,}, as after an unfinished write", "zeroed"
        )
    return DamageError(f"has a garbled zip {part} near byte {at:,}", "corrupt")
