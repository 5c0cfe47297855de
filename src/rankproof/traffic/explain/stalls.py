"""Who is waiting in which call, and who never came.

A long wait alone is no fault: one rank may be saving or evaluating. It is one when the ranks that it needs cannot come.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from rankproof.comm.network import Silence
from rankproof.model.culprit import undecided
from rankproof.model.guard import GuardFinding
from rankproof.model.hosts import Hosts
from rankproof.model.sweep import Blame
from rankproof.traffic.explain.roll import RollAnswer, WaitingCall
from rankproof.traffic.explain.words import describe_moment, distinct, guard_finding
from rankproof.traffic.explain.wrong_calls import explain_forms
from rankproof.units import members, name_ranks, spell_seconds

SECONDS_TO_SPEAK = 30.0
"""After so long a wait is worth a line in the log, and ranks that wait for each other are in a deadlock."""

# Shorter waits are those of a job that is moving.
_SECONDS_TO_COUNT = 1.0
_LINES_SHOWN = 6

Roll = Mapping[int, RollAnswer | Silence]


@dataclass(frozen=True)
class Stall:
    finding: GuardFinding
    seconds: float
    """The longest wait."""
    cannot_end: bool
    has_failed: bool
    """Whether some rank's library has given up."""


def explain_stall(roll: Roll, hosts: Hosts, has_failed_script: bool = False) -> Stall | None:
    """None if nobody has waited for long. Once a script has failed, any wait counts."""
    answers = {rank: answer for rank, answer in roll.items() if isinstance(answer, RollAnswer)}
    shortest = 0.0 if has_failed_script else _SECONDS_TO_COUNT
    waits = {
        rank: max(long, key=lambda wait: (wait.blocks, wait.seconds))
        for rank, answer in answers.items()
        if (long := [wait for wait in answer.waits if wait.seconds >= shortest or wait.error])
    }
    if not waits:
        return None
    meetings: dict[tuple[str, int], dict[int, WaitingCall]] = defaultdict(dict)
    for rank, wait in waits.items():
        meetings[wait.series, wait.number][rank] = wait
    seconds, has_failed = max(wait.seconds for wait in waits.values()), any(wait.error for wait in waits.values())
    absent = {}
    for key, present in meetings.items():
        wait = next(iter(present.values()))
        if wait.op not in ("send", "recv") and len({wait.form for wait in present.values()}) > 1:
            forms = {rank: (wait.form, wait.site) for rank, wait in present.items()}
            return Stall(explain_forms(forms, hosts, wait.step, wait.number), seconds, True, has_failed)
        absent[key] = [
            rank
            for rank in members(wait.members)
            if rank not in answers or answers[rank].issued.get(wait.series, 0) <= wait.number
        ]
    missing = sorted({rank for ranks in absent.values() for rank in ranks})
    causes = tuple(rank for rank in missing if rank not in waits)
    if causes:
        cannot_end = all(_cannot_come(roll[rank]) for rank in causes)
    else:
        is_deadlock = all(absent.values()) and all(wait.blocks for wait in waits.values())
        cannot_end = is_deadlock and min(wait.seconds for wait in waits.values()) >= SECONDS_TO_SPEAK
    first = max(meetings, key=lambda key: not set(absent[key]).isdisjoint(causes))
    lines = [_describe_meeting(present, absent[key]) for key, present in meetings.items()]
    wait, opening = next(iter(meetings[first].values())), lines.pop(list(meetings).index(first))
    finding = guard_finding(
        "hang",
        "the ranks wait for each other" if missing else f"{wait.op} does not end",
        opening,
        _blame(causes, missing, roll, hosts),
        *lines[:_LINES_SHOWN],
        *_whereabouts(causes, roll)[:_LINES_SHOWN],
        *distinct(f"the library raised: {wait.error}" for wait in waits.values() if wait.error)[:1],
        op=wait.op,
        step=wait.step or None,
        call=wait.number + 1,
        sites=distinct(wait.site for wait in waits.values()),
        ranks=tuple(sorted(waits)),
        missing=causes or tuple(missing),
    )
    return Stall(finding, seconds, cannot_end, has_failed)


def _cannot_come(answer: RollAnswer | Silence) -> bool:
    return answer.ending is not None if isinstance(answer, RollAnswer) else answer is Silence.GONE


def _describe_meeting(present: Mapping[int, WaitingCall], absent: Collection[int]) -> str:
    wait = max(present.values(), key=lambda wait: wait.seconds)
    waited = f"{name_ranks(present)} waited {spell_seconds(wait.seconds)} in {wait.op} at {wait.site}"
    others = f"{name_ranks(absent)} never came" if absent else "every rank has come"
    return f"{waited}, {describe_moment(wait.step, wait.number)}; {others}"


def _whereabouts(ranks: Collection[int], roll: Roll) -> list[str]:
    alike: dict[str, list[int]] = defaultdict(list)
    for rank in ranks:
        match roll[rank]:
            case RollAnswer(ending=None, site=site):
                alike[f"it is at {site}"].append(rank)
            case RollAnswer(ending=ending) if ending:
                alike[ending.text].append(rank)
            case Silence.GONE:
                alike["its process has gone without a word, as after SIGKILL or a segmentation fault"].append(rank)
            case _:
                alike["it does not answer: it is stopped, cut off, or in a call that holds the GIL"].append(rank)
    return [f"{name_ranks(ranks)}: {words}" for words, ranks in alike.items()]


def _blame(causes: tuple[int, ...], missing: Collection[int], roll: Roll, hosts: Hosts) -> Blame:
    if not causes:
        if missing:
            return undecided("each rank that is missing from one call is waiting in another")
        return undecided("all the ranks are in the call, which points to the network or the library")
    if any(isinstance(roll[rank], RollAnswer) for rank in causes):
        return hosts.blame("rank", causes, f"{hosts.lead(*causes)} never came to a call")
    return hosts.blame_missing(causes, died=all(roll[rank] is Silence.GONE for rank in causes))
