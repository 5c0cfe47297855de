"""The layout of `torch.save` before 1.6: five pickles, and then each storage after its length. It has no checksum."""

from typing import Any, TypeGuard

from rankproof.checkpoints.containers import pickles, values
from rankproof.checkpoints.containers.pickles import Pickle
from rankproof.checkpoints.containers.zips import Archive, ZipEntry
from rankproof.checkpoints.dtypes import storage_dtype
from rankproof.checkpoints.folder import ReadAt
from rankproof.checkpoints.results import DamageError, Unsupported

_MAGIC = bytes.fromhex("6cfc9c46f9206aa85019")
MAGIC_WITHIN = 32
_LENGTH_BYTES = 8


def has_magic(start: bytes) -> bool:
    return start.startswith(b"\x80") and _MAGIC in start[:MAGIC_WITHIN]


def read_archive(read: ReadAt, size: int) -> Archive:
    """Describe the file as the zip that later releases would have written."""
    at = 0

    def next_pickle() -> Pickle:
        nonlocal at
        base = at
        pickle = pickles.read_pickle(lambda start, length: read(base + start, length), size - base, is_followed=True)
        at += pickle.length
        return pickle

    _magic, _version, system = next_pickle(), next_pickle(), next_pickle()
    facts = values.expect(system.value, dict, "system information")
    if any(pickles.as_text(key) == "little_endian" and not flag for key, flag in facts.items()):
        raise Unsupported("it was saved on a big-endian machine, which rankproof cannot read")
    start, main = at, next_pickle()
    content, widths, entries = read(start, main.length), _element_sizes(main), {}
    for key in map(pickles.as_text, values.sequence(next_pickle().value, "list of storages")):
        if key not in widths:
            raise DamageError("lists a storage that its pickle does not use")
        length = int.from_bytes(read(at, _LENGTH_BYTES), "little") * widths[key]
        entries[f"data/{key}"] = ZipEntry(at + _LENGTH_BYTES, length, None)
        at += _LENGTH_BYTES + length
        if at > size:
            raise DamageError(f"has {size:,} bytes, but at least {at:,} are needed", "truncated")
    if at < size:
        raise DamageError(f"has {size:,} bytes, but its storages account for only {at:,}", "extra-bytes")
    return Archive("", content, entries)


def is_storage_id(reference: object) -> TypeGuard[tuple[Any, ...]]:
    """Whether a persistent id has the five fields of a storage's: a tag, its type, key, device and length."""
    return type(reference) is tuple and len(reference) >= 5


def _element_sizes(pickle: Pickle) -> dict[str | None, int]:
    """The bytes of an element in each storage. Its other persistent ids hold the source of modules' classes."""
    widths: dict[str | None, int] = {}
    for reference in pickle.references:
        if is_storage_id(reference) and pickles.as_text(reference[0]) == "storage":
            kind = values.expect(reference[1], pickles.Global, "storage").name
            if (dtype := storage_dtype(kind)) is None or (key := pickles.as_text(reference[2])) is None:
                raise DamageError(f"has a storage of the unknown type {kind[:50]!r}, or without a key")
            widths[key] = dtype.size
    return widths
