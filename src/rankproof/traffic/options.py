"""How to guard a job, checked before anything starts."""

import math
from dataclasses import dataclass

from rankproof.errors import UsageError
from rankproof.interception.private import check_patterns

DEFAULT_REPORT = "rankproof-guard.json"


@dataclass(frozen=True, kw_only=True)
class GuardOptions:
    every: int = 1
    """Check one call in so many."""
    seed: int = 0
    stop: bool = True
    """Whether a finding ends the job."""
    timeout: float | None = None
    """The seconds after which a wait is a hang. Without it a rank may take as long as the job's own limits allow."""
    private: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if type(self.every) is not int or self.every < 1:
            raise UsageError(f"--every is {self.every!r}: give a whole number from 1, to check one call in so many")
        if type(self.seed) is not int or not 0 <= self.seed < 1 << 31:
            raise UsageError(f"--seed is {self.seed!r}: give a number from 0 to {(1 << 31) - 1}")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise UsageError(f"--timeout is {self.timeout:g} s: give a time above 0")
        check_patterns(self.private)
