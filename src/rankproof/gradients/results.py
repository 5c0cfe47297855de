"""What `grad` reports."""

from dataclasses import dataclass

from rankproof.gradients.records import WatcherFault
from rankproof.model.grad import GradFinding, Parameter, Weight


@dataclass(frozen=True)
class CheckOutcome:
    """One check's part of the report."""

    name: str
    detail: str
    applied: bool = True
    findings: tuple[GradFinding, ...] = ()
    warnings: tuple[GradFinding, ...] = ()
    notes: tuple[str, ...] = ()
    weights: tuple[Weight, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    faults: tuple[WatcherFault, ...] = ()
    """Those of rankproof's own that kept it from being applied."""


def not_applied(name: str, reason: str) -> CheckOutcome:
    return CheckOutcome(name, reason, applied=False)
