"""Works out why a job stopped, from where each rank was."""

from collections.abc import Collection, Mapping

from rankproof.collectives.evidence import Halt
from rankproof.collectives.run.pulse import Phase, Whereabouts
from rankproof.units import name_ranks, spans_of

# After an error on one rank the others can only be stuck, so the full timeout need not pass.
_PATIENCE_AFTER_ERROR = 3.0
_LEAST_PATIENCE_AT_START = 60.0


def patience(timeout: float, *, starting: bool, erred: bool, allowance: float) -> float:
    """How many seconds without progress make a hang."""
    if starting:
        return max(timeout, _LEAST_PATIENCE_AT_START)
    return (min(timeout, _PATIENCE_AFTER_ERROR) if erred else timeout) + allowance


def explain_crash(rank: int, how: str, where: Whereabouts, output: tuple[str, ...]) -> Halt:
    if where.trial is None:
        return Halt("silence", f"rank {rank} {how} before the first case", missing=spans_of([rank]), details=output)
    when = "in this call" if where.phase == Phase.CALLING else "after this call"
    return Halt("crash", f"rank {rank} {how} {when}", spans_of([rank]), (), where.trial, where.serial, output)


def explain_stall(
    asked: Collection[int], heard: Mapping[int, Whereabouts], waited: float, silent: str = "did not answer"
) -> Halt:
    """`heard` lacks those of the ranks asked that gave no sign of life."""
    unheard = [rank for rank in asked if rank not in heard]
    details: tuple[str, ...] = (f"{name_ranks(unheard)} {silent}",) if unheard else ()
    if erred := {rank: where for rank, where in heard.items() if where.error}:
        first = min(erred.values(), key=lambda where: where.step)
        ranks = [rank for rank, where in erred.items() if where.step == first.step]
        raised = f"on {name_ranks(ranks)}, the call raised {first.error}"
        if unheard:
            text = f"{name_ranks(unheard)} left the job in this call"
            return Halt("crash", text, spans_of(unheard), spans_of(unheard), first.trial, first.serial, (raised,))
        return Halt("error", raised, spans_of(ranks), (), first.trial, first.serial)
    calling = {rank: where for rank, where in heard.items() if where.phase == Phase.CALLING}
    if not calling:
        return _explain_absence(asked, heard, waited, details)
    # Ranks that got through a call wait in a later one, so the earliest call is the one that broke.
    first = min(calling.values(), key=lambda where: where.step)
    stuck = [rank for rank, where in calling.items() if where.step == first.step]
    expected = set(asked).intersection((first.trial and first.trial.case.group) or asked)
    behind = [rank for rank, where in heard.items() if where.step < first.step and rank in expected]
    missing = sorted(expected.intersection(unheard).union(behind))
    text = f"this call did not return within {waited:.0f} s on {name_ranks(stuck)}"
    if missing:
        text += f"; {name_ranks(missing)} never arrived"
    if through := sorted(expected.difference(stuck, missing)):
        details += (f"{name_ranks(through)} got through it, so a message was lost or is never sent",)
    return Halt("hang", text, spans_of(stuck), spans_of(missing), first.trial, first.serial, details)


def _explain_absence(
    asked: Collection[int], heard: Mapping[int, Whereabouts], waited: float, details: tuple[str, ...]
) -> Halt:
    """No rank is inside a call."""
    waiting = [rank for rank, where in heard.items() if where.phase == Phase.EXCHANGING]
    missing = [rank for rank in asked if rank not in waiting]
    last = max(heard.values(), key=lambda where: where.step, default=None)
    if last is None or last.trial is None:
        who = name_ranks(missing) if waiting and missing else "some ranks"
        text = f"{who} did not join the job within {waited:.0f} s"
        return Halt("silence", text, missing=spans_of(missing), details=details)
    who = f"{name_ranks(missing)} never reported" if missing else "the ranks could not exchange their results"
    text = f"{who} after this call, within {waited:.0f} s"
    return Halt("hang", text, spans_of(waiting), spans_of(missing), last.trial, last.serial, details)
