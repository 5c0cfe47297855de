"""What a test that runs inside a rank knows of that rank."""

from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Rank:
    """The process that a test body is running in. Its framework's default group is ready."""

    rank: int
    size: int
    backend: str


THIS_RANK = pytest.StashKey[Rank]()
"""Set only in the pytest that runs inside a rank."""
