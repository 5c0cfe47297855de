"""The only way to a checkpoint's files, so that no name in its metadata leads outside it."""

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rankproof.checkpoints import limits
from rankproof.checkpoints.results import Damage
from rankproof.errors import UsageError
from rankproof.progress import Progress
from rankproof.text import natural_order
from rankproof.units import GIB

ReadAt = Callable[[int, int], bytes]
"""Exactly the bytes at (start, length), or `Damage`."""

_LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)")
_LONGEST_POINTER = 1024
_LONGEST_PATH = 4096
_LONGEST_READ = GIB
"""Linux returns less than 2 GiB from one call, and macOS refuses to be asked for more."""
_ZEROED_TAIL = 16
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def check_name(name: str) -> str:
    """A name from metadata. Links that the folder itself holds are followed, as the Hugging Face cache needs."""
    if name.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", name):
        raise Damage(f"names {name[:200]!r}, which lies outside the checkpoint and was not opened", "escape")
    if not 0 < len(name) <= _LONGEST_PATH or re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
        raise Damage(f"names {name[:200]!r}, which cannot be a file's name")
    return os.path.normpath(name)


def _read_range(descriptor: int, start: int, length: int) -> bytes:
    """Fewer bytes only if the file ends first."""
    parts = []
    while length and (part := os.pread(descriptor, min(length, _LONGEST_READ), start)):
        parts.append(part)
        start, length = start + len(part), length - len(part)
    return b"".join(parts)


@dataclass(frozen=True)
class Folder:
    path: Path
    progress: Progress

    def names(self, under: str = "") -> list[str]:
        try:
            names = os.listdir(self.path / under)
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise self._unreadable(under, error) from error
        # macOS leaves a `._NAME` beside each file that it copies to a foreign disk.
        return sorted((name for name in names if not name.startswith("._")), key=natural_order)

    def walk(self, under: str, depth: int) -> Iterator[str]:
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
        """Of a file that is there and is not a stand-in for one."""
        try:
            status = os.stat(self.path / name)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise self._unreadable(name, error) from error
            raise Damage("is a link that leads nowhere" if self.has(name) else "is missing", "missing", name) from None
        if not stat.S_ISREG(status.st_mode):
            raise Damage("is not a plain file", "missing", name)
        if status.st_size <= _LONGEST_POINTER:
            with self.descriptor(name) as descriptor:
                if _LFS_POINTER.match(os.pread(descriptor, 32, 0)):
                    raise Damage("is a Git LFS pointer, not the data that it stands for", "lfs-pointer", name)
        return status.st_size

    @contextmanager
    def descriptor(self, name: str) -> Iterator[int]:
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
        size = self.size(name)
        with self.descriptor(name) as descriptor:

            def read(start: int, length: int) -> bytes:
                inside = start >= 0 and 0 <= length <= size - start
                content = _read_range(descriptor, start, length) if inside else b""
                if len(content) != length:
                    raise Damage(f"has {size:,} bytes, but {start + length:,} are needed", "truncated", name)
                return content

            yield read, size

    def read(self, name: str, limit: int, *, growth: int = 0) -> bytes:
        """A whole file of metadata. `growth` is the memory that the caller will need for each of its bytes."""
        with self.open(name) as (read, size):
            if not size:
                raise Damage("is empty", "truncated", name)
            tail = min(_ZEROED_TAIL, size)
            if not any(read(size - tail, tail)):
                raise Damage("ends in zeros, as an unfinished write does", "zeroed", name)
            limits.check_size("metadata", size, limit, name)
            if growth:
                limits.check_memory(growth * size, name)
            return read(0, size)

    def _unreadable(self, name: str, error: OSError) -> UsageError:
        return UsageError(f"cannot read {self.path / name}: {error.strerror}")
