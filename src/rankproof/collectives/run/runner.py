"""The protocol by which a sweep runs trials on all its ranks, the same for real processes and for the simulator."""

from collections.abc import Sequence
from typing import Protocol

from rankproof.backends.protocol import Capabilities
from rankproof.collectives.evidence import BatchResult, Halt, Trial
from rankproof.errors import RankproofError
from rankproof.model.sweep import Library


class HaltError(RankproofError):
    """The ranks are out of step, and no further call can be trusted."""

    def __init__(self, halt: Halt) -> None:
        super().__init__(halt.text)
        self.halt = halt


class OutOfStepError(RankproofError):
    """This rank can make no further call, through no fault that has been shown. The others do not know yet."""


class Runner(Protocol):
    """All the ranks of a sweep, seen as one."""

    @property
    def capabilities(self) -> Capabilities: ...

    @property
    def library(self) -> Library: ...

    def run(self, trials: Sequence[Trial]) -> BatchResult:
        """Run the trials on every rank. Each gets the same result, so all take the same decisions from it."""

    def release_groups(self) -> None:
        """Free the subgroups that trials have made. On a GPU, each holds hundreds of MiB."""
