"""Works out why a job stopped, from where each rank was."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rankproof.collectives.evidence import Halt
from rankproof.collectives.options import Options
from rankproof.collectives.run.heartbeat import Phase, RankState
from rankproof.errors import RankproofError, describe_internal_error, first_line
from rankproof.jobs.joining import JoinError, host_name
from rankproof.units import name_ranks, spans_of, spell_seconds

INTERRUPTED = Halt("interrupt", "the sweep was interrupted")
# After an error on one rank the others can only be stuck, so the full timeout need not pass.
_PATIENCE_AFTER_ERROR = 3.0
# The timeout is for the library's calls. Importing, planning and diagnosing may take longer on a busy machine.
OWN_WORK_SECONDS = 60.0
# NCCL has been reported to take 2.5 minutes over its first call, at thousands of GPUs (NVIDIA/nccl #1156).
_SECONDS_TO_CONNECT = 300.0
# Room for the largest call's allowance, and for the watchdog's roll call and report.
_LIBRARY_MARGIN = 1800.0
_WAIT_LONGER = "--start-timeout sets how long to wait (in Python, start_timeout)"


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    call: float
    join: float
    """For the other ranks to arrive."""
    connect: float
    """On top of `call`, for a first call in which the library sets up connections."""

    @classmethod
    def of(cls, options: Options) -> "Timeouts":
        join = options.start_timeout or max(OWN_WORK_SECONDS, 4 * options.timeout)
        return cls(options.timeout, join, options.start_timeout or _SECONDS_TO_CONNECT)

    @property
    def library(self) -> float:
        """For the library's own waits: so long that our watchdog, which names the case, always fires first."""
        return self.call + self.join + self.connect + _LIBRARY_MARGIN


def patience(timeouts: Timeouts, ranks: Collection[RankState]) -> float:
    """How many seconds without progress on any of these ranks make a hang."""
    erred = any(where.error for where in ranks)

    def allowed(where: RankState) -> float:
        if where.phase == Phase.CHECKING:
            return max(timeouts.call, OWN_WORK_SECONDS)
        if where.phase == Phase.RECOVERING:
            return timeouts.call + timeouts.connect  # The probe may be the group's first call to reach the library.
        if where.step == 0 and where.phase != Phase.DONE:
            return timeouts.join
        if erred:
            return min(timeouts.call, _PATIENCE_AFTER_ERROR)
        return timeouts.call + timeouts.connect if where.phase == Phase.CONNECTING else timeouts.call

    return max(map(allowed, ranks), default=timeouts.call) + max((where.allowance for where in ranks), default=0)


def explain_exception(rank: int, error: Exception) -> Halt:
    """For an exception that ended a rank's work and shows no fault in the library. None of these is a finding."""
    if isinstance(error, RankproofError):
        return Halt("silence", f"rank {rank} ({host_name()}) could not go on: {error}")
    bug = describe_internal_error(error)
    return Halt("silence", f"on rank {rank}, {bug.summary}", details=bug.details)


def explain_start_failure(rank: int, error: Exception) -> Halt:
    """For an exception from opening the back end."""
    if isinstance(error, JoinError):
        return Halt("silence", str(error), missing=spans_of(error.missing), details=(*error.details, _WAIT_LONGER))
    if not isinstance(error, RuntimeError | OSError):
        return explain_exception(rank, error)
    advice = (
        "check that the hosts reach each other, on the interface that the library chose (as GLOO_SOCKET_IFNAME sets)"
    )
    text = f"rank {rank} ({host_name()}) could not join the job: {first_line(error)}"
    return Halt("silence", text, details=(advice,))


def explain_crash(rank: int, how: str, where: RankState, output: tuple[str, ...]) -> Halt:
    return _explain_loss([rank], how, where, output)


def _explain_loss(ranks: Collection[int], how: str, where: RankState, details: tuple[str, ...]) -> Halt:
    gone = spans_of(ranks)
    if where.trial is None:
        return Halt("silence", f"{name_ranks(ranks)} {how} before the first case", missing=gone, details=details)
    when = "in this call" if where.in_call or where.error else "after this call"
    return Halt("crash", f"{name_ranks(ranks)} {how} {when}", gone, gone, where.trial, where.serial, details)


