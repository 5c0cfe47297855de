"""What `rankproof contract` reports."""

from dataclasses import dataclass
from typing import Any

from rankproof.model.report import Finding, Report

RECORD_FORMAT = 1


@dataclass(frozen=True)
class CaseResult:
    """One case. Where JSON cannot hold what came back, such as NaN or an exception, `actual` says it in words."""

    check: str
    args: Any
    actual: Any
    expected: Any
    passed: bool


@dataclass(frozen=True, kw_only=True)
class ContractFinding(Finding):
    """One way in which a function breaks its contract.

    `args` is the smallest input found that shows it. `mistake` and `mechanism` name it, if the catalog can.
    """

    check: str
    args: Any
    actual: Any
    expected: Any
    mistake: str | None = None
    mechanism: str | None = None


@dataclass(frozen=True, kw_only=True)
class ContractReport(Report):
    """The report on a function. `counts` counts cases."""

    contract: str
    function: str
    strict: bool
    seed: int
    observations: tuple[CaseResult, ...]


@dataclass(frozen=True)
class Implementation:
    """One version of a function in a case record: the failure, the fix that does not work, or the repair."""

    role: str
    mechanism: str | None
    source: str
    sha256: str
    observations: tuple[CaseResult, ...]
    passed: bool


@dataclass(frozen=True)
class CaseRecord:
    """A contract's rule and root cause, with three implementations and what each returned."""

    format: int
    contract: str
    rule: str
    root_cause: str
    implementations: tuple[Implementation, ...]


@dataclass(frozen=True, kw_only=True)
class RecordReport(Report):
    """What `rankproof contract NAME` gives when no function is named."""

    record: CaseRecord
    digest: str
    """The SHA-256 of `record` as JSON with sorted keys and no spaces."""
