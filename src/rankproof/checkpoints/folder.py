"""Access to a checkpoint's files.

Every read goes through `Folder`, so no name in the metadata can lead outside the checkpoint, and no file can change
unnoticed while it is read.
"""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from rankproof.checkpoints import limits
from rankproof.checkpoints.results import DamageError
from rankproof.checkpoints.storage.changes import ChangeDetector
from rankproof.checkpoints.storage.local import LocalStore
from rankproof.checkpoints.storage.location import Location, Url
from rankproof.checkpoints.storage.remote import RemoteStore
from rankproof.checkpoints.storage.store import FileStatus, OpenFile, Store
from rankproof.errors import UsageError
from rankproof.progress import Progress
from rankproof.text import natural_order

ReadAt = Callable[[int, int], bytes]
"""Returns exactly the bytes at (start, length), or raises `DamageError`."""

LFS_POINTER = re.compile(rb"(\xef\xbb\xbf)?version https://(git-lfs|hawser)")
_IGNORED = re.compile(r"\._.*|\..*\.part")
"""What macOS leaves beside each file that it copies to a foreign disk, and the draft of our own output."""
_LONGEST_POINTER = 1024
"""Git LFS keeps its pointer files below this size."""
_LONGEST_PATH = 4096
_ZEROED_TAIL = 16
"""No pickle or JSON ends in this many zero bytes."""


def check_name(name: str) -> str:
    """Normalise a file name taken from metadata, and refuse one that leads outside the checkpoint.

    Links that the folder itself holds are followed, as the Hugging Face cache needs.
    """
    if name.startswith(("/", "\\")) or ".." in re.split(r"[/\\]", name):
        raise DamageError(f"names {name[:200]!r}, which lies outside the checkpoint and was not opened", "escape")
    if not 0 < len(name) <= _LONGEST_PATH or re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
        raise DamageError(f"names {name[:200]!r}, which cannot be a file's name")
    return os.path.normpath(name)


