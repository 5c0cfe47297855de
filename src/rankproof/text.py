"""Text for people: names made safe to show, shortened lists, and the order in which names are listed."""

import re
from collections.abc import Sequence

# Control characters but the tab, Unicode's line separators and direction overrides, and what XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Enough for any 64-bit number.
_SORTED_DIGITS = 20


def some(names: Sequence[str], shown: int = 4) -> str:
    """List the first few names and count the rest: `a, b, c, d and 12 more`."""
    listed = ", ".join(names[:shown])
    if len(names) <= shown:
        return listed
    return f"{listed} and {len(names) - shown:,} more"


def printable(text: str) -> str:
    """Spell out whatever could start a new line or steer a terminal, as Python's escapes do.

    Names and messages come from users' files and programs. One with a newline in it could pose as a verdict.
    """
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def quote_lines(text: str) -> list[str]:
    """Split text that is meant to have several lines, such as a traceback, and mark each line as quoted."""
    return [f"| {printable(line)}" for line in text.split("\n")]


def natural_order(name: str) -> list[str]:
    """Return a sort key that puts rank 2 before rank 10."""
    return [part.zfill(_SORTED_DIGITS) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
