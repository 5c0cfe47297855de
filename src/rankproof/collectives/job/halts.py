"""Works out why a job stopped, from where each rank was."""

from collections.abc import Collection, Mapping

from rankproof.collectives.evidence import Halt
from rankproof.collectives.run.pulse import Phase, Whereabouts
from rankproof.units import name_ranks, spans_of

INTERRUPTED = Halt("interrupt", "the sweep was interrupted")
# After an error on one rank the others can only be stuck, so the full timeout need not pass.
_PATIENCE_AFTER_ERROR = 3.0
# The timeout is for the library's calls. Importing, planning and diagnosing may take longer on a busy machine.
OWN_WORK_SECONDS = 60.0


def patience(timeout: float, ranks: Collection[Whereabouts], arrival: float = OWN_WORK_SECONDS) -> float:
    """How many seconds without progress on any of these ranks make a hang."""
    if any(where.step == 0 and where.phase != Phase.DONE for where in ranks):
        return max(timeout, arrival)
    allowance = max((where.allowance for where in ranks), default=0)
    if any(where.phase == Phase.CHECKING for where in ranks):
        return max(timeout, OWN_WORK_SECONDS) + allowance
    return (min(timeout, _PATIENCE_AFTER_ERROR) if any(where.error for where in ranks) else timeout) + allowance


def explain_crash(rank: int, how: str, where: Whereabouts, output: tuple[str, ...]) -> Halt:
    return _explain_loss([rank], how, where, output)


def _explain_loss(ranks: Collection[int], how: str, where: Whereabouts, details: tuple[str, ...]) -> Halt:
    gone = spans_of(ranks)
    if where.trial is None:
        return Halt("silence", f"{name_ranks(ranks)} {how} before the first case", missing=gone, details=details)
    when = "in this call" if where.phase == Phase.CALLING or where.error else "after this call"
    return Halt("crash", f"{name_ranks(ranks)} {how} {when}", gone, gone, where.trial, where.serial, details)


def explain_departure(gone: Collection[int], heard: Mapping[int, Whereabouts]) -> Halt:
    """Some ranks give no answer, and the library or the launcher has noticed too."""
    first = min(heard.values(), key=lambda where: where.step)
    erred = [rank for rank, where in heard.items() if where.error]
    sign = f"on rank {erred[0]}, the call raised {heard[erred[0]].error}" if erred else "the launcher ended the job"
    return _explain_loss(gone, "left the job", first, (sign, "the launcher's own messages may say how"))


def explain_stall(
    asked: Collection[int], heard: Mapping[int, Whereabouts], waited: float, silent: str = "did not answer"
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
    calling = {rank: where for rank, where in heard.items() if where.phase == Phase.CALLING}
    if not calling:
        return _explain_absence(asked, heard, waited, details)
    # Ranks that got through a call wait in a later one, so the earliest call is the one that broke.
    first = min(calling.values(), key=lambda where: where.step)
    stuck = [rank for rank, where in calling.items() if where.step == first.step]
    expected = set(asked).intersection((first.trial and first.trial.case.group) or asked)
    behind = [rank for rank, where in heard.items() if where.step < first.step and rank in expected]
    missing = sorted({*unheard, *behind})
    text = f"this call did not return within {_seconds(waited)} on {name_ranks(stuck)}"
    if missing:
        text += f"; {name_ranks(missing)} never arrived"
    elif through := sorted(expected.difference(stuck)):
        details += (f"{name_ranks(through)} got through it, so a message was lost or is never sent",)
    elif len(expected) > 1:
        details += ("every rank is alive and inside the call, so the library or a link is holding it up",)
    return Halt("hang", text, spans_of(stuck), spans_of(missing), first.trial, first.serial, details)


def _explain_absence(
    asked: Collection[int], heard: Mapping[int, Whereabouts], waited: float, details: tuple[str, ...]
) -> Halt:
    """No rank is inside a call."""
    waiting = {rank for rank, where in heard.items() if where.phase == Phase.EXCHANGING}
    missing = [rank for rank in asked if rank not in heard]
    missing = missing or ([rank for rank in asked if rank not in waiting] if waiting else [])
    last = max(heard.values(), key=lambda where: where.step, default=None)
    if last is None or last.trial is None:
        text = f"{name_ranks(missing) if missing else 'some ranks'} did not join the job within {_seconds(waited)}"
        return Halt("silence", text, missing=spans_of(missing), details=details)
    who = f"{name_ranks(missing)} never reported" if missing else "the ranks could not exchange their results"
    text = f"{who} after this call, within {_seconds(waited)}"
    return Halt("hang", text, spans_of(waiting), spans_of(missing), last.trial, last.serial, details)


def _seconds(waited: float) -> str:
    return f"{waited:.0f} s" if waited >= 1 else f"{waited:.1f} s"
