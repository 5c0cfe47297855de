"""`--private`: the patterns for parameters that each rank is meant to have its own of."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from rankproof.errors import UsageError


def check_patterns(patterns: Sequence[str]) -> None:
    if isinstance(patterns, str) or not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise UsageError("--private takes patterns of parameters' names, such as '*.experts.*', each on its own")


def is_named_by(name: str, pattern: str) -> bool:
    """A pattern may name a parameter, or a module above it."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
