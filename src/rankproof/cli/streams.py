"""Standard output and error that never raise, and the files or streams that output flags name."""

import fcntl
import io
import os
import re
import select
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rankproof.errors import UsageError
from rankproof.files import cannot_write, check_writable, is_same_file, is_special_file

STDIN, STDOUT, STDERR = 0, 1, 2

_STREAM_NAMES = {"/dev/stdin": STDIN, "/dev/stdout": STDOUT, "/dev/stderr": STDERR}
_DESCRIPTOR_NAME = re.compile(r"/(?:dev|proc/self)/fd/([0-9]{1,9})")
# Linux's own limit.
_MOST_LINKS = 40


def write_all(descriptor: int, content: bytes) -> None:
    """Write everything, and wait where the reader has made the descriptor non-blocking."""
    rest = memoryview(content)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


class _TolerantFile(io.FileIO):
    """Drops what cannot be written."""

    def write(self, content: Any, /) -> int:
        data = bytes(content)
        with suppress(OSError):
            write_all(self.fileno(), data)
        return len(data)


@contextmanager
def tolerant_streams() -> Iterator[None]:
    """Make `sys.stdout` and `sys.stderr` take any text, and lose it if they are closed or full.

    The exit status is the verdict, and what became of the text must not change it. The streams stay so until the
    process exits.
    """
    for descriptor in (STDIN, STDOUT, STDERR):
        try:
            os.fstat(descriptor)
        except OSError:
            # Or the next file to be opened would get this number, and with it all that is printed.
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    if sys.stdout is sys.__stdout__:
        sys.stdout = _tolerant(sys.__stdout__, STDOUT)
    if sys.stderr is sys.__stderr__:
        sys.stderr = _tolerant(sys.__stderr__, STDERR)
    try:
        yield
    finally:
        with suppress(OSError, ValueError):
            sys.stdout.flush()


def _tolerant(stream: io.TextIOWrapper | None, descriptor: int) -> io.TextIOWrapper:
    file = _TolerantFile(descriptor, "w", closefd=False)
    if stream is None:
        return io.TextIOWrapper(file, errors="backslashreplace")
    tolerant = io.TextIOWrapper(
        file,
        encoding=stream.encoding,
        errors="backslashreplace",
        line_buffering=stream.line_buffering,
        write_through=stream.write_through,
    )
    # A script that `grad` runs may look at these.
    file.name, vars(tolerant)["mode"] = stream.name, "w"
    return tolerant


@dataclass(frozen=True)
class Destination:
    """Where an output flag points: a file, which is replaced, or an open stream, which is appended to."""

    flag: str
    name: str
    """As the user gave it."""
    descriptor: int | None = None

    @classmethod
    def of(cls, flag: str, name: str) -> Self:
        return cls(flag, name, _find_descriptor(name))

    def __str__(self) -> str:
        return f"{self.flag} {self.name}"

    @property
    def path(self) -> Path:
        return Path(self.name if self.descriptor is None else f"/dev/fd/{self.descriptor}")

    @property
    def is_file(self) -> bool:
        """Whether it can be written again and again. A stream, pipe or device would get every version."""
        return self.descriptor is None and not is_special_file(self.path)

    @property
    def is_stdout(self) -> bool:
        if self.descriptor in (None, STDERR):
            return False
        return self.descriptor == STDOUT or self.overwrites(Path(f"/dev/fd/{STDOUT}"))

    def overwrites(self, other: Path) -> bool:
        """Whether writing here would change that file. A device such as /dev/null holds nothing to lose."""
        return is_same_file(self.path, other) and not self.path.is_char_device()

    def check(self) -> None:
        """Raise `UsageError` if it cannot be written."""
        if self.descriptor is None:
            if self.name.endswith(os.sep):
                raise UsageError(f"cannot write {self.name}: it names a folder")
            check_writable(self.path)
            return
        try:
            mode = fcntl.fcntl(self.descriptor, fcntl.F_GETFL) & os.O_ACCMODE
        except OSError as error:
            raise cannot_write(self.name, error) from error
        if mode == os.O_RDONLY:
            raise UsageError(f"cannot write {self.name}: it is open for reading only")


def _find_descriptor(name: str) -> int | None:
    """Return the open descriptor that a name stands for, if any.

    Opening /dev/stdout anew would start at the top of a log that the shell appends to. The same goes for that log's
    own name.
    """
    if name == "-":
        return STDOUT
    path = os.path.abspath(name)
    for _ in range(_MOST_LINKS):
        if path in _STREAM_NAMES:
            return _STREAM_NAMES[path]
        if match := _DESCRIPTOR_NAME.fullmatch(path):
            return int(match[1])
        if not os.path.islink(path):
            break
        path = os.path.abspath(os.path.join(os.path.dirname(path), os.readlink(path)))
    for descriptor in (STDOUT, STDERR):
        with suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(name)):
                return descriptor
    return None
