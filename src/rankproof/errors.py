"""The errors that rankproof raises on purpose."""

from collections.abc import Collection
from difflib import get_close_matches


class RankproofError(Exception):
    """The base of every error that rankproof raises on purpose."""


class UsageError(RankproofError, ValueError):
    """Bad usage or unreadable input. A command prints the message and exits 2."""


def choose(what: str, given: str, choices: Collection[str]) -> str:
    """The choice that `given` spells, ignoring letter case and `-` against `_`."""
    spellings = {_plain(choice): choice for choice in choices}
    if _plain(given) in spellings:
        return spellings[_plain(given)]
    near = get_close_matches(_plain(given), spellings, n=1)
    hint = f" (did you mean {spellings[near[0]]}?)" if near else ""
    raise UsageError(f"unknown {what} {given!r}{hint}; choose from: {', '.join(choices)}")


def _plain(word: str) -> str:
    return word.strip().lower().replace("-", "_")
