"""The reports of a job that was never guarded. They need none of the guard's own code, which may be what failed."""

from rankproof.errors import RankproofError, describe_internal_error
from rankproof.model.guard import GuardReport
from rankproof.model.report import Counts

UNGUARDED_RANKS = "if the script starts its ranks as new programs, as Lightning does, give -n or call rankproof.guard()"


def describe_trouble(error: BaseException) -> tuple[str, tuple[str, ...]]:
    """Why the guard stands down, and the lines for a bug report if the cause is a bug."""
    if isinstance(error, RankproofError):
        return str(error), ()
    bug = describe_internal_error(error)
    return bug.summary, bug.details


def stood_down_report(error: BaseException) -> GuardReport:
    reason, details = describe_trouble(error)
    summary = f"the guard stood down, and the job went on: {reason}"
    return GuardReport(verdict="inconclusive", summary=summary, counts=Counts(), notes=details, stood_down=True)


def report_without_job(failure: str = "", *, was_launched: bool) -> GuardReport:
    """For a script that never joined other ranks. `failure` is how it ended, if badly."""
    advice = "the script made no group of two or more ranks with torch.distributed or mlx.core.distributed"
    if not was_launched:
        advice += ": give -n RANKS, or start rankproof under the job's launcher"
    summary = "; ".join(filter(None, (failure, "no call between ranks was checked")))
    return GuardReport(verdict="inconclusive", summary=summary, counts=Counts(), notes=() if failure else (advice,))
