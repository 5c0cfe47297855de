"""Files on a mounted file system."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankproof.checkpoints.storage.store import FileStatus
from rankproof.units import GIB

_LONGEST_READ = GIB
"""Linux returns less than 2 GiB from one call, and macOS refuses to be asked for more."""
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class LocalFile:
    """An `OpenFile` on a descriptor."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.size = os.fstat(descriptor).st_size

    def read(self, start: int, length: int) -> bytes:
        parts = []
        while length and (part := os.pread(self._descriptor, min(length, _LONGEST_READ), start)):
            parts.append(part)
            start, length = start + len(part), length - len(part)
        return b"".join(parts)

    def read_into(self, buffer: memoryview, start: int) -> int:
        return os.preadv(self._descriptor, [buffer[:_LONGEST_READ]], start)


class LocalStore:
    """A `Store` on a path."""

    is_remote = False

    def __init__(self, root: Path) -> None:
        self._root = root

    def names(self, under: str) -> list[str]:
        try:
            return os.listdir(self._path(under))
        except OSError as error:
            if error.errno in _ABSENT:
                return []
            raise

    def status(self, name: str) -> FileStatus | None:
        try:
            found = os.stat(self._path(name))
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise
        # Copying tools put the modification time back, but nothing can put back the time of the last status change.
        version = (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        is_file, is_folder = stat.S_ISREG(found.st_mode), stat.S_ISDIR(found.st_mode)
        return FileStatus(is_file, is_folder, found.st_size, version, found.st_mtime)

    def link_target(self, name: str) -> str | None:
        return os.readlink(self._path(name)) if os.path.islink(self._path(name)) else None

    def resolve(self) -> Path:
        return Path(os.path.realpath(self._root))

    @contextmanager
    def open(self, name: str, upto: int = 0) -> Iterator[LocalFile]:
        descriptor = os.open(self._path(name), os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield LocalFile(descriptor)
        finally:
            os.close(descriptor)

    def at(self, name: str) -> "LocalStore":
        return LocalStore(self._root / name)

    def refresh(self) -> None:
        """Nothing is remembered."""

    def _path(self, name: str) -> str:
        return os.path.join(self._root, name) if name else os.fspath(self._root)