def explain_departure(gone: Collection[int], heard: Mapping[int, RankState]) -> Halt:
    """Some ranks give no answer, and the library or the launcher has noticed too."""
    first = min(heard.values(), key=lambda where: where.step)
    erred = [rank for rank, where in heard.items() if where.error]
    sign = f"on rank {erred[0]}, the call raised {heard[erred[0]].error}" if erred else "the launcher ended the job"
    return _explain_loss(gone, "left the job", first, (sign, "the launcher's own messages may say how"))


def explain_stall(
    asked: Collection[int], heard: Mapping[int, RankState], waited: float, silent: str = "did not answer"
) -> Halt:
    """`heard` lacks those of the ranks asked that gave no sign of life."""
    unheard = [rank for rank in asked if rank not in heard]
    details: tuple[str, ...] = (f"{name_ranks(unheard)} {silent}",) if unheard else ()
    if erred := {rank: where for rank, where in heard.items() if where.error}:
        if unheard:
            return explain_departure(unheard, heard)
        first = min(erred.values(), key=lambda where: where.step)
        ranks = [rank for rank, where in erred.items() if where.step == first.step]
        raised = f"on {name_ranks(ranks)}, the call raised {first.error}"
        return Halt("error", raised, spans_of(ranks), (), first.trial, first.serial)
    if refused := [rank for rank, where in heard.items() if where.phase == Phase.RECOVERING]:
        return Halt("silence", f"the library refused a call on {name_ranks(refused)}, and no later call returned")
    calling = {rank: where for rank, where in heard.items() if where.in_call}
    if not calling:
        return _explain_absence(asked, heard, waited, details)
    # Ranks that got through a call wait in a later one, so the earliest call is the one that broke.
    first = min(calling.values(), key=lambda where: where.step)
    stuck = [rank for rank, where in calling.items() if where.step == first.step]
    expected = set(asked).intersection((first.trial and first.trial.case.group) or asked)
    behind = [rank for rank, where in heard.items() if where.step < first.step and rank in expected]
    missing = sorted({*unheard, *behind})
    text = f"this call did not return within {spell_seconds(waited)} on {name_ranks(stuck)}"
    connecting = any(calling[rank].phase == Phase.CONNECTING for rank in stuck)
    if missing:
        text += f"; {name_ranks(missing)} never arrived"
    elif connecting:
        text += ", where the library may still be connecting"
        details += (
            f"it is the first of its kind on this group, which sets up connections; {_WAIT_LONGER}",
            "with NCCL, NCCL_DEBUG=INFO shows how far it got: check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and the firewall",
        )
    elif through := sorted(expected.difference(stuck)):
        details += (f"{name_ranks(through)} got through it, so a message was lost or is never sent",)
    elif len(expected) > 1:
        details += ("every rank is alive and inside the call, so the library or a link is holding it up",)
    return Halt("hang", text, spans_of(stuck), spans_of(missing), first.trial, first.serial, details)


def _explain_absence(
    asked: Collection[int], heard: Mapping[int, RankState], waited: float, details: tuple[str, ...]
) -> Halt:
    """No rank is inside a call."""
    waiting = {rank for rank, where in heard.items() if where.phase in (Phase.EXCHANGING, Phase.CONNECTING)}
    missing = [rank for rank in asked if rank not in heard]
    missing = missing or ([rank for rank in asked if rank not in waiting] if waiting else [])
    last = max(heard.values(), key=lambda where: where.step, default=None)
    if last is None or last.trial is None:
        text = f"{name_ranks(missing) if missing else 'some ranks'} did not join the job within {spell_seconds(waited)}"
        text += f"; {name_ranks(waiting)} did" if missing and waiting else ""
        return Halt("silence", text, missing=spans_of(missing), details=(*details, _WAIT_LONGER))
    who = f"{name_ranks(missing)} never reported" if missing else "the ranks could not exchange their results"
    text = f"{who} after this call, within {spell_seconds(waited)}"
    return Halt("hang", text, spans_of(waiting), spans_of(missing), last.trial, last.serial, details)
