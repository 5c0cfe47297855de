"""How a check comes out."""

from collections.abc import Sequence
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
    steps: int = 0
    """How many steps it judged, if it goes by steps."""
    shown: frozenset[str] = frozenset()
    """The parameters whose gradients it shows to be right."""
    caveat: str = ""
    """What it saw that a pass must mention."""
    faults: tuple[WatcherFault, ...] = ()
    """Those of rankproof's own that kept it from being applied."""


def not_applied(name: str, reason: str) -> CheckOutcome:
    return CheckOutcome(name, reason, applied=False)


class NotApplicable(Exception):
    """Ends a check that lacks what it needs. The message is the reason, in the user's terms."""


class RerunFault(Exception):
    """Ends a check, because rankproof's own code failed in a run that it asked for."""

    def __init__(self, faults: Sequence[WatcherFault]) -> None:
        self.faults = faults
