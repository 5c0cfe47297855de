"""What `Folder` needs of the place that holds its files."""

from collections.abc import Hashable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from rankproof.checkpoints.storage.location import Location


class FileStatus(NamedTuple):
    """What is known of a name without reading it. Links are followed."""

    is_file: bool
    is_folder: bool
    size: int
    version: Hashable
    """Differs whenever a file's content may."""
    modified: float = 0.0
    """When it was last written, in seconds. 0 where that is not known."""


class OpenFile(Protocol):
    """A file that is open for reading at any place. Each thread opens its own."""

    size: int

    def read(self, start: int, length: int) -> bytes:
        """The bytes of a range, or fewer if the file ends first."""

    def read_into(self, buffer: memoryview, start: int) -> int:
        """Fill some or all of a buffer, and return how much. Only the file's end gives 0."""


class Store(Protocol):
    """The files below one folder, by relative name. Whatever cannot be read raises `OSError`."""

    is_remote: bool

    def names(self, under: str) -> list[str]:
        """The entries of a subfolder, or none if it is absent."""

    def status(self, name: str) -> FileStatus | None:
        """None if nothing is there, or a link that leads nowhere."""

    def link_target(self, name: str) -> str | None:
        """What a symbolic link points to. None for anything else."""

    def resolve(self) -> Location:
        """The folder's own place, without links or dots."""

    def open(self, name: str, upto: int = 0) -> AbstractContextManager[OpenFile]:
        """`upto` is the byte to which the caller means to read on, which saves requests."""

    def at(self, name: str) -> "Store":
        """The store of a subfolder."""

    def refresh(self) -> None:
        """Forget whatever has been remembered of the files."""
