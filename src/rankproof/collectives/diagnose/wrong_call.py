"""Everything that one rank has to go on after a wrong call."""

from dataclasses import dataclass

from rankproof.collectives.payload.messages import Payload
from rankproof.model.cases import Array


@dataclass(frozen=True)
class Stray:
    """Changed bytes outside a buffer's elements. Offsets count from its first element, and may be negative."""

    buffer: str
    start: int
    stop: int
    changed: int
    span: int
    """Where the buffer's last element ends."""


@dataclass(frozen=True)
class WrongCall:
    """One rank's buffers after a call that failed its check.

    `output` and `input` are the bytes in logical order, and None for a buffer that is right.
    """

    payload: Payload
    serial: int
    rank: int
    """The place in the case's group."""
    output: Array | None = None
    input: Array | None = None
    strays: tuple[Stray, ...] = ()
    in_place: bool = False
