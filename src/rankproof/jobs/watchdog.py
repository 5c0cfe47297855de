"""Decides when a job that another launcher started is stuck, and which rank says so.

Nobody watches such a job from outside, so every rank has a watchdog. A rank in trouble alarms rank 0, which calls the
roll, judges the answers and tells the others to exit. If rank 0 is silent the last rank does so, and a rank that hears
from neither judges alone. The job thus ends with one report if the ranks can still reach each other, and with at least
one if they cannot.

    WATCHING --trouble--> ALARMED --its turn--> CALLING_ROLL --only slow--> RESTING --> WATCHING or ALARMED
                             |                       |
                             +--no leader--> exit <--+--stuck          any state --verdict given--> REPORTED

`Watchdog` reads no clock, starts no thread and ends no process: `watchdog_thread.py` does those.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, Protocol, TypeVar

import msgspec

from rankproof.jobs.heartbeat import OWN_WORK_SECONDS

Status = TypeVar("Status")

SECONDS_TO_REPORT = 3.0
"""A launcher kills the rest when one rank exits, so those with nothing to say leave this long to the one that has."""
# After this long in one place a rank listens more often, and a signal is taken to have found it stuck.
_SLOW_SECONDS = 0.15
_SECONDS_TO_ANSWER = 2.0
# What one store can serve, which stretches the window of a large job.
_ANSWERS_A_SECOND = 500
# Enough that no roll call goes unheard, and that no alarm stays lost for as long as the leader's turn.
_POLLS_A_WINDOW, _ALARMS_A_WINDOW = 4, 2
# The share of a window for which a leader rests, so that the ranks of a slow job are not asked without a break.
_REST = 1 / 8
_LEADERS = 2
"""Rank 0, and then the last rank."""
# A launcher may kill the ranks a quarter of a second after it has signalled them, so what is known by then is stored.
_FIRST_ANSWERS = 0.08


class State(Enum):
    WATCHING = auto()
    ALARMED = auto()
    """In trouble, and waiting for a leader's roll call or for its own turn to lead."""
    CALLING_ROLL = auto()
    RESTING = auto()
    """A roll call found the job slow and not stuck, or found another leader."""
    REPORTED = auto()
    """The verdict stands: a hang on the way out only ends the process."""


@dataclass(frozen=True)
class Answer(Generic[Status]):
    """One rank's answer to a roll call."""

    status: Status
    idle: float
    """Seconds since it last moved on."""
    signalled: float | None
    """Seconds since a signal asked it to stop."""


@dataclass(frozen=True)
class RollCall(Generic[Status]):
    """What a roll call found. The answers are by rank, and include that of the rank which called it."""

    answers: Mapping[int, Answer[Status]]
    asked: Collection[int]
    """The ranks whose silence means something."""
    window: float
    """The seconds that they had to answer."""
    alone: bool = False
    """Whether this rank speaks only for itself."""

    @property
    def silent(self) -> list[int]:
        return sorted(set(self.asked).difference(self.answers))


@dataclass(frozen=True)
class Exit:
    """An order to end the process."""

    status: int
    missing: tuple[int, ...] = ()
    """The ranks that never arrived, which the launcher may still be waiting for."""


@dataclass(frozen=True)
class _LeaderMessage:
    """From the rank that leads: to answer the roll call, or to exit."""

    leader: int
    exit: Exit | None = None


class Watched(Protocol[Status]):
    """One rank's work, as its watchdog sees it. The watchdog's thread calls all of these."""

    @property
    def status_type(self) -> type[Status]: ...

    def beat(self) -> int:
        """A number that changes whenever the rank moves on."""

    def patience(self) -> float:
        """How many seconds the rank may stay where it is. 0 if it has given up."""

    def interrupted(self) -> bool: ...

    def status(self) -> Status:
        """What the leader needs to know of this rank."""

    def keep(self, roll_call: RollCall[Status]) -> None:
        """Store what will stand if the launcher kills this process now. A silent rank may only be slow."""

    def judge(self, roll_call: RollCall[Status]) -> Exit | None:
        """Give the job's report, or return None if it is only slow."""


