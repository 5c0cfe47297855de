"""What a user gives as a checkpoint's place: a path or a URL."""

import posixpath
import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from rankproof.errors import UsageError
from rankproof.typechecks import as_path

_URL = re.compile(r"([a-z][a-z0-9+]+)://(.*)", re.IGNORECASE | re.DOTALL)
_CHAINED = re.compile(r"::[a-z][a-z0-9+]+://", re.IGNORECASE)


@dataclass(frozen=True)
class Url:
    """A place in object storage, with the few operations of a `Path` that make sense there."""

    scheme: str
    key: str
    """All that follows `://`, without a slash at the end."""

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def parent(self) -> "Url":
        return Url(self.scheme, posixpath.dirname(self.key) or self.key)

    def __truediv__(self, name: str) -> "Url":
        return Url(self.scheme, posixpath.normpath(f"{self.key}/{name}"))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"


Location = Path | Url


def as_location(value: object, name: str) -> Location:
    """Take an argument as a path or a URL. `name` is the argument's, for the error."""
    if isinstance(value, Url):
        return value
    if value == "":  # As from a variable that is not set. `Path` would take it for the current folder.
        raise UsageError(f"{name} is empty: give a path or a URL")
    path = as_path(value, name)
    if not isinstance(value, str) or not (url := _URL.fullmatch(value)):
        return path
    if _CHAINED.search(value):
        raise UsageError(f"{value} is a chain of URLs, which rankproof does not read: give the last one alone")
    scheme = url[1].lower()
    # As a path, so that outputs are kept off its files.
    return Path(unquote(url[2])) if scheme in ("file", "local") else Url(scheme, url[2].rstrip("/"))
