"""Holes in a numbered series of files."""

from collections.abc import Collection
from itertools import islice

_MOST = 64


def absent(present: Collection[int], expected: range) -> list[int]:
    """The first few, so that an absurd count costs nothing."""
    return list(islice((number for number in expected if number not in present), _MOST))
