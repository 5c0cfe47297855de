"""What `guard` reports."""

from dataclasses import dataclass
from typing import Literal

from rankproof.model.report import Finding, Report
from rankproof.model.sweep import Blame
from rankproof.units import Spans

GuardKind = Literal[
    "changed-piece", "wrong-sum", "results-differ", "buffer-written", "calls-differ", "weights-differ", "not-finite",
    "hang",
]  # fmt: skip

Strength = Literal["exact", "rounding", "agreement", "none"]
"""How a call was checked: bit for bit, up to rounding, only for equal results on all ranks, or not at all."""


@dataclass(frozen=True, kw_only=True)
class GuardFinding(Finding):
    """A fault in a running job."""

    kind: GuardKind
    op: str | None = None
    step: int | None = None
    """The optimizer step that the call belongs to, from 1. None in a job with no optimizer."""
    call: int | None = None
    """The call's number among those of its group, from 1."""
    sites: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()
    """The ranks that saw it."""
    missing: tuple[int, ...] = ()
    """In a hang, the ranks that never came."""
    ranges: Spans = ()
    """The bytes of a piece or a result that the damage lies within, half-open."""
    parameters: tuple[str, ...] = ()
    blame: Blame | None = None


@dataclass(frozen=True)
class CallCoverage:
    """The calls of one op that were checked in one way."""

    op: str
    strength: Strength
    detail: str
    """For `rounding` the dtype. For `agreement` and `none`, why no more was checked."""
    calls: int
    bytes: int
    """In all the ranks' outputs."""
    resolution: float = 0.0
    """For `rounding`: the largest error that could have passed, as a multiple of a typical input element."""


@dataclass(frozen=True, kw_only=True)
class GuardReport(Report):
    """The report of `guard`. `counts` counts calls, and a comparison of replicas as one."""

    command: str = "guard"
    findings: tuple[GuardFinding, ...] = ()
    warnings: tuple[GuardFinding, ...] = ()
    ranks: int = 0
    steps: int = 0
    calls: int = 0
    """How many calls were checked."""
    bytes_checked: int = 0
    coverage: tuple[CallCoverage, ...] = ()
    group_id: str = ""
    """Tells apart the jobs that one script starts in turn. It is random."""
    is_final: bool = True
    was_stopped: bool = False
    """Whether the guard ended the job."""
    stood_down: bool = False
    script_status: int = 0
    """The exit status of the first rank whose script failed."""

    @property
    def job_status(self) -> int:
        """The script's own failure gets through, and the guard's own trouble fails no job."""
        if self.script_status and not self.was_stopped:
            return self.script_status
        if self.verdict == "inconclusive" and (self.stood_down or self.ranks > 1):
            return 0
        return self.exit_status
