"""The guard of one rank, as the script's threads see it. Nothing here raises into the script."""

import asyncio
import os
import threading
import time
import zlib
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from rankproof.backends.traits import Traits
from rankproof.errors import RankproofError, first_line
from rankproof.interception import sites
from rankproof.model.guard import GuardReport
from rankproof.progress import Progress
from rankproof.traffic.checks.calls import CallForm, CallSeries, WatchedCall
from rankproof.traffic.checks.tree import MOST_OPEN_CALLS
from rankproof.traffic.explain.roll import ScriptEnding
from rankproof.traffic.job.agent import SECONDS_TO_STAY, Callback, GuardAgent
from rankproof.traffic.job.log import CallLog, GuardThread, OpenWait, main_thread_site
from rankproof.traffic.job.messages import GuardChannel, StandDownAlarm
from rankproof.traffic.options import GuardOptions
from rankproof.traffic.unguarded import UNGUARDED_RANKS, describe_trouble, stood_down_report

# How long a step or a save waits for the verdict on the calls before it.
_PATIENCE = 5.0
_PATIENCE_AFTER_AN_ERROR = 1.0
# After waiting in vain the guard lets the job run on for this long, and each further time for twice as long.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 30.0, 600.0
_MOST_UNSETTLED_CALLS = MOST_OPEN_CALLS // 4

T = TypeVar("T")


class FrameworkWatch(Protocol):
    """What the guard needs from the watcher of a framework's calls."""

    def collect(self, before_step: int, seconds: float) -> bool:
        """On a script's thread: submit the calls from before this step. False if their digests take too long."""

    def poll(self) -> None:
        """On the guard's thread, many times a second."""

    def close(self) -> None:
        """Submit whatever is left, since the script has ended."""

    def ruined_parameters(self) -> list[str]:
        """The names of the trained parameters that are no longer finite."""


