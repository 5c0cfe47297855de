"""Files in object storage, through fsspec.

A request costs as much time as about a megabyte of data, so the many small reads of the parsers are served from
windows that are fetched whole. One listing of a folder answers every question about its files' sizes and versions.
"""

import errno
import posixpath
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rankproof.checkpoints.storage.location import Url
from rankproof.checkpoints.storage.store import FileStatus
from rankproof.errors import UsageError, first_line
from rankproof.units import KIB, MIB

_PAGE = 128 * KIB
"""The smallest window. It holds the end of one torch zip and the start of the next."""
_LARGEST_WINDOW = 8 * MIB
_GROWTH = 4
"""How much larger each window is than the last, while a file is read in order."""
_CACHE_BYTES, _CACHE_FILES = 32 * MIB, 4096
_WINDOWS_PER_FILE = 4
"""Enough for a zip's two ends and the place that is being read."""
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "LastModified", "last_modified", "mtime", "created")
"""What the implementations call an object's version, the most telling first."""
_EXTRA = '`pip install ".[remote]"` in rankproof\'s folder'


@dataclass(frozen=True)
class _Window:
    start: int
    content: bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.content)


@dataclass
class _Bucket:
    """A file system, and what has been fetched from it. The stores of a folder and its subfolders share one."""

    system: Any
    listings: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)
    windows: dict[str, list[_Window]] = field(default_factory=dict)
    """By file, the least recently fetched first."""
    cached_bytes: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    def keep(self, key: str, window: _Window) -> None:
        with self.lock:
            windows = self.windows[key] = [*self.windows.pop(key, ()), window]
            self.cached_bytes += len(window.content)
            if len(windows) > _WINDOWS_PER_FILE:
                self.cached_bytes -= len(windows.pop(0).content)
            while self.cached_bytes > _CACHE_BYTES or len(self.windows) > _CACHE_FILES:
                self.cached_bytes -= sum(len(old.content) for old in self.windows.pop(next(iter(self.windows))))


@contextmanager
def _as_os_error() -> Iterator[None]:
    """Around a call of fsspec, whose clients each have exceptions of their own for the network and for credentials."""
    try:
        yield
    except MemoryError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "it does not exist") from None
    except Exception as error:
        raise OSError(errno.EIO, first_line(error) or type(error).__name__) from error


class RemoteFile:
    """An `OpenFile` that fetches ranges of an object."""

    def __init__(self, bucket: _Bucket, key: str, size: int, upto: int) -> None:
        self._bucket, self._key, self._upto = bucket, key, upto
        self.size = size
        self._window = _Window(0, b"")

    def read(self, start: int, length: int) -> bytes:
        parts, stop = [], min(start + length, self.size)
        while start < stop:
            parts.append(self._view(start, stop))
            start += len(parts[-1])
        return b"".join(parts)

    def read_into(self, buffer: memoryview, start: int) -> int:
        if start >= self.size:
            return 0
        part = self._view(start, start + len(buffer))
        buffer[: len(part)] = part
        return len(part)

    def _view(self, start: int, stop: int) -> memoryview:
        """As much of a range as one window holds."""
        known = [self._window, *self._bucket.windows.get(self._key, ())]
        window = next((window for window in known if window.start <= start < window.stop), None)
        self._window = window = window or self._fetch(start, stop, known)
        return memoryview(window.content)[start - window.start : stop - window.start]

    def _fetch(self, start: int, stop: int, known: list[_Window]) -> _Window:
        is_streamed = start < self._upto
        if is_streamed:
            stop = max(stop, self._upto)
        else:
            # A zip is read from its end backwards, so the window starts a little earlier than it must.
            start = max(0, start - _PAGE // 2)
            last = next((window for window in known if window.start <= start < window.stop), None)
            start, ahead = (last.stop, _GROWTH * len(last.content)) if last else (start, _PAGE)
            stop = max(stop, start + ahead)
        stop = min(stop, start + _LARGEST_WINDOW, self.size)
        with _as_os_error():
            window = _Window(start, self._bucket.system.cat_file(self._key, start=start, end=stop))
        if window.stop != stop:
            raise OSError(errno.EIO, f"{stop - start:,} bytes were asked for, and {len(window.content):,} came")
        if not is_streamed:
            self._bucket.keep(self._key, window)
        return window


class RemoteStore:
    """A `Store` on a URL. Credentials and endpoints are fsspec's and its clients' to find."""

    is_remote = True

    def __init__(self, url: Url, bucket: _Bucket | None = None) -> None:
        self._url, self._bucket = url, bucket or _Bucket(_connect(url))

    def names(self, under: str) -> list[str]:
        return list(self._listing(self._url / under))

    def status(self, name: str) -> FileStatus | None:
        url = self._url / name
        if url.parent == url or (url == self._url and self._listing(url)):
            return FileStatus(False, True, 0, ()) if self._listing(url) else None
        entry = self._listing(url.parent).get(url.name)
        if entry is None:
            return None
        if entry["type"] == "directory":
            return FileStatus(False, True, 0, ())
        if entry.get("size") is None:  # A web server's listing has only names.
            with _as_os_error():
                entry |= self._bucket.system.info(str(url))
        if entry.get("size") is None:
            raise OSError(errno.EIO, "the server does not tell its size")
        version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
        return FileStatus(True, False, entry["size"], (entry["size"], version))

    def link_target(self, name: str) -> None:
        """Object storage has no links."""

    def resolve(self) -> Url:
        return self._url

    @contextmanager
    def open(self, name: str, upto: int = 0) -> Iterator[RemoteFile]:
        if (status := self.status(name)) is None:
            raise FileNotFoundError(errno.ENOENT, "it does not exist")
        yield RemoteFile(self._bucket, str(self._url / name), status.size, upto)

    def write(self, name: str, content: bytes) -> None:
        """Put one small object, which object storage does whole or not at all."""
        with _as_os_error():
            self._bucket.system.pipe_file(str(self._url / name), content)

    def at(self, name: str) -> "RemoteStore":
        return RemoteStore(self._url / name, self._bucket)

    def refresh(self) -> None:
        self._bucket.listings.clear()
        self._bucket.windows.clear()
        self._bucket.cached_bytes = 0

    def _listing(self, url: Url) -> dict[str, dict[str, Any]]:
        """A folder's entries by name."""
        bucket = self._bucket
        if url.key not in bucket.listings:
            try:
                with _as_os_error():
                    entries = bucket.system.ls(str(url), detail=True)
            except FileNotFoundError:
                entries = []
            # A file lists itself, and so does a folder for which a console has made an empty object.
            own = bucket.system._strip_protocol(str(url)).strip("/")
            paths = {entry["name"].strip("/"): entry for entry in entries}
            bucket.listings[url.key] = {posixpath.basename(path): entry for path, entry in paths.items() if path != own}
        return bucket.listings[url.key]


def _connect(url: Url) -> Any:
    try:
        import fsspec
    except ImportError:
        raise UsageError(f"{url} is a URL, which needs fsspec: run `pip install fsspec s3fs`, or {_EXTRA}") from None
    try:
        return fsspec.core.url_to_fs(str(url), use_listings_cache=False)[0]
    except ImportError as error:
        install = f"run `pip install s3fs`, or {_EXTRA}" if url.scheme in ("s3", "s3a") else first_line(error)
        raise UsageError(f"{url} needs fsspec's client for {url.scheme}: {install}") from None
    except (ValueError, TypeError, OSError) as error:
        raise UsageError(f"cannot read {url}: {first_line(error)}") from None
