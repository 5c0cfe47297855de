"""What to run, checked before anything starts."""

import math
from dataclasses import dataclass
from importlib.util import find_spec

from rankproof.errors import UsageError
from rankproof.interception.private import check_patterns
from rankproof.interception.script import require_script

MAX_RANKS = 64
MAX_STEPS = 10_000


@dataclass(frozen=True, kw_only=True)
class Options:
    script: str
    args: tuple[str, ...] = ()
    module: bool = False
    ranks: int | None = None
    steps: int = 5
    strict: bool = False
    replay: bool = True
    seed: int = 0
    timeout: float = 300.0
    cpu: bool = False
    """Run a script that is written for GPUs on gloo and the CPU, as happens anyway where there is no GPU."""
    loss_scale: float | None = None
    """The constant that the script means to multiply its mean loss by."""
    private: tuple[str, ...] = ()
    """Shell patterns for the parameters that each rank is meant to have its own of."""

    def __post_init__(self) -> None:
        if self.ranks is not None and not 1 <= self.ranks <= MAX_RANKS:
            raise UsageError(f"-n is {self.ranks}: give from 1 to {MAX_RANKS} ranks")
        if not 1 <= self.steps <= MAX_STEPS:
            raise UsageError(f"--steps is {self.steps}: give from 1 to {MAX_STEPS:,} optimizer steps")
        if not 0 <= self.seed < 1 << 31:
            raise UsageError(f"--seed is {self.seed}: give a number from 0 to {(1 << 31) - 1}")
        if self.loss_scale is not None and not 0 < self.loss_scale < math.inf:
            raise UsageError(f"--loss-scale is {self.loss_scale:g}: give a finite number above 0")
        check_patterns(self.private)
        require_script(self.script, is_module=self.module)
        if find_spec("torch") is None:
            raise UsageError("grad runs PyTorch scripts, and this Python has no torch: `pip install torch`")