class RankGuard:
    """Numbers the calls, hands them to the guard's thread, and holds the script where it must wait for a verdict."""

    def __init__(
        self, rank: int, options: GuardOptions, progress: Progress, callbacks: Sequence[Callback], watch: FrameworkWatch
    ) -> None:
        self.rank, self.options, self.log = rank, options, CallLog()
        self.has_joined = threading.Event()
        """Set once the guard has no more need of the job's store, or has given up."""
        self._progress, self._callbacks, self._watch = progress, callbacks, watch
        self._loop = asyncio.new_event_loop()
        self._agent: GuardAgent | None = None
        self._pid = os.getpid()
        self._settling = threading.Lock()
        self._settler: int | None = None
        """The thread that holds that lock. It may import a module meanwhile, and so write a file."""
        # Counts of calls: all so far, and those at the last wait for verdicts.
        self._submitted = self._settled = 0
        self._last_save = (0, 0)
        """The count of calls and the step at the last save. Until one changes, a save has nothing to wait for."""
        self._backoff, self._backoff_ends = _FIRST_BACKOFF, 0.0
        self._report: GuardReport | None = None
        self._trouble: BaseException | None = None
        self._has_told_of_trouble = threading.Event()

    def start(self, join: Callable[[], GuardChannel]) -> None:
        """Start the guard's thread, which first calls `join`."""
        os.register_at_fork(after_in_child=lambda: setattr(self.log, "is_active", False))
        GuardThread(target=self._run, args=(join,), name="rankproof guard", daemon=True).start()

    def pair(self, name: str, sender: int, receiver: int) -> CallSeries:
        """The messages from one rank to another. In their form, the sender is the root."""
        return self.series(f"{name}/pair", (receiver, sender))

    def series(self, name: str, members: Sequence[int]) -> CallSeries:
        """The series of this name and these members. Groups of other members may have the same name."""
        key = f"{name}:{zlib.crc32(repr(tuple(members)).encode()):x}"
        if (series := self.log.series.get(key)) is None:
            series = self.log.series[key] = CallSeries(key, tuple(members), members.index(self.rank))
        return series

    def draft(
        self, series: CallSeries, form: CallForm, library: Traits | None, site: str, ahead: int = 0
    ) -> WatchedCall:
        """The record of a series' next call, or of one so many after that. It counts only once it is issued."""
        number = series.issued + ahead
        is_sampled = series.is_sampled(number, self.options.every, self.options.seed)
        return WatchedCall(series, number, form, self.log.step, site, library, is_sampled, started=time.monotonic())

    def issue(self, call: WatchedCall) -> None:
        """Give a call its place in its series, which for a lazy call is known only once it has run."""
        series, was_sampled = call.series, call.is_sampled
        call.number, series.issued = series.issued, series.issued + 1
        call.is_sampled = series.is_sampled(call.number, self.options.every, self.options.seed)
        if not was_sampled:
            call.unchecked = "it ran out of its order, and missed the sample"

    def before_call(self) -> str:
        """Hold the script if the job is to stop, or is far ahead of the checks. Returns the call's site."""
        self.hold_if_halted()
        if self._submitted - self._settled >= _MOST_UNSETTLED_CALLS and not self._settling.locked():
            self._settle(is_save=False)
        site = sites.site()
        # A device's backward pass runs on a thread with no frames of the script's.
        return main_thread_site() if site == sites.UNKNOWN_SITE else site

    def begin_wait(self, waiter: object, call: WatchedCall, *, blocks: bool = True) -> None:
        """Note that something waits for this call, for when the ranks are asked where they are."""
        self.log.waits[id(waiter)] = OpenWait(call, time.monotonic(), threading.get_ident() if blocks else None)

    def end_wait(self, waiter: object, error: BaseException | None = None) -> None:
        wait = self.log.waits.pop(id(waiter), None)
        if wait is not None and isinstance(error, Exception):
            wait.error = first_line(error) or type(error).__name__
            self.log.failed_wait = wait
            self.hold_if_halted()  # A rank that was stopped first has closed its connections.

    def wait_in(self, call: WatchedCall, wait: Callable[[], T]) -> T:
        """Run the library's own wait for a call."""
        self.begin_wait(wait, call)
        try:
            result = wait()
        except BaseException as error:
            self.end_wait(wait, error if isinstance(error, RuntimeError) else None)
            raise
        self.end_wait(wait)
        self.log.failed_wait = None
        return result

    def safely(self, work: Callable[..., T], *args: Any) -> T | None:
        """Run our own code on a script's thread, and stand down if it fails."""
        try:
            return work(*args)
        except Exception as error:
            self.stand_down(error)
            return None

    def submit(self, call: WatchedCall) -> None:
        """Hand over a call whose digests are on the host."""
        if self.log.is_active:
            self.log.finished.append(call)
            self._submitted += 1

    def before_step(self) -> None:
        """Let no update be made before the earlier steps' calls are known to be right."""
        self._settle(is_save=False)

    def before_save(self) -> None:
        """Let no file be written before all the calls so far are known to be right."""
        if self._is_scripts_thread():
            self._settle(is_save=True)

    def hold_if_halted(self) -> None:
        """Block for good if the job is to stop. The guard's thread ends the process."""
        while self.log.is_halted and self._is_scripts_thread():
            time.sleep(1)

    def _is_scripts_thread(self) -> bool:
        return not isinstance(threading.current_thread(), GuardThread) and self._pid == os.getpid()

    def note(self, text: str) -> None:
        self.log.notes[text] = None

    def finish(self, status: int, text: str) -> GuardReport | None:
        """Call when the script has ended. Returns the final report, on the rank that made it."""
        if self._pid != os.getpid():
            return None
        if self.log.is_active:
            self._leave(ScriptEnding(status, text))
        if self._trouble is not None and not self._has_told_of_trouble.wait(_PATIENCE):
            self._report_trouble_alone(self._trouble)
        self.hold_if_halted()
        return self._agent.reporter.final if self._agent else self._report

    def stand_down(self, error: BaseException) -> None:
        """Give up guarding because of our own trouble, and leave the job to go on."""
        if not self.log.is_active:
            return
        self.log.is_active, self._trouble = False, error
        self.has_joined.set()
        reason, details = describe_trouble(error)
        self._progress.say(f"rankproof guard: rank {self.rank} stands down, and the job goes on unguarded: {reason}")

        async def tell() -> None:
            assert self._agent is not None, "the loop starts once the guards have joined"
            await self._agent.raise_alarm(StandDownAlarm(self.rank, reason, details))
            self._has_told_of_trouble.set()

        self._loop.call_soon_threadsafe(lambda: asyncio.run_coroutine_threadsafe(tell(), self._loop))

    def _report_trouble_alone(self, error: BaseException) -> None:
        if self.rank == 0 and self._agent is None:
            self._report = stood_down_report(error)
            self._progress.finish(self._report)
        self._has_told_of_trouble.set()

    def _run(self, join: Callable[[], GuardChannel]) -> None:
        def on_error(_: object, context: dict[str, Any]) -> None:
            self.stand_down(context.get("exception") or RuntimeError(context["message"]))

        def on_tick() -> None:
            self._watch.poll()
            if not self.has_joined.is_set() and agent.has_everyone:
                self.has_joined.set()

        try:
            agent = GuardAgent(self.log, join(), self.options, self._progress, self._callbacks)
        except Exception as error:
            self.stand_down(error)
            self._report_trouble_alone(error)
            return
        self._agent = agent
        self._loop.set_exception_handler(on_error)
        self._loop.call_soon(lambda: agent.start(agent.run(on_tick)))
        self._loop.run_forever()

    def _leave(self, ending: ScriptEnding) -> None:
        patience = _PATIENCE_AFTER_AN_ERROR if ending.status else _PATIENCE
        try:
            if ending.status:
                self._watch.collect(0, 0)  # What a device has not finished shows where the rank was waiting.
            else:
                self._watch.collect(self.log.step + 1, SECONDS_TO_STAY)
                self._watch.close()
            if not self.has_joined.wait(_PATIENCE) and self._agent is None:
                raise RankproofError(f"the script ended before every rank's guard had joined: {UNGUARDED_RANKS}")
            if (agent := self._agent) is None:
                return
            self._call(agent.checker.settle(self._may_be_judged, patience), 2 * _PATIENCE)
            # A step that failed has not had the chance to drop its NaNs.
            self._judge_non_finite(agent, self.log.step if ending.status else self.log.step + 1)
            self._call(agent.leave(ending), 2 * SECONDS_TO_STAY)
        except Exception as error:
            self.stand_down(error)

    def _settle(self, *, is_save: bool) -> None:
        """Wait for the verdict on the calls from before this step, or for a save on all. Threads take turns."""
        may_wait = self.log.is_active and time.monotonic() >= self._backoff_ends
        if may_wait and self._settler != threading.get_ident():
            with self._settling:
                self._settler = threading.get_ident()
                try:
                    self.safely(self._wait_for_verdict, is_save)
                finally:
                    self._settler = None
        self.hold_if_halted()

    def _wait_for_verdict(self, is_save: bool) -> None:
        step = self.log.step + 1 if is_save else self.log.step

        def is_due(call: WatchedCall) -> bool:
            # A receiver may be in no hurry to look at a message, and a rank that is out of data compares no weights.
            if call.comparison:
                return is_save and self._may_be_judged(call)
            return (call.step < step or not step) and not call.is_send

        is_in_time = self._watch.collect(step, _PATIENCE)
        self._settled = self._submitted
        moment = (self._settled, self.log.step)
        if is_in_time and (moment == self._last_save or not self._settled):
            return
        if self._agent is None:
            self.has_joined.wait(_PATIENCE)
        agent = self._agent
        if is_in_time and agent is not None and self._call(agent.checker.settle(is_due, _PATIENCE), 2 * _PATIENCE):
            self._backoff = _FIRST_BACKOFF
            if is_save:
                self._last_save = moment
            self._judge_non_finite(agent, self.log.step)
        else:
            self.note(f"at times a verdict took over {_PATIENCE:g} s, and steps and saves then did not wait for theirs")
            self._backoff_ends = time.monotonic() + self._backoff
            self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)

    def _may_be_judged(self, call: WatchedCall) -> bool:
        """False for a comparison of replicas that some rank seems to sit out, as one with no optimizer does."""
        if call.comparison is None:
            return True
        is_answered = call.comparison.basis == "declared" or call.series.was_cleared
        return is_answered and call.step >= self.log.step - 1

    def _judge_non_finite(self, agent: GuardAgent, step: int) -> None:
        if self.log.step and not self.log.is_halted and agent.checker.has_non_finite_before(step):
            self._call(agent.checker.judge_non_finite(step, self._watch.ruined_parameters()), SECONDS_TO_STAY)

    def _call(self, work: Coroutine[Any, Any, Any], seconds: float) -> Any:
        """Run something on the guard's thread, and wait for it."""
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result(seconds)
        except TimeoutError:
            return None
