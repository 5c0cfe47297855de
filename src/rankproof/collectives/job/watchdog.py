"""Ends a job that another launcher started when a call hangs, with one report if the ranks can still be reached.

A rank in trouble alarms rank 0, which calls the roll and reports. If rank 0 is silent the last rank does so, and a
rank that hears from neither reports alone.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, Protocol, Self

import msgspec

from rankproof.backends.protocol import Backend, Mailbox
from rankproof.collectives.evidence import Failure, Halt
from rankproof.collectives.job.halts import (
    INTERRUPTED,
    OWN_WORK_SECONDS,
    Timeouts,
    explain_departure,
    explain_exception,
    explain_stall,
    explain_start_failure,
    patience,
)
from rankproof.collectives.run.heartbeat import Heartbeat, Phase, RankState
from rankproof.comm.mailbox import AsyncMailbox
from rankproof.jobs.joining import JoinError, host_name
from rankproof.jobs.launchers import local_size
from rankproof.jobs.quirks import drain_output, end_stopped_siblings, is_under_gforker, running_siblings
from rankproof.model.report import EXIT_STATUS
from rankproof.units import members, name_ranks

_TICK = 0.05
_RESTLESS_AFTER = 0.15
_SECONDS_TO_ANSWER = 2.0
# A launcher may kill the ranks a quarter of a second after it has signalled them, so what is known by then is stored.
_FIRST_ANSWERS = 0.08
_SECONDS_TO_STOP = 3.0
_SECONDS_TO_REPORT = 3.0


class Reporter(Protocol):
    """`pending` are the failures that single ranks saw and had not yet merged."""

    def keep(self, halt: Halt, pending: list[Failure]) -> None:
        """Store what will stand if this process is killed."""

    def report(self, halt: Halt, pending: list[Failure], *, alone: bool) -> int:
        """Give the last word, for all ranks or this one alone. Returns the exit status."""


@dataclass(frozen=True)
class _Answer:
    where: RankState
    idle: float
    signalled: float
    """Seconds since a signal asked this rank to stop, or 0."""
    halt: Halt | None
    pending: list[Failure]


@dataclass(frozen=True)
class _Call:
    """From the rank that leads: a request to answer or, with a status, to exit."""

    leader: int
    status: int | None = None
    missing: tuple[int, ...] = ()


class Watchdog:
    """A thread, because a blocked call releases the GIL but runs no signal handler."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        rank: int,
        size: int,
        timeouts: Timeouts,
        reporter: Reporter,
        *,
        owns_process: bool = True,
    ) -> None:
        self.size, self.timeouts = size, timeouts
        self.interrupts: Callable[[], int] = lambda: 0
        self.pending: list[Failure] = []
        self._heartbeat, self._rank = heartbeat, rank
        self._reporter, self._owns_process = reporter, owns_process
        self._abort: Callable[[int], NoReturn] = os._exit
        self._abort_ends_all = False
        self._courier: AsyncMailbox | None = None
        self._halt: Halt | None = None
        self._status: int | None = None
        # Counted in short steps, so that time in which the whole job was suspended is left out.
        self._clock, self._ticked = 0.0, time.monotonic()
        self._beat, self._moved_at = -1, 0.0
        self._signalled_at: float | None = None
        self._troubled_at: float | None = None
        self._asked_at = self._alarmed_at = self._listened_at = self._armed_at = -1e9
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._dismissed.set()
        self._thread.join()
        if self._courier is not None:
            self._courier.close(_SECONDS_TO_ANSWER)

    def abort_with(self, backend: Backend) -> None:
        if not is_under_gforker():
            self._abort = backend.abort
            self._abort_ends_all = any(library.name == "mpi4py" for library in backend.libraries)

    def connect(self, mailbox: Mailbox | None) -> None:
        self._courier = None if mailbox is None else AsyncMailbox(mailbox)

    def give_up(self, halt: Halt) -> NoReturn:
        """From the main thread, when it cannot go on."""
        self._halt = halt
        self._thread.join()
        self._abort(EXIT_STATUS["inconclusive"])

    def reported(self, status: int) -> None:
        """The verdict stands from here on: a hang on the way out only ends the process."""
        self._status = status

    @property
    def _window(self) -> float:
        return _SECONDS_TO_ANSWER + self.size / 500

    def _watch(self) -> None:
        try:
            self._keep_watch()
        except Exception as error:
            # With no watchdog the job could hang for ever, and the report itself may be what failed.
            halt = explain_exception(self._rank, error)
            try:
                self._reporter.report(halt, [], alone=self._rank != 0)
            except Exception:
                print(f"INCONCLUSIVE: {halt.text}", *halt.details, sep="\n", file=sys.stderr)
            drain_output()
            self._abort(EXIT_STATUS["inconclusive"])

    def _keep_watch(self) -> None:
        while self._tick():
            troubled = self._is_in_trouble()
            if self._status is not None:
                # Until rank 0 is done, it may still be writing the report.
                written = self._rank == 0 and self._heartbeat.phase == Phase.DONE
                limit = self.timeouts.call + (_SECONDS_TO_REPORT if written else OWN_WORK_SECONDS)
                if self._clock - self._moved_at > limit:
                    self._leave(self._status)
                continue
            alarmed = self._listen(troubled)
            if not (troubled or alarmed):
                self._troubled_at = None
                continue
            if self._troubled_at is None:
                self._troubled_at = self._clock
            self._act(self._clock - max(self._troubled_at, self._asked_at))
        if self._owns_process:
            faulthandler.cancel_dump_traceback_later()

    def _tick(self) -> bool:
        if self._dismissed.wait(_TICK):
            return False
        now = time.monotonic()
        self._clock, self._ticked = self._clock + min(now - self._ticked, 0.5), now
        if self._heartbeat.beat != self._beat:
            self._beat, self._moved_at = self._heartbeat.beat, self._clock
        if self._signalled_at is None and self.interrupts():
            self._signalled_at = self._clock - _TICK
        if self._owns_process and self._clock - self._armed_at > 1:
            # If a call hangs with the GIL held, no thread of ours runs. This shows where, and exits 1.
            self._armed_at = self._clock
            with suppress(OSError, ValueError, RuntimeError):
                limit = self._patience([self._heartbeat.read()]) + 30
                faulthandler.dump_traceback_later(limit, exit=True, file=sys.__stderr__ or 2)
        return True

    def _patience(self, ranks: list[RankState]) -> float:
        return patience(self.timeouts, ranks)

    def _is_in_trouble(self) -> bool:
        idle = self._clock - self._moved_at
        if self._halt is not None or (self._signalled_at is not None and idle > _RESTLESS_AFTER):
            return True
        return idle > _TICK and idle > self._patience([self._heartbeat.read()])

    def _listen(self, troubled: bool) -> bool:
        """Answers a roll call, and says whether another rank has raised the alarm."""
        restless = troubled or self._signalled_at is not None or self._clock - self._moved_at > _RESTLESS_AFTER
        pause = self.size / 2000 if restless else self._window / 4
        if self._courier is None or self._clock - self._listened_at < pause:
            return False
        self._listened_at = self._clock
        mail = self._courier.fetch(["call", "alarm"] if self._rank == 0 else ["call"])
        if "call" in mail:
            call = msgspec.json.decode(mail["call"], type=_Call)
            if call.status is not None:
                self._leave(call.status, call.missing, follows=True)
            self._asked_at = self._clock
            self._courier.send([call.leader], f"answer-{self._rank}", msgspec.json.encode(self._answer()))
        return "alarm" in mail

    def _act(self, unasked: float) -> None:
        """`unasked` is how long this rank has been in trouble with no word from a leader."""
        hurried = self._signalled_at is not None
        # A leader that has been heard from needs time to finish its roll call and to report.
        led = self._clock - self._asked_at < 4 * self._window + 2 * _SECONDS_TO_REPORT
        turn = self._window + (self._window + _SECONDS_TO_REPORT) * led
        if self._rank == 0:
            self._lead()
        elif self._courier is None:
            # Exiting sooner would make the launcher kill rank 0 before it has written the report.
            if unasked > _SECONDS_TO_REPORT:
                self._settle({self._rank: self._answer()}, {self._rank}, alone=True)
        elif self._rank == self.size - 1 and unasked > turn:
            self._lead()
        elif unasked > turn + self._window + _SECONDS_TO_REPORT:
            self._settle({self._rank: self._answer()}, {0, self._rank}, alone=True)
        elif self._clock - self._alarmed_at > self._window / 2:
            self._alarmed_at = self._clock
            self._courier.send([0], "alarm", b"")
        elif hurried and not led and self._rank == self.size - 1 and 0 < unasked - 2 * _FIRST_ANSWERS < 3 * _TICK:
            self._keep({self._rank: self._answer()}, [0])

    def _lead(self) -> None:
        answers = self._call_roll()
        if answers and self._status is None and not self._dismissed.is_set():
            # If nobody answers the last rank, the side channel has died with rank 0, and tells nothing of the rest.
            cut_off = self._courier is None or (self._rank and len(answers) == 1)
            self._settle(answers, {0, self._rank} if cut_off else set(range(self.size)), alone=False)
        for _ in range(int(self._window / 8 / _TICK)):
            self._tick()

    def _call_roll(self) -> dict[int, _Answer]:
        answers: dict[int, _Answer] = {}
        if self._courier is not None:
            topics = {f"answer-{rank}": rank for rank in range(self.size) if rank != self._rank}
            self._courier.send(list(topics.values()), "call", msgspec.json.encode(_Call(self._rank)))
            started, kept = self._clock, False
            while topics and self._clock - started < self._window and self._tick():
                for topic, message in self._courier.fetch(list(topics)).items():
                    answers[topics.pop(topic)] = msgspec.json.decode(message, type=_Answer)
                if self._rank and self._is_overruled():
                    return {}
                late = not topics or self._clock - started > _FIRST_ANSWERS
                if late and not kept and self._signalled_at is not None and self._status is None:
                    kept = True
                    self._keep(answers | {self._rank: self._answer()}, list(topics.values()))
        return answers | {self._rank: self._answer()}

    def _is_overruled(self) -> bool:
        """Whether rank 0 turns out to be there after all."""
        asked_at = self._asked_at
        self._listen(True)
        return self._asked_at != asked_at

    def _answer(self) -> _Answer:
        signalled = 0.0 if self._signalled_at is None else self._clock - self._signalled_at
        return _Answer(self._heartbeat.read(), self._clock - self._moved_at, signalled, self._halt, self.pending)

    def _keep(self, answers: dict[int, _Answer], unheard: list[int]) -> None:
        """So soon, a silent rank may only be slow, which makes no finding."""
        silent = Halt("silence", f"a signal ended the job, and {name_ranks(unheard)} did not answer")
        self._reporter.keep(silent if unheard else INTERRUPTED, _pending(answers))

    def _settle(self, answers: dict[int, _Answer], asked: set[int], *, alone: bool) -> None:
        """Ends the process, unless the job turns out to be slow and not stuck."""
        if (halt := self._judge(answers, asked)) is None:
            return
        status = self._reporter.report(halt, _pending(answers), alone=alone)
        drain_output()
        missing = members(halt.missing)
        if self._courier is not None and not alone:
            others = [rank for rank in answers if rank != self._rank]
            self._courier.send(others, "call", msgspec.json.encode(_Call(self._rank, status, missing)))
            self._courier.close(self._window / 2)
            time.sleep(8 * _TICK)  # The side channel may end with this process.
        self._leave(status, missing)

    def _judge(self, answers: dict[int, _Answer], asked: set[int]) -> Halt | None:
        heard = {rank: each.where for rank, each in sorted(answers.items())}
        unheard = sorted(asked.difference(heard))
        erred = any(where.error for where in heard.values())
        given = next((each.halt for _, each in sorted(answers.items()) if each.halt), None)
        signalled = max(each.signalled for each in answers.values())
        idle, limit = min(each.idle for each in answers.values()), self._patience(list(heard.values()))
        if given and given.kind == "unexplained":
            return given  # The side channel damages messages, so an unheard rank may well be alive.
        if unheard and (given or erred or (signalled and idle > self._window / 2)):
            started = any(where.trial for where in heard.values())
            return explain_departure(unheard, heard) if started or not given else given
        if given and not erred:
            return given
        if idle > limit and self._heartbeat.phase == Phase.CONNECTING and self._heartbeat.read().trial is None:
            return self._explain_slow_start(limit)
        if given or idle > limit:
            return explain_stall(asked, heard, limit)
        return INTERRUPTED if signalled > _SECONDS_TO_STOP and not erred else None

    def _explain_slow_start(self, waited: float) -> Halt:
        """Until the library has started there is no side channel, and only this host's processes can be counted."""
        here = running_siblings() | {self._rank}
        missing = set(range(self.size)) - here if local_size() == self.size or is_under_gforker() else set()
        return explain_start_failure(
            self._rank, JoinError(dict.fromkeys(here, host_name()), missing, self.size, waited)
        )

    def _leave(self, status: int, missing: tuple[int, ...] = (), *, follows: bool = False) -> NoReturn:
        end_stopped_siblings(missing)
        if follows and self._abort_ends_all:
            time.sleep(20 * _TICK)  # The leader's abort ends us too, with one message and not one a rank.
        # An abort that itself hangs, with the GIL held, must not keep the job alive.
        faulthandler.dump_traceback_later(_SECONDS_TO_REPORT, exit=True, file=os.open(os.devnull, os.O_WRONLY))
        self._abort(status)


def _pending(answers: dict[int, _Answer]) -> list[Failure]:
    return [failure for each in answers.values() for failure in each.pending]
