"""Notices files that change while a checkpoint is read, as when the next save begins.

A file's version is what `stat` or the bucket's listing says of it. It is noted before any of the file's bytes are read,
and compared once all reading is over. A folder's files are noted together when it is first listed, so that a file
replaced between the reading of two others is noticed too.
"""

import os
from collections.abc import Callable, Hashable, Iterable

from rankproof.checkpoints.storage.store import Store
from rankproof.text import natural_order


class ChangeDetector:
    """The versions in which the files below one folder were first seen. Names are relative to that folder."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._versions: dict[str, Hashable] = {}
        self._listed: set[str] = set()
        self._read: set[str] = set()

    def note_listing(self, folder: str, names: Iterable[str]) -> None:
        folder = os.path.normpath(folder)
        if folder not in self._listed:
            self._listed.add(folder)
            for name in names:
                self._note(_join(folder, name))

    def note_read(self, name: str) -> None:
        """Must be called before the file is opened or measured."""
        name = os.path.normpath(name)
        self._read.add(name)
        self._note(name)

    def changed_files(self, list_folder: Callable[[str], list[str]], is_part: Callable[[str], bool]) -> list[str]:
        """The files that have been changed, replaced, removed or added since they were first seen.

        Only those count that were read or that `is_part` accepts: a log may well grow beside a finished checkpoint.
        """
        self._store.refresh()
        names = set(self._versions)
        for folder in list(self._listed):
            names.update(_join(folder, name) for name in list_folder(folder))
        relevant = (name for name in names if name in self._read or is_part(name))
        return sorted((name for name in relevant if self._version(name) != self._versions.get(name)), key=natural_order)

    def _note(self, name: str) -> None:
        if name not in self._versions:
            self._versions[name] = self._version(name)

    def _version(self, name: str) -> Hashable:
        """None for a file that is absent."""
        try:
            status = self._store.status(name)
        except OSError:
            if self._store.is_remote:
                raise  # A request that fails is no sign of a change.
            return None
        if status is None:
            return None
        # A folder's times move with every file that is made in it, whether or not that file matters.
        return status.version if status.is_file else ()


def _join(folder: str, name: str) -> str:
    return name if folder == "." else f"{folder}/{name}"
