"""What a fault of rankproof's own costs: every check that reads the broken watcher's records, and the pass."""

from collections.abc import Sequence

from rankproof.gradients.checks.tables import tabulate
from rankproof.gradients.checks.words import distinct
from rankproof.gradients.options import Options
from rankproof.gradients.records import WatcherFault
from rankproof.gradients.results import CheckOutcome
from rankproof.model.grad import Check, GradReport
from rankproof.model.report import Counts
from rankproof.units import plural

CHECK_NAMES = ("collectives", "names", "replicas", "weights", "clipping", "replay", "samples", "derivative", "finite")
"""In the order of a report."""


def lost_to(check: str, faults: Sequence[WatcherFault]) -> CheckOutcome:
    return CheckOutcome(check, _cost(faults[0]), applied=False, faults=tuple(faults))


def fault_notes(faults: Sequence[WatcherFault]) -> tuple[str, ...]:
    """Each fault in a line, and the request to report the first: the others often follow from it."""
    if not faults:
        return ()
    return (*distinct(f"{_cost(fault)}: {fault.error.summary}" for fault in faults), *faults[0].error.details)


def unjudged_report(options: Options, ranks: int, faults: Sequence[WatcherFault]) -> GradReport:
    """The report of a run that the first of these faults has left with no check."""
    return report_without_checks(options, ranks, _cost(faults[0]), faults[0].error.summary, fault_notes(faults))


def report_without_checks(
    options: Options, ranks: int, reason: str, summary: str, notes: tuple[str, ...]
) -> GradReport:
    """An inconclusive report in which every check was not applied, for this reason."""
    checks = tuple(Check(name, "not applied", reason) for name in CHECK_NAMES)
    return GradReport(
        command="grad",
        title=f"grad  {options.script}  {plural(ranks, 'rank')}",
        verdict="inconclusive",
        summary=summary,
        counts=Counts(unsupported=len(checks)),
        notes=notes,
        tables=tabulate(checks),
        script=options.script,
        ranks=ranks,
        steps=0,
        checks=checks,
    )


def _cost(fault: WatcherFault) -> str:
    return "the run could not be judged" if fault.watcher is None else f"{fault.watcher} could not be watched"
