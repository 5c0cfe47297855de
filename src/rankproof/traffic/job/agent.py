"""The guard's thread on one rank: it answers the other ranks, watches the clock, and sees this rank out of the job."""

import asyncio
import os
import time
import traceback
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from typing import Any

from rankproof.comm.network import Silence
from rankproof.errors import RankproofError
from rankproof.interception.script import flush_files
from rankproof.model.guard import GuardFinding
from rankproof.model.report import EXIT_STATUS
from rankproof.progress import Progress
from rankproof.traffic.checks.calls import tree_children, tree_parent
from rankproof.traffic.checks.tree import AllClear, TallyBatch
from rankproof.traffic.explain.roll import ScriptEnding
from rankproof.traffic.explain.stalls import SECONDS_TO_SPEAK
from rankproof.traffic.job.checker import CallChecker
from rankproof.traffic.job.joining import SECONDS_TO_JOIN
from rankproof.traffic.job.log import CallLog, GuardThread
from rankproof.traffic.job.messages import (
    SECONDS_TO_ANSWER,
    Acknowledged,
    Alarm,
    Announcement,
    AskEvidence,
    AskRoll,
    Closing,
    FailureAlarm,
    GuardChannel,
    Posted,
    Question,
    Reply,
    StallAlarm,
    SubtreeTotals,
)
from rankproof.traffic.job.reporter import SECONDS_FOR_CALLBACKS, JobReporter
from rankproof.traffic.options import GuardOptions
from rankproof.traffic.totals import JobTotals
from rankproof.units import members, name_ranks, spell_seconds

Callback = Callable[[GuardFinding], object]

_TICK = 0.05
_TICK_WHEN_LEAVING = 0.005
_SECONDS_BETWEEN_QUESTIONS = 1.0
_SECONDS_BETWEEN_TOTALS = 1.0
_FIRST_STALL_ALARM = 5.0
# An alarm's answer comes after a roll call, the callbacks and the closing.
_SECONDS_FOR_AN_ALARM = SECONDS_FOR_CALLBACKS + 4 * SECONDS_TO_ANSWER
# How long a rank whose script has ended stays for those below it in the job's tree.
SECONDS_TO_STAY = 60.0
# Lets the answer to a `Closing` leave, and every rank hear it before a launcher sees the first exit.
_SECONDS_TO_EXIT = 0.1
_SECONDS_TO_FLUSH = 5.0