class SideChannel(Protocol):
    """A mailbox that never blocks."""

    def send(self, ranks: Iterable[int], topic: str, message: bytes) -> None: ...

    def fetch(self, topics: list[str]) -> dict[str, bytes]: ...


class Watchdog(Generic[Status]):
    """Call `step` many times a second. Until `channel` is set, no other rank can be asked."""

    def __init__(self, watched: Watched[Status], rank: int, size: int) -> None:
        self.state = State.WATCHING
        self.size = size
        self.channel: SideChannel | None = None
        self.led_exit = False
        """Whether this rank gave the order to exit, as opposed to following one."""
        self._watched, self._rank = watched, rank
        self._now = self._entered_at = 0.0
        self._beat, self._moved_at = watched.beat(), 0.0
        self._signalled_at: float | None = None
        self._troubled_at = 0.0
        self._asked_at = self._alarmed_at = self._listened_at = -float("inf")
        self._answers: dict[int, Answer[Status]] = {}
        self._has_kept = False
        self._reported: tuple[Exit, float] | None = None

    def reported(self, status: int, seconds: float = OWN_WORK_SECONDS) -> None:
        """From the main thread: the verdict is known. Exit with it if the rank now stays in one place this long."""
        self._reported = Exit(status), seconds

    @property
    def window(self) -> float:
        """The seconds that the ranks have to answer a roll call."""
        return _SECONDS_TO_ANSWER + self.size / _ANSWERS_A_SECOND

    def step(self, now: float) -> Exit | None:
        """Act on the time and the mail. Returns an order if the process must end."""
        self._now = now
        if (beat := self._watched.beat()) != self._beat:
            self._beat, self._moved_at = beat, now
        if self._signalled_at is None and self._watched.interrupted():
            self._signalled_at = now
        if self._reported is not None:
            self.state = State.REPORTED
            order, seconds = self._reported
            return order if self._idle > seconds else None
        if self.state is State.RESTING and now - self._entered_at < self.window * _REST:
            return None
        troubled = self._is_in_trouble()
        mail = self._listen(eagerly=troubled or self.state is State.CALLING_ROLL)
        if "request" in mail:
            request = msgspec.json.decode(mail["request"], type=_LeaderMessage)
            if request.exit is not None:
                return request.exit
            self._answer_leader(request.leader)
        if self.state is State.CALLING_ROLL:
            return self._collect_answers()
        if not troubled and "alarm" not in mail:
            self.state = State.WATCHING
            return None
        if self.state is State.WATCHING:
            self._troubled_at = now
        self.state = State.ALARMED
        return self._escalate()

    @property
    def _idle(self) -> float:
        return self._now - self._moved_at

    def _enter(self, state: State) -> None:
        self.state, self._entered_at = state, self._now

    def _is_in_trouble(self) -> bool:
        if self._signalled_at is not None and self._idle > _SLOW_SECONDS:
            return True
        return self._idle > 0 and self._idle > self._watched.patience()

    def _listen(self, *, eagerly: bool) -> dict[str, bytes]:
        """Fetch the mail, but seldom while all is well: in a large job, every rank's polls go to one store."""
        eagerly = eagerly or self._signalled_at is not None or self._idle > _SLOW_SECONDS
        pause = (self.size / _ANSWERS_A_SECOND if eagerly else self.window) / _POLLS_A_WINDOW
        if self.channel is None or self._now - self._listened_at < pause:
            return {}
        self._listened_at = self._now
        return self.channel.fetch(["request", "alarm"] if self._rank == 0 else ["request"])

    def _own_answer(self) -> Answer[Status]:
        signalled = None if self._signalled_at is None else self._now - self._signalled_at
        return Answer(self._watched.status(), self._idle, signalled)

    def _answer_leader(self, leader: int) -> None:
        assert self.channel is not None
        self._asked_at = self._now
        self.channel.send([leader], f"answer-{self._rank}", msgspec.json.encode(self._own_answer()))
        if self.state is State.CALLING_ROLL and self._rank != 0:
            self._enter(State.RESTING)  # Rank 0 is there after all.

    def _escalate(self) -> Exit | None:
        """In trouble: lead if it is this rank's turn, judge alone if nobody's turn is left, or else raise the alarm."""
        if self._rank == 0:
            return self._call_roll()
        unasked = self._now - max(self._troubled_at, self._asked_at)
        if self.channel is None:
            # Exiting sooner would make the launcher kill rank 0 before it has written the report.
            return self._judge({}, {self._rank}, alone=True) if unasked > SECONDS_TO_REPORT else None
        # Each leader in turn has time to call the roll and to report. One that has been heard from has not had it yet.
        turn = self.window + SECONDS_TO_REPORT
        has_leader = self._now - self._asked_at < _LEADERS * (turn + self.window)
        last_ranks_turn = self.window + turn if has_leader else self.window
        is_last = self._rank == self.size - 1
        if is_last and unasked > last_ranks_turn:
            return self._call_roll()
        if unasked > last_ranks_turn + turn:
            return self._judge({}, {0, self._rank}, alone=True)
        if self._now - self._alarmed_at > self.window / _ALARMS_A_WINDOW:
            self._alarmed_at = self._now
            self.channel.send([0], "alarm", b"")
        if is_last and not has_leader and unasked > 2 * _FIRST_ANSWERS:
            self._keep_once({}, {0, self._rank})
        return None

    def _call_roll(self) -> Exit | None:
        if self.channel is None:
            self._enter(State.RESTING)
            return self._judge({}, {self._rank})
        self._enter(State.CALLING_ROLL)
        self._answers, self._has_kept = {}, False
        self.channel.send(self._others(), "request", msgspec.json.encode(_LeaderMessage(self._rank)))
        return None

    def _others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self._rank]

    def _collect_answers(self) -> Exit | None:
        assert self.channel is not None
        topics = {f"answer-{rank}": rank for rank in self._others() if rank not in self._answers}
        answer_type = Answer[self._watched.status_type]  # type: ignore[name-defined]
        for topic, message in self.channel.fetch(list(topics)).items():
            self._answers[topics.pop(topic)] = msgspec.json.decode(message, type=answer_type)
        waited = self._now - self._entered_at
        if not topics or waited > _FIRST_ANSWERS:
            self._keep_once(self._answers, range(self.size))
        if topics and waited < self.window:
            return None
        self._enter(State.RESTING)
        # If nobody answers the last rank, the side channel has died with rank 0, and tells nothing of the rest.
        cut_off = self._rank != 0 and not self._answers
        order = self._judge(self._answers, {0, self._rank} if cut_off else range(self.size))
        if order is not None:
            self.channel.send(list(self._answers), "request", msgspec.json.encode(_LeaderMessage(self._rank, order)))
        return order

    def _roll_call(
        self, answers: Mapping[int, Answer[Status]], asked: Collection[int], *, alone: bool = False
    ) -> RollCall[Status]:
        everyone = {**answers, self._rank: self._own_answer()}
        return RollCall(dict(sorted(everyone.items())), asked, self.window, alone)

    def _keep_once(self, answers: Mapping[int, Answer[Status]], asked: Collection[int]) -> None:
        """After a signal, the launcher's SIGKILL may come before the roll call has ended."""
        if self._signalled_at is not None and not self._has_kept:
            self._has_kept = True
            self._watched.keep(self._roll_call(answers, asked))

    def _judge(
        self, answers: Mapping[int, Answer[Status]], asked: Collection[int], *, alone: bool = False
    ) -> Exit | None:
        order = self._watched.judge(self._roll_call(answers, asked, alone=alone))
        self.led_exit = order is not None
        return order
