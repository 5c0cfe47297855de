"""What the script's threads leave for the guard's thread. Each change is one atomic operation, so none locks."""

import sys
import threading
import time
from collections import deque
from dataclasses import dataclass

from rankproof.interception import sites
from rankproof.traffic.checks.calls import CallSeries, WatchedCall
from rankproof.traffic.explain.roll import RollAnswer, ScriptEnding, WaitingCall
from rankproof.units import spans_of


class GuardThread(threading.Thread):
    """A thread of the guard's own, which is never held as the script's are."""


@dataclass(slots=True)
class OpenWait:
    call: WatchedCall
    since: float
    thread: int | None = None
    """The thread that is blocked in it, if one is."""
    error: str = ""

    def describe(self) -> WaitingCall:
        call, series = self.call, self.call.series
        op = call.form.op
        if call.is_message:
            op = "send" if call.is_send else "recv"
        blocks = self.thread == threading.main_thread().ident
        seconds = time.monotonic() - self.since
        where = (series.key, spans_of(series.members), call.number)
        return WaitingCall(*where, call.form, op, call.step, call.site, seconds, blocks, self.error)


class CallLog:
    def __init__(self) -> None:
        self.series: dict[str, CallSeries] = {}
        self.finished: deque[WatchedCall] = deque()
        """Calls whose digests are on the host."""
        self.waits: dict[int, OpenWait] = {}
        """By the id of whatever waits."""
        self.failed_wait: OpenWait | None = None
        """The last wait, if it ended in an error."""
        self.step = 0
        """The optimizer step that is under way, from 1. 0 until there is an optimizer."""
        self.has_unwatched_optimizer = False
        self.notes: dict[str, None] = {}
        self.ending: ScriptEnding | None = None
        self.is_active = True
        self.is_halted = False
        """Set when the job is to stop. The script must go no further."""

    def longest_wait(self) -> float:
        return time.monotonic() - min((wait.since for wait in list(self.waits.values())), default=time.monotonic())

    def answer_roll(self) -> RollAnswer:
        waits = [*list(self.waits.values()), *filter(None, [self.failed_wait])]
        issued = {key: series.issued for key, series in list(self.series.items())}
        for wait in waits:
            issued[wait.call.series.key] = max(wait.call.series.issued, wait.call.number + 1)
        return RollAnswer([wait.describe() for wait in waits], issued, main_thread_site(), self.ending)


def main_thread_site() -> str:
    return sites.site(sys._current_frames().get(threading.main_thread().ident or 0))