class Folder:
    """The folder that holds a checkpoint, on disk or in object storage. All names are relative to it.

    Whatever cannot be read raises a `UsageError` that names the file.
    """

    def __init__(self, location: Location, progress: Progress, store: Store | None = None) -> None:
        self.location, self.progress = location, progress
        self.store: Store = store or (RemoteStore(location) if isinstance(location, Url) else LocalStore(location))
        self._changes = ChangeDetector(self.store)
        self._hidden: Collection[str] = ()

    @property
    def path(self) -> Path:
        """The location, for work that only a local folder allows."""
        if isinstance(self.location, Url):
            raise UsageError(f"{self.location} is a URL, where a local folder is needed")
        return self.location

    def at(self, name: str) -> "Folder":
        """A subfolder, whose changes are watched by themselves."""
        return Folder(self.location / name, self.progress, self.store.at(name))

    def without(self, names: Collection[str]) -> "Folder":
        """This folder as if it lacked some entries, which are audited by themselves."""
        folder = Folder(self.location, self.progress, self.store)
        folder._hidden = names
        return folder

    def above(self) -> tuple["Folder", str]:
        """The folder that holds this one, and this one's name in it."""
        location = self.store.resolve() if self.location.name in ("", "..") else self.location
        store = self.store.at("..") if self.store.is_remote else None
        return Folder(location.parent, self.progress, store), location.name

    def names(self, under: str = "") -> list[str]:
        """The entries of a subfolder in natural order, or none if it is absent."""
        names = self._list(under)
        with self._accessing(under):
            self._changes.note_listing(under, names)
        return sorted((name for name in names if under or name not in self._hidden), key=natural_order)

    def changed_files(self, is_part: Callable[[str], bool]) -> list[str]:
        """The files, among those read and those that `is_part` accepts, that are no longer as they were first seen."""
        with self._accessing(""):
            return self._changes.changed_files(self._list, is_part)

    def _list(self, under: str) -> list[str]:
        with self._accessing(under):
            return [name for name in self.store.names(under) if not _IGNORED.fullmatch(name)]

    def walk(self, under: str, depth: int) -> Iterator[str]:
        """The files up to `depth` levels below a subfolder. Links to folders are not followed."""
        for name in self.names(under):
            if not self.is_folder(f"{under}/{name}"):
                yield f"{under}/{name}"
            elif depth > 1 and self.store.link_target(f"{under}/{name}") is None:
                yield from self.walk(f"{under}/{name}", depth - 1)

    def status(self, name: str) -> FileStatus | None:
        """None if nothing is there, or if the way to it on disk is barred."""
        with self._accessing(name), suppress(PermissionError):
            return self.store.status(name)
        return None

    def is_folder(self, name: str) -> bool:
        return (status := self.status(name)) is not None and status.is_folder

    def is_file(self, name: str) -> bool:
        return (status := self.status(name)) is not None and status.is_file

    def has(self, name: str) -> bool:
        """Whether anything has this name, even a link that leads nowhere."""
        return self.status(name) is not None or self.store.link_target(name) is not None

    def size(self, name: str) -> int:
        """A file's size. Raises `DamageError` if it is missing, not a plain file, or a Git LFS pointer."""
        with self._accessing(name):
            self._changes.note_read(name)
            status = self.store.status(name)
        if status is None:
            raise DamageError("is a link that leads nowhere" if self.has(name) else "is missing", "missing", name)
        if not status.is_file:
            raise DamageError("is not a plain file", "missing", name)
        if status.size <= _LONGEST_POINTER:
            with self.stream(name) as file:
                if LFS_POINTER.match(file.read(0, 32)):
                    raise DamageError("is a Git LFS pointer, not the data that it stands for", "lfs-pointer", name)
        return status.size

    def peek(self, name: str, length: int, *, from_end: bool = False) -> bytes:
        """Up to `length` bytes of a file that may be no part of the checkpoint, and so may change while that is read.

        What cannot be read gives none.
        """
        if not self.is_file(name):
            return b""
        with self._accessing(name), suppress(PermissionError, FileNotFoundError), self.store.open(name) as file:
            return file.read(max(file.size - length, 0) if from_end else 0, length)
        return b""

    def sizes(self, names: Iterable[str]) -> dict[str, int]:
        """The sizes of those of the named files that exist."""
        sizes = {}
        for name in sorted(names):
            with self._accessing(name):
                self._changes.note_read(name)
            if (status := self.status(name)) and status.is_file:
                sizes[name] = status.size
        return sizes

    @contextmanager
    def stream(self, name: str, upto: int = 0) -> Iterator[OpenFile]:
        """Open a file for its values, as `BlockReader` needs it. Any `OSError` in the block is blamed on the file.

        `upto` is the byte to which the caller will read on in order. Object storage then needs the fewest requests.
        """
        with self._accessing(name):
            self._changes.note_read(name)
            with self.store.open(name, upto) as file:
                yield file

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[ReadAt, int]]:
        """Open a file, and give a function that reads ranges of it, and its size."""
        size = self.size(name)
        with self.stream(name) as file:

            def read(start: int, length: int) -> bytes:
                inside = start >= 0 and 0 <= length <= size - start
                content = file.read(start, length) if inside else b""
                if len(content) != length:
                    raise DamageError(f"has {size:,} bytes, but {start + length:,} are needed", "truncated", name)
                return content

            yield read, size

    @contextmanager
    def open_metadata(self, name: str, limit: int) -> Iterator[tuple[ReadAt, int]]:
        """Open a pickle or JSON of at most `limit` bytes. Damage that shows cheaply is told before the limit."""
        with self.open(name) as (read, size):
            if not size:
                raise DamageError("is empty", "truncated", name)
            tail = min(_ZEROED_TAIL, size)
            if not any(read(size - tail, tail)):
                raise DamageError("ends in zeros, as an unfinished write does", "zeroed", name)
            limits.check_size("metadata", size, limit, name)
            yield read, size

    def read(self, name: str, limit: int) -> bytes:
        """A whole file of metadata."""
        with self.open_metadata(name, limit) as (read, size):
            return read(0, size)

    @contextmanager
    def _accessing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot read {self.location / name}: {error.strerror}") from error


def open_folder(location: Location, progress: Progress) -> tuple[Folder, str]:
    """The folder at a location and "", or the folder that holds the file there and the file's name."""
    folder = Folder(location, progress)
    if folder.is_folder(""):
        return folder, ""
    if not folder.has(""):
        raise UsageError(f"there is no {location}")
    return folder.above()


_MOST_MISSING = 64
"""How many missing files of one series are named."""


def missing_numbers(present: Collection[int], expected: range) -> list[int]:
    """The first few holes in a numbered series. The limit keeps an absurd count in damaged metadata cheap."""
    return list(islice((number for number in expected if number not in present), _MOST_MISSING))
