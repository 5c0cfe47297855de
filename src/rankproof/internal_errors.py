"""Words for an exception that rankproof did not expect. It is inconclusive in every command, and never a finding."""

import errno
import traceback
from dataclasses import dataclass

from rankproof.version import __version__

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
    """An exception's message without what follows it, such as the C++ frames that torch appends."""
    return str(error).strip().partition("\n")[0][:_LONGEST_MESSAGE]
