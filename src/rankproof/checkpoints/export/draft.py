"""A folder that appears whole or not at all, and is on the disk once it has."""

import os
import resource
import shutil
from contextlib import suppress
from pathlib import Path

from rankproof.errors import UsageError
from rankproof.files import Draft, cannot_write, sync_folder

_SPARE_DESCRIPTORS = 128
"""For the files that are read meanwhile, and whatever else the process has open."""


class FolderDraft:
    """Files that become the folder `path` on `commit`, and are dropped by `close` otherwise.

    Like a `Draft`, they have no names while they are written, where the system allows that. At the end they are put
    into a hidden folder, which is then renamed.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._final = path, Path(os.path.realpath(path))
        self._hidden = self._final.with_name(f".{self._final.name[:50]}.{os.urandom(6).hex()}.part")
        self._drafts: dict[str, Draft] = {}

    @property
    def names(self) -> list[str]:
        return list(self._drafts)

    def reserve(self, count: int) -> None:
        """Make sure that so many files can be open at once."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY and soft < count + _SPARE_DESCRIPTORS:
            try:
                resource.setrlimit(resource.RLIMIT_NOFILE, (count + _SPARE_DESCRIPTORS, hard))
            except (ValueError, OSError):
                advice = "give a larger --max-shard-size, or raise `ulimit -n`"
                raise UsageError(f"cannot write {self._path}: {count:,} files are too many at once; {advice}") from None

    def add(self, name: str) -> Draft:
        draft = self._drafts[name] = Draft(self._path)
        return draft

    def commit(self) -> None:
        try:
            for draft in self._drafts.values():
                draft.sync()  # The long wait comes before anything has a name.
            self._hidden.mkdir()
            for name, draft in self._drafts.items():
                (self._hidden / name).parent.mkdir(exist_ok=True)
                draft.commit(to=self._hidden / name)
            for folder in {(self._hidden / name).parent for name in self._drafts}:
                sync_folder(folder)
            with suppress(FileNotFoundError):
                shutil.copymode(self._final, self._hidden)
            # This replaces an empty folder, and fails if anything has been put into it meanwhile.
            self._hidden.rename(self._final)
            sync_folder(self._final.parent)
        except OSError as error:
            raise cannot_write(self._path, error) from error

    def close(self) -> None:
        for draft in self._drafts.values():
            draft.close()
        shutil.rmtree(self._hidden, ignore_errors=True)
