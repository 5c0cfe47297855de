"""Writing files whole or not at all, and never over an input."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rankproof.errors import UsageError


class Draft:
    """A file without a name where the system allows one, so that not even a kill leaves anything behind."""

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
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from error

    def write(self, content: memoryview | bytes, at: int) -> None:
        try:
            while (count := os.pwrite(self.descriptor, content, at)) < len(content):
                content, at = content[count:], at + count
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from error

    def commit(self) -> None:
        with self.writing():
            if not self._named:
                # Python calls linkat, which can follow the descriptor's link, only when it is given a folder.
                os.link(f"/proc/self/fd/{self.descriptor}", self._name, src_dir_fd=self.descriptor)
            descriptor, self.descriptor = self.descriptor, -1
            os.close(descriptor)  # A network file system reports a full disk here.
            self._name.replace(self._final)

    def close(self) -> None:
        with suppress(OSError):
            if self.descriptor >= 0:
                os.close(self.descriptor)
        with suppress(OSError):
            self._name.unlink()


def check_writable(path: Path) -> None:
    """Refuse a bad path before the work, not after it."""
    if path.is_dir():
        raise UsageError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"cannot write {path}: permission denied")


def save(path: Path, content: bytes) -> None:
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or device, such as /dev/stdout, must not be replaced.
            return
        final = path.resolve()
        draft = final.with_name(f".{final.name[:200]}.{os.getpid()}.part")
        try:
            draft.write_bytes(content)
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error


def is_same_file(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return os.path.realpath(one) == os.path.realpath(other)
