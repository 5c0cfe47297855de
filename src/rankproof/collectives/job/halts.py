"""Works out why a job stopped, from where each rank was."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from rankproof.backends.traits import Traits
from rankproof.collectives.evidence import Halt, HaltKind, Trial
from rankproof.errors import RankproofError, describe_internal_error, first_line
from rankproof.jobs.heartbeat import Phase, RankState
from rankproof.jobs.joining import JoinError, host_name
from rankproof.units import name_ranks, spans_of, spell_seconds

States = Mapping[int, RankState[Trial]]
"""By rank."""

INTERRUPTED = Halt("interrupt", "the run was interrupted")
_WAIT_LONGER = "--start-timeout sets how long to wait (in Python, start_timeout)"
_LONGEST_QUOTE = 200


def halt_in(
    state: RankState[Trial],
    kind: HaltKind,
    text: str,
    ranks: Iterable[int],
    missing: Iterable[int] = (),
    details: Iterable[str] = (),
) -> Halt:
    """A halt in the call that this state is at."""
    trial = state.task
    serial = trial.serial + min(state.calls_made, trial.calls - 1) * trial.case.depth if trial else 0
    return Halt(kind, text, spans_of(ranks), spans_of(missing), trial, serial, tuple(details))


def quote_output(lines: Iterable[str]) -> tuple[str, ...]:
    """What processes printed, as a halt's details."""
    return tuple(f"| {line[:_LONGEST_QUOTE]}" for line in lines)


def explain_exception(rank: int, error: Exception) -> Halt:
    """Why an exception ended a rank's work, when it shows no fault in the library. None of these is a finding."""
    if isinstance(error, RankproofError):
        return Halt("inconclusive", f"rank {rank} ({host_name()}) could not go on: {error}")
    bug = describe_internal_error(error)
    return Halt("inconclusive", f"on rank {rank}, {bug.summary}", details=bug.details)


def explain_start_failure(rank: int, error: Exception, traits: Traits) -> Halt:
    """Why the back end did not open."""
    if isinstance(error, JoinError):
        return Halt("inconclusive", str(error), missing=spans_of(error.missing), details=(*error.details, _WAIT_LONGER))
    if not isinstance(error, RuntimeError | OSError):
        return explain_exception(rank, error)
    text = f"rank {rank} ({host_name()}) could not join the job: {first_line(error)}"
    return Halt("inconclusive", text, details=traits.start_advice)


def explain_crash(rank: int, how: str, state: RankState[Trial], output: Sequence[str]) -> Halt:
    """A rank's process has ended. `how` follows the rank's name."""
    return _explain_loss([rank], how, state, output)


def explain_departure(gone: Collection[int], states: States) -> Halt:
    """Some ranks give no answer, and the library or the launcher has noticed too."""
    erred = [rank for rank, state in states.items() if state.error]
    sign = f"on rank {erred[0]}, the call raised {states[erred[0]].error}" if erred else "the launcher ended the job"
    return _explain_loss(gone, "left the job", _earliest(states), (sign, "the launcher's own messages may say how"))


def explain_stall(
    asked: Collection[int],
    states: States,
    waited: float,
    connect_advice: Sequence[str] = (),
    silent: str = "did not answer",
) -> Halt:
    """No rank has moved on for `waited` seconds. Those asked that are not in `states` gave no sign of life."""
    unheard = [rank for rank in asked if rank not in states]
    details = [f"{name_ranks(unheard)} {silent}"] if unheard else []
    if erred := {rank: state for rank, state in states.items() if state.error}:
        if unheard:
            return explain_departure(unheard, states)
        first = _earliest(erred)
        ranks = [rank for rank, state in erred.items() if state.step == first.step]
        return halt_in(first, "error", f"on {name_ranks(ranks)}, the call raised {first.error}", ranks)
    if refused := [rank for rank, state in states.items() if state.phase == Phase.RECOVERING]:
        return Halt("inconclusive", f"the library refused a call on {name_ranks(refused)}, and no later call returned")
    calling = {rank: state for rank, state in states.items() if state.in_call}
    if not calling:
        return _explain_absence(asked, states, waited, details)
    # Ranks that got through a call wait in a later one, so the earliest call is the one that broke.
    first = _earliest(calling)
    stuck = [rank for rank, state in calling.items() if state.step == first.step]
    expected = set(asked).intersection((first.task and first.task.case.group) or asked)
    behind = [rank for rank, state in states.items() if state.step < first.step and rank in expected]
    missing = sorted({*unheard, *behind})
    text = f"this call did not return within {spell_seconds(waited)} on {name_ranks(stuck)}"
    if missing:
        text += f"; {name_ranks(missing)} never arrived"
    elif any(calling[rank].phase == Phase.CONNECTING for rank in stuck):
        text += ", where the library may still be connecting"
        details += [f"it is the first of its kind on this group, which sets up connections; {_WAIT_LONGER}"]
        details += connect_advice
    elif through := sorted(expected.difference(stuck)):
        details.append(f"{name_ranks(through)} got through it, so a message was lost or is never sent")
    elif len(expected) > 1:
        details.append("every rank is alive and inside the call, so the call itself or a link is holding it up")
    return halt_in(first, "hang", text, stuck, missing, details)


def _earliest(states: States) -> RankState[Trial]:
    return min(states.values(), key=lambda state: state.step)


def _explain_loss(ranks: Collection[int], how: str, state: RankState[Trial], details: Sequence[str]) -> Halt:
    if state.task is None:
        text = f"{name_ranks(ranks)} {how} before the first case"
        return Halt("inconclusive", text, missing=spans_of(ranks), details=tuple(details))
    when = "in this call" if state.in_call or state.error else "after this call"
    return halt_in(state, "crash", f"{name_ranks(ranks)} {how} {when}", ranks, ranks, details)


def _explain_absence(asked: Collection[int], states: States, waited: float, details: Sequence[str]) -> Halt:
    """A stall in which no rank is inside a call."""
    waiting = {rank for rank, state in states.items() if state.phase in (Phase.EXCHANGING, Phase.CONNECTING)}
    missing = [rank for rank in asked if rank not in states]
    if waiting and not missing:
        missing = [rank for rank in asked if rank not in waiting]
    last = max(states.values(), key=lambda state: state.step, default=None)
    if last is None or last.task is None:
        text = f"{name_ranks(missing) if missing else 'some ranks'} did not join the job within {spell_seconds(waited)}"
        if missing and waiting:
            text += f"; {name_ranks(waiting)} did"
        return Halt("inconclusive", text, missing=spans_of(missing), details=(*details, _WAIT_LONGER))
    who = f"{name_ranks(missing)} never reported" if missing else "the ranks could not exchange their results"
    return halt_in(last, "hang", f"{who} after this call, within {spell_seconds(waited)}", waiting, missing, details)
