"""The further runs of the script that a check can ask for."""

from typing import Literal, Protocol

import msgspec

from rankproof.gradients.records import Name, Trace


class Move(msgspec.Struct, frozen=True):
    """How far one parameter is from its first value in one step: a multiple of its first gradient, for each piece."""

    rank: int
    name: Name
    step: int
    sizes: tuple[float, ...]


class Rerun(msgspec.Struct, frozen=True, kw_only=True):
    """One more run. It is never compiled, prints nothing, and what it writes is set aside."""

    purpose: Literal["replay", "control", "eager", "derivative"]
    """A replay joins the ranks' batches, and a derivative holds the weights still. The others change nothing."""
    steps: int
    alone: bool
    """On one rank, and not on the job's."""
    batch_ranks: tuple[int, ...] = ()
    """For a replay, one rank for each distinct batch."""
    moves: tuple[Move, ...] = ()
    shrink: float = 1.0
    """A factor on every loss, which keeps the gradient below the threshold of any clipping."""


class Rerunner(Protocol):
    def obstacle(self, plan: Rerun) -> str:
        """Why this run cannot be made. Empty if it can."""

    def rerun(self, plan: Rerun) -> list[Trace]: ...
