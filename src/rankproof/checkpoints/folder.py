"""Access to a checkpoint's files.

Every read goes through `Folder`, so no name in the metadata can lead outside the checkpoint, and no file can change
unnoticed while it is read.
"""

import errno
import os
import re
import stat
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from rankproof.checkpoints import limits
from rankproof.checkpoints.changes import ChangeDetector
from rankproof.checkpoints.results import DamageError
from rankproof.errors import UsageError
from rankproof.progress import Progress
from rankproof.text import natural_order
from rankproof.units import GIB

ReadAt = Callable[[int, int], bytes]
"""Returns exactly the bytes at (start, length), or raises `DamageError`."""

_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)")
_IGNORED = re.compile(r"\._.*|\..*\.part")
"""What macOS leaves beside each file that it copies to a foreign disk, and the draft of our own output."""
_LONGEST_POINTER = 1024
"""Git LFS keeps its pointer files below this size."""
_LONGEST_PATH = 4096
_LONGEST_READ = GIB
"""Linux returns less than 2 GiB from one call, and macOS refuses to be asked for more."""
_ZEROED_TAIL = 16
"""No pickle or JSON ends in this many zero bytes."""
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def check_name(name: str) -> str:
    """Normalise a file name taken from metadata, and refuse one that leads outside the checkpoint.

    Links that the folder itself holds are followed, as the Hugging Face cache needs.
    """
    if name.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", name):
        raise DamageError(f"names {name[:200]!r}, which lies outside the checkpoint and was not opened", "escape")
    if not 0 < len(name) <= _LONGEST_PATH or re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
        raise DamageError(f"names {name[:200]!r}, which cannot be a file's name")
    return os.path.normpath(name)


def _read_range(descriptor: int, start: int, length: int) -> bytes:
    """Read `length` bytes from `start`, or fewer if the file ends first."""
    parts = []
    while length and (part := os.pread(descriptor, min(length, _LONGEST_READ), start)):
        parts.append(part)
        start, length = start + len(part), length - len(part)
    return b"".join(parts)


class Folder:
    """The folder that holds a checkpoint. All names are relative to it."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self.path, self.progress = path, progress
        self._changes = ChangeDetector(path)

    def names(self, under: str = "") -> list[str]:
        """The entries of a subfolder in natural order, or none if it is absent."""
        names = self._list(under)
        self._changes.note_listing(under, names)
        return sorted(names, key=natural_order)

    def changed_files(self, is_part: Callable[[str], bool]) -> list[str]:
        """The files, among those read and those that `is_part` accepts, that are no longer as they were first seen."""
        return self._changes.changed_files(self._list, is_part)

    def _list(self, under: str) -> list[str]:
        try:
            names = os.listdir(self.path / under)
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise self._unreadable(under, error) from error
        return [name for name in names if not _IGNORED.fullmatch(name)]

    def walk(self, under: str, depth: int) -> Iterator[str]:
        """The files up to `depth` levels below a subfolder. Links to folders are not followed."""
        for name in self.names(under):
            if not self.is_folder(f"{under}/{name}"):
                yield f"{under}/{name}"
            elif depth > 1 and not os.path.islink(self.path / under / name):
                yield from self.walk(f"{under}/{name}", depth - 1)

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(self.path / name)

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def size(self, name: str) -> int:
        """A file's size. Raises `DamageError` if it is missing, not a plain file, or a Git LFS pointer."""
        self._changes.note_read(name)
        try:
            status = os.stat(self.path / name)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise self._unreadable(name, error) from error
            raise DamageError(
                "is a link that leads nowhere" if self.has(name) else "is missing", "missing", name
            ) from None
        if not stat.S_ISREG(status.st_mode):
            raise DamageError("is not a plain file", "missing", name)
        if status.st_size <= _LONGEST_POINTER:
            with self.descriptor(name) as descriptor:
                if _LFS_POINTER.match(os.pread(descriptor, 32, 0)):
                    raise DamageError("is a Git LFS pointer, not the data that it stands for", "lfs-pointer", name)
        return status.st_size

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        """The sizes of those of the named files that exist."""
        sizes = {}
        for name in sorted(names):
            self._changes.note_read(name)
            if os.path.isfile(self.path / name):
                sizes[name] = os.path.getsize(self.path / name)
        return sizes

    @contextmanager
    def descriptor(self, name: str) -> Iterator[int]:
        """Open a file for reading. Any `OSError` in the block becomes a `UsageError` that names the file."""
        self._changes.note_read(name)
        try:
            descriptor = os.open(self.path / name, os.O_RDONLY | os.O_NONBLOCK)
            try:
                yield descriptor
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self._unreadable(name, error) from error

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[ReadAt, int]]:
        """Open a file, and give a function that reads ranges of it, and its size."""
        size = self.size(name)
        with self.descriptor(name) as descriptor:

            def read(start: int, length: int) -> bytes:
                inside = start >= 0 and 0 <= length <= size - start
                content = _read_range(descriptor, start, length) if inside else b""
                if len(content) != length:
                    raise DamageError(f"has {size:,} bytes, but {start + length:,} are needed", "truncated", name)
                return content

            yield read, size

    def read(self, name: str, limit: int, *, growth: int = 0) -> bytes:
        """A whole file of metadata. `growth` is the memory that the caller will need for each of its bytes."""
        with self.open(name) as (read, size):
            if not size:
                raise DamageError("is empty", "truncated", name)
            tail = min(_ZEROED_TAIL, size)
            if not any(read(size - tail, tail)):
                raise DamageError("ends in zeros, as an unfinished write does", "zeroed", name)
            limits.check_size("metadata", size, limit, name)
            if growth:
                limits.check_memory(growth * size, name)
            return read(0, size)

    def _unreadable(self, name: str, error: OSError) -> UsageError:
        return UsageError(f"cannot read {self.path / name}: {error.strerror}")


_MOST_MISSING = 64
"""How many missing files of one series are named."""


def missing_numbers(present: Collection[int], expected: range) -> list[int]:
    """The first few holes in a numbered series. The limit keeps an absurd count in damaged metadata cheap."""
    return list(islice((number for number in expected if number not in present), _MOST_MISSING))
