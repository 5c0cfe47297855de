"""What the search for a faulty rank or link found."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """One direction between two ranks, as tested by itself."""

    sender: int
    receiver: int
    calls: int
    wrong_calls: int
    bytes_per_second: float | None = None


@dataclass(frozen=True)
class Blame:
    culprit: str
    """"sender", "receiver", "rank", "host", "link", "library" or "undecided"."""
    ranks: tuple[int, ...]
    """For a link, its sender and then its receiver."""
    lines: tuple[str, ...]
