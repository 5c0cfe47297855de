"""Writing files whole or not at all, and never over an input."""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from rankproof.errors import UsageError


class Draft:
    """A file that takes the place of `path` on `commit`, and is dropped by `close` otherwise.

    It has no name where the system allows that, so that not even a kill leaves anything behind.
    """

    def __init__(self, path: Path, *, follow_link: bool = True) -> None:
        self.path, self._final = path, Path(os.path.realpath(path)) if follow_link else path
        self._name = self._final.with_name(f".{self._final.name[:50]}.{os.urandom(6).hex()}.part")
        self.descriptor, self._named = -1, True
        with suppress(OSError):
            if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
                self.descriptor, self._named = os.open(self._final.parent, os.O_TMPFILE | os.O_RDWR, 0o666), False
        if self._named:
            with self.writing():
                self.descriptor = os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o666)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an `OSError` in the block into a `UsageError` that names the file."""
        try:
            yield
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def write(self, content: memoryview | bytes, at: int) -> None:
        try:
            while (count := os.pwrite(self.descriptor, content, at)) < len(content):
                content, at = content[count:], at + count
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def sync(self) -> None:
        """Wait until the content is on the disk."""
        with self.writing():
            _sync(self.descriptor)

    def commit(self, *, durable: bool = False, to: Path | None = None) -> None:
        """Give the file its name, or the name `to` on the same file system.

        If `durable`, the content is on the disk before it has the name, and the name before this returns.
        """
        final = to or self._final
        if durable:
            self.sync()
        with self.writing():
            if not self._named:
                # Python calls linkat, which can follow the descriptor's link, only when it is given a folder.
                os.link(f"/proc/self/fd/{self.descriptor}", self._name, src_dir_fd=self.descriptor)
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)  # A network file system reports a full disk here.
            self._name.replace(final)
            if durable:
                sync_folder(final.parent)

    def close(self) -> None:
        with suppress(OSError):
            if self.descriptor >= 0:
                os.close(self.descriptor)
        with suppress(OSError):
            self._name.unlink()


def _sync(descriptor: int) -> None:
    """Wait until a file or folder is on the disk, where its file system offers that."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(folder: Path) -> None:
    """Wait until a folder's names are on the disk. That cannot be asked of one that may only be written to."""
    with suppress(PermissionError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)


def cannot_write(path: object, error: OSError) -> UsageError:
    return UsageError(f"cannot write {path}: {error.strerror}")


def check_writable(path: Path) -> None:
    """Raise `UsageError` if `path` cannot be written, so that it is refused before the work and not after it."""
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    if not os.path.isdir(path.parent):
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")
    try:
        if stat.S_ISSOCK(os.stat(path).st_mode):
            raise UsageError(f"cannot write {path}: it is a socket")
    except FileNotFoundError:
        pass
    except OSError as error:
        raise cannot_write(path, error) from error
    if not is_special_file(path):
        # Permissions do not tell of a link into a missing folder, or of a file system that takes no new files.
        Draft(path).close()


def save(path: Path, content: bytes) -> None:
    """Write a file whole or not at all. A pipe or a device is written to, never replaced."""
    if is_special_file(path):
        try:
            with suppress(BrokenPipeError):
                path.write_bytes(content)
        except OSError as error:
            raise cannot_write(path, error) from error
        return
    with closing(Draft(path)) as draft:
        draft.write(content, 0)
        draft.commit()


def is_special_file(path: Path) -> bool:
    """Whether something other than a plain file is there, such as a pipe or a device."""
    return os.path.exists(path) and not os.path.isfile(path)


def is_same_file(one: Path, other: Path) -> bool:
    """Whether two paths lead to one file, through any kind of link, or would once it is made."""
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
