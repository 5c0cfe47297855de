"""Ends a job that another launcher started when a call hangs, with one report if the ranks can still be reached."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import msgspec

from rankproof.backends.protocol import Mailbox
from rankproof.collectives.evidence import Failure, Halt
from rankproof.collectives.job.halts import explain_stall, patience
from rankproof.collectives.run.pulse import Pulse, Whereabouts
from rankproof.launch.exchange import unwrap, wrap

_TICK = 0.1
_SECONDS_TO_ANSWER = 1.5
_SECONDS_TO_STOP = 2.0
_SECONDS_TO_REPORT = 1.5

Conclude = Callable[[Halt, list[Failure], bool], int]
"""Reports a halt and the failures not yet merged, for all ranks or (True) this one alone. Returns the exit status."""


@dataclass(frozen=True)
class _LastWords:
    where: Whereabouts
    pending: list[Failure]
    halt: Halt | None


class Watchdog:
    """A thread, because a blocked call releases the GIL but runs no signal handler."""

    def __init__(
        self, pulse: Pulse, rank: int, timeout: float, interrupts: Callable[[], int], conclude: Conclude
    ) -> None:
        self.size = rank + 1
        self.mailbox: Mailbox | None = None
        self.abort: Callable[[int], NoReturn] = os._exit
        self.pending: list[Failure] = []
        self._pulse, self._rank, self._timeout = pulse, rank, timeout
        self._interrupts, self._conclude = interrupts, conclude
        self._halt: Halt | None = None
        self._status: int | None = None
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

    def __enter__(self) -> "Watchdog":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._dismissed.set()
        self._thread.join()

    def give_up(self, halt: Halt) -> NoReturn:
        """From the main thread, when it cannot go on."""
        self._halt = halt
        self._thread.join()
        self.abort(1)

    def reported(self, status: int) -> None:
        """The verdict stands from here on: a hang on the way out only ends the process."""
        self._status = status

    def _watch(self) -> None:
        beat, idle, stopping = -1, 0.0, 0.0
        while not self._dismissed.wait(_TICK):
            pulse = self._pulse
            beat, idle = pulse.beat, idle + _TICK if pulse.beat == beat else 0.0
            stopping += _TICK * bool(self._interrupts())
            limit = patience(self._timeout, starting=beat >> 3 == 0, erred=pulse.has_error, allowance=pulse.allowance)
            self._arm_last_resort(limit + 30)
            if stopping > _SECONDS_TO_STOP and not pulse.has_error:
                self._halt = self._halt or Halt("interrupt", "the sweep was interrupted")
            if self._halt or idle > limit or stopping > _SECONDS_TO_STOP or self._take("alarm") is not None:
                if self._status is not None:
                    self.abort(self._status)
                self.abort(self._report(limit) if self._rank == 0 else self._answer(limit))
        faulthandler.cancel_dump_traceback_later()

    def _arm_last_resort(self, seconds: float) -> None:
        """If a call hangs with the GIL held, or our own messages do, this shows where and exits 1."""
        with suppress(OSError, ValueError, RuntimeError):
            faulthandler.dump_traceback_later(seconds, exit=True, file=sys.__stderr__ or 2)

    def _report(self, waited: float) -> int:
        """Rank 0 asks every rank where it is."""
        words = {0: self._last_words()}
        others = range(1, self.size)
        for rank in others:
            self._put(rank, "alarm", b"")
        deadline = time.monotonic() + _SECONDS_TO_ANSWER + self.size / 500
        while self.mailbox and len(words) < self.size and time.monotonic() < deadline:
            time.sleep(0.02)
            for rank in others:
                if rank not in words and (message := self._take(f"last-{rank}")) is not None:
                    words[rank] = msgspec.json.decode(message, type=_LastWords)
        status = self._settle(words, waited, alone=False)
        for rank in others:
            self._put(rank, "over", bytes([status]))
        time.sleep(_TICK)
        return status

    def _answer(self, waited: float) -> int:
        mine = self._last_words()
        self._put(0, "alarm", b"")
        self._put(0, f"last-{self._rank}", msgspec.json.encode(mine))
        # Exiting sooner would make the launcher kill rank 0 before it has written the report.
        deadline = time.monotonic() + _SECONDS_TO_ANSWER + _SECONDS_TO_REPORT + self.size / 500
        while time.monotonic() < deadline:
            if (status := self._take("over")) is not None:
                return status[0]
            time.sleep(0.02)
        return self._settle({self._rank: mine}, waited, alone=True)

    def _last_words(self) -> _LastWords:
        return _LastWords(self._pulse.read(), self.pending, self._halt)

    def _settle(self, words: dict[int, _LastWords], waited: float, *, alone: bool) -> int:
        heard = {rank: each.where for rank, each in words.items()}
        # With no side channel, or no rank 0 to ask round, nothing is known of the others.
        asked = range(self.size) if self.mailbox and not alone else [*heard, *([0] if self.mailbox else [])]
        given = [each.halt for each in words.values() if each.halt]
        halt = given[0] if given and not any(where.error for where in heard.values()) else None
        pending = [failure for each in words.values() for failure in each.pending]
        return self._conclude(halt or explain_stall(asked, heard, waited), pending, alone)

    def _put(self, to: int, topic: str, message: bytes) -> None:
        # The side channel may have died with another rank; whatever it raises, we must still report.
        with suppress(Exception):
            if self.mailbox is not None:
                self.mailbox.put(to, topic, wrap(message))

    def _take(self, topic: str) -> bytes | None:
        with suppress(Exception):
            if self.mailbox is not None and (message := self.mailbox.take(topic)) is not None:
                return unwrap(message)
        return None