class GuardAgent:
    """The event loop's side of one rank's guard."""

    def __init__(
        self,
        log: CallLog,
        channel: GuardChannel,
        options: GuardOptions,
        progress: Progress,
        callbacks: Sequence[Callback],
    ) -> None:
        self._log, self._channel, self._options, self._callbacks = log, channel, options, callbacks
        self.checker = CallChecker(log, channel, options, self.start, self.raise_alarm)
        self.reporter = JobReporter(channel, options, progress, self._totals)
        self._tasks: set[asyncio.Task[None]] = set()
        self._children = tree_children(channel.rank, channel.size)
        self._below: dict[int, SubtreeTotals] = {}
        self._posted: JobTotals | None = None
        self._next_totals = 0.0
        self._is_closed = False
        self._has_stall_news = asyncio.Event()
        self._alarm_at: float | None = None
        """The length of a wait at which to raise the next alarm. None until one has been raised."""

    async def run(self, on_tick: Callable[[], None]) -> None:
        await self._channel.serve(self._handle)
        self.start(self._check_links())
        self.start(self._pass_stalls_up())
        while self._log.is_active:
            self.checker.digest()
            on_tick()
            self._watch_waits()
            if time.monotonic() >= self._next_totals:
                self._post_totals()
            self.reporter.keep_current()
            await asyncio.sleep(_TICK)

    @property
    def has_everyone(self) -> bool:
        """Whether all the ranks below this one have joined."""
        return len(self._below) == len(self._children) and (
            self._channel.rank > 0 or self._totals().ranks == self._channel.size
        )

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        """Run something in the background. Its exception goes to the loop's handler."""

        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            task.result()

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(done)

    async def raise_alarm(self, alarm: Alarm) -> None:
        """Tell the first rank that answers, and wait until it has dealt with it."""
        for rank in range(self._channel.rank):
            if not isinstance(await self._channel.ask(rank, Acknowledged()), Silence):
                await self._channel.ask(rank, alarm, _SECONDS_FOR_AN_ALARM)
                return
        if not self._is_closed:
            await self.reporter.hear(alarm)

    async def leave(self, ending: ScriptEnding) -> None:
        """See this rank out, once its script has ended."""
        self._log.ending = ending
        if ending.status or self._log.failed_wait:
            self._post_totals()
            await self.raise_alarm(FailureAlarm(self._channel.rank, ending))
            return
        self._post_totals()
        await self._wait_for_children()
        self.checker.give_up()
        self._post_totals(is_last=True)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._channel.network.flush(), SECONDS_TO_ANSWER)
        await self._finish_report()

    async def _check_links(self) -> None:
        """Stand down if a neighbour cannot be reached from the start, as behind a firewall. Later that means death."""
        rank = self._channel.rank
        neighbours = [*self._children, *([tree_parent(rank)] if rank else [])]
        replies = await self._channel.ask_each(neighbours, Acknowledged(), SECONDS_TO_JOIN)
        await asyncio.sleep(SECONDS_TO_ANSWER)  # For the last word of a rank whose script has ended already.
        for other, reply in zip(neighbours, replies, strict=True):
            if isinstance(reply, Silence) and (other < rank or other in self._busy_children()):
                place = self._channel.network.describe(other)
                raise RankproofError(f"the guard of rank {other} cannot be reached at {place}: {reply.value}")

    async def _pass_stalls_up(self) -> None:
        """Tell the reporter of long waits by way of the tree, so that a whole subtree's alarms become one."""
        while await self._has_stall_news.wait():
            self._has_stall_news.clear()
            rank = self._channel.rank
            if not rank or isinstance(await self._channel.ask(tree_parent(rank), StallAlarm()), Silence):
                await self.raise_alarm(StallAlarm())
            await asyncio.sleep(_SECONDS_BETWEEN_QUESTIONS)

    async def _wait_for_children(self) -> None:
        deadline, next_question = time.monotonic() + SECONDS_TO_STAY, time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
        while (busy := self._busy_children()) and self._log.is_active and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_WHEN_LEAVING)
            if time.monotonic() >= next_question:
                replies = await self._channel.ask_each(busy, Acknowledged())
                next_question = time.monotonic() + _SECONDS_BETWEEN_QUESTIONS
                if all(reply is Silence.GONE for reply in replies):
                    break

    def _busy_children(self) -> list[int]:
        return [child for child in self._children if child not in self._below or not self._below[child].is_last]

    async def _finish_report(self) -> None:
        if self._channel.rank:
            await self.reporter.finish("rank 0 did not answer, so this is only a part of the job's report")
            return
        absent = sorted(set(range(self._channel.size)) - set(members(self._totals().ended)))
        replies = await self._channel.ask_each(absent, Acknowledged())
        gone = [rank for rank, reply in zip(absent, replies, strict=True) if isinstance(reply, Silence)]
        doubt = f"{name_ranks(gone)} left without a word" if gone else ""
        running = sorted(set(absent) - set(gone))
        late = f"{name_ranks(running)} still ran {spell_seconds(SECONDS_TO_STAY)} after rank 0, and went on unguarded"
        await self.reporter.finish(doubt, *([late] if running else []))

    async def _handle(self, message: Question | Posted) -> Reply | None:
        match message:
            case TallyBatch() | AllClear():
                self.checker.receive(message)
                return None
            case SubtreeTotals():
                before, after = self._below.get(message.rank), message.totals
                self._below[message.rank] = message
                if before is None or before.totals.ranks != after.ranks or before.totals.ended != after.ended:
                    self._post_totals()
                return None
            case AskEvidence():
                return self.checker.evidence(message) or Acknowledged()
            case AskRoll():
                self.checker.digest()
                answer = self._log.answer_roll()
                answer.non_finite = self.checker.non_finite
                return answer
            case Announcement(finding, stops):
                await self._hear_finding(finding, stops)
            case StallAlarm():
                self._has_stall_news.set()
            case Closing(stops):
                self._is_closed, self._log.is_active = True, False
                self.checker.wake()
                if stops:
                    self._halt(_SECONDS_TO_EXIT)
            case Acknowledged():
                pass
            case _:
                await self.reporter.hear(message)
        return Acknowledged()

    async def _hear_finding(self, finding: GuardFinding, stops: bool) -> None:
        def call_back() -> None:
            for callback in self._callbacks:
                try:
                    callback(finding)
                except (Exception, SystemExit):
                    traceback.print_exc()

        if stops:
            self._halt(_SECONDS_FOR_AN_ALARM)  # In case the rank that reports never gets to the closing.
        if self._callbacks:
            (thread := GuardThread(target=call_back, name="rankproof callback", daemon=True)).start()
            deadline = time.monotonic() + SECONDS_FOR_CALLBACKS
            while thread.is_alive() and time.monotonic() < deadline:
                await asyncio.sleep(_TICK_WHEN_LEAVING)

    def _halt(self, seconds: float) -> None:
        """End the process without the script's own handlers, which might save the damaged state."""

        def end() -> None:
            # A thread that is held in a write may have a file's lock.
            (flushing := GuardThread(target=flush_files, daemon=True)).start()
            flushing.join(_SECONDS_TO_FLUSH)
            os._exit(EXIT_STATUS["fail"])

        self._log.is_halted = True
        self.checker.wake()
        asyncio.get_running_loop().call_later(seconds, end)

    def _watch_waits(self) -> None:
        """Raise an alarm as a wait grows, less and less often, and once more when it has ended."""
        seconds, timeout = self._log.longest_wait(), self._options.timeout or float("inf")
        first = min(_FIRST_STALL_ALARM, timeout)
        if seconds >= (self._alarm_at or first):
            # Just after the wait is worth a word, at the timeout and once more after it, and whenever it has doubled.
            moments = (SECONDS_TO_SPEAK + SECONDS_TO_ANSWER, timeout, timeout + SECONDS_TO_ANSWER, 2 * seconds)
            self._alarm_at = min(moment for moment in moments if moment > seconds)
            self._has_stall_news.set()
        elif self._alarm_at is not None and seconds < first:
            self._alarm_at = None
            self._has_stall_news.set()

    def _totals(self) -> JobTotals:
        """Of this rank and all below it."""
        counter, log, rank = self.checker.counter, self._log, self._channel.rank
        own = JobTotals(
            steps=max(log.step - 1, 0),
            trains=log.step > 0 or log.has_unwatched_optimizer,
            coverage=counter.rows(),
            failed=counter.failed,
            lost=counter.lost,
            ended=((rank, rank + 1),) if log.ending and not log.ending.status else (),
            notes=tuple(log.notes),
        )
        return sum((below.totals for below in self._below.values()), own)

    def _post_totals(self, *, is_last: bool = False) -> None:
        self._next_totals = time.monotonic() + _SECONDS_BETWEEN_TOTALS
        if self._channel.rank and ((totals := self._totals()) != self._posted or is_last):
            self._posted = totals
            self._channel.post(tree_parent(self._channel.rank), SubtreeTotals(self._channel.rank, totals, is_last))
