"""What `grad` reports."""

from dataclasses import dataclass

from rankproof.gradients.records import Fault
from rankproof.model.grad import GradFinding, Parameter, Weight


@dataclass(frozen=True)
class Outcome:
    """One check's part of the report."""

    name: str
    detail: str
    applied: bool = True
    findings: tuple[GradFinding, ...] = ()
    warnings: tuple[GradFinding, ...] = ()
    notes: tuple[str, ...] = ()
    weights: tuple[Weight, ...] = ()
    parameters: tuple[Parameter, ...] = ()
    faults: tuple[Fault, ...] = ()
    """Those of rankproof's own that kept it from being applied."""


def not_applied(name: str, reason: str) -> Outcome:
    return Outcome(name, reason, applied=False)
