"""The errors that rankproof raises on purpose."""

import errno
import traceback
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches

from rankproof.version import __version__


class RankproofError(Exception):
    """The base of every error that rankproof raises on purpose."""


class UsageError(RankproofError, ValueError):
    """Bad usage or unreadable input. A command prints the message and exits 2."""


def choose(what: str, given: str, choices: Collection[str]) -> str:
    """Return the choice that `given` spells, ignoring letter case and `-` against `_`."""
    if not isinstance(given, str):
        raise UsageError(f"{what} must be a string, not {given!r}; choose from: {', '.join(choices)}")
    spellings = {_plain(choice): choice for choice in choices}
    if _plain(given) in spellings:
        return spellings[_plain(given)]
    near = get_close_matches(_plain(given), spellings, n=1)
    hint = f" (did you mean {spellings[near[0]]}?)" if near else ""
    raise UsageError(f"unknown {what} {given!r}{hint}; choose from: {', '.join(choices)}")


def _plain(word: str) -> str:
    return word.strip().lower().replace("-", "_")


# The machine ran out of something, or a device or reader went away. No release of ours could mend that.
_EXHAUSTION = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EIO, errno.EPIPE)
_FRAMES_SHOWN = 6
_LONGEST_MESSAGE = 300


@dataclass(frozen=True)
class InternalError:
    """An exception as text, which can cross from one process to another."""

    summary: str
    """One line, for a verdict."""
    details: tuple[str, ...] = ()
    """The request for a bug report, and the frames that belong in it."""


def describe_internal_error(error: BaseException) -> InternalError:
    """Describe an exception that nothing expected: as our own bug, unless the machine ran out of something."""
    what = f"{type(error).__name__}: {first_line(error)}".removesuffix(": ")
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _EXHAUSTION):
        return InternalError(f"rankproof could not go on ({what})")
    frames = traceback.extract_tb(error.__traceback__)[-_FRAMES_SHOWN:]
    return InternalError(
        f"a bug in rankproof stopped the check ({what})",
        (
            "this is rankproof's own bug, and says nothing about what was being checked: "
            f"please report it, with your command, the version ({__version__}) and these lines",
            *(f"| {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames),
        ),
    )


def first_line(error: BaseException) -> str:
    """Return an exception's message without what follows it, such as the C++ frames that torch appends."""
    return str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE]
