"""Runs a `Watchdog` beside a rank's work, and ends the process when it says so.

It is a thread because a blocked call releases the GIL, but runs no signal handler.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, Self

from rankproof.comm.mailbox import AsyncMailbox, Mailbox
from rankproof.jobs.clock import ActiveClock
from rankproof.jobs.quirks import drain_output, end_stopped_siblings, is_under_gforker
from rankproof.jobs.watchdog import SECONDS_TO_REPORT, Exit, Watchdog, Watched
from rankproof.model.report import EXIT_STATUS

_TICK = 0.05
# The side channel may end with the leader's process, so the order to exit needs time to arrive.
_SECONDS_TO_DELIVER = 0.4
_SECONDS_FOR_LEADERS_ABORT = 1.0
# Beyond the rank's patience, so that the watchdog comes first whenever it can run at all.
_LAST_RESORT_SECONDS = 30.0


class WatchdogThread:
    """`with WatchdogThread(...):` watches the work inside the block."""

    def __init__(
        self,
        watched: Watched[Any],
        rank: int,
        size: int,
        on_bug: Callable[[Exception], None],
        *,
        owns_process: bool = True,
    ) -> None:
        """`on_bug` reports an exception in the watchdog itself. Only if we own the process is faulthandler ours."""
        self.watchdog = Watchdog(watched, rank, size)
        self._watched, self._on_bug, self._owns_process = watched, on_bug, owns_process
        self._abort: Callable[[int], NoReturn] = os._exit
        self._abort_ends_all = False
        self._mailbox: AsyncMailbox | None = None
        self._dismissed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._dismissed.set()
        self._thread.join()
        if self._mailbox is not None:
            self._mailbox.close(self.watchdog.window)

    def abort_with(self, abort: Callable[[int], NoReturn], *, ends_all: bool) -> None:
        """End the process in the library's own way. `ends_all` says whether that ends the other ranks too."""
        if not is_under_gforker():
            self._abort, self._abort_ends_all = abort, ends_all

    def connect(self, mailbox: Mailbox | None) -> None:
        self.watchdog.channel = self._mailbox = None if mailbox is None else AsyncMailbox(mailbox)

    def wait_for_exit(self) -> NoReturn:
        """From the main thread, when it has given up: the watchdog reports, and ends the process."""
        self._thread.join()
        self._abort(EXIT_STATUS["inconclusive"])

    def _run(self) -> None:
        try:
            order = self._watch()
        except Exception as error:
            # With no watchdog the job could hang for ever.
            self._on_bug(error)
            order = Exit(EXIT_STATUS["inconclusive"])
        if order is not None:
            self._exit(order)
        elif self._owns_process:
            faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> Exit | None:
        clock, armed_at = ActiveClock(), -float("inf")
        while not self._dismissed.wait(_TICK):
            now = clock.advance()
            if self._owns_process and now - armed_at > 1:
                armed_at = now
                self._arm_last_resort()
            if (order := self.watchdog.step(now)) is not None:
                return order
        return None

    def _arm_last_resort(self) -> None:
        """If a call hangs with the GIL held, no thread of ours runs. faulthandler shows where, and exits 1."""
        with suppress(OSError, ValueError, RuntimeError):
            limit = self._watched.patience() + _LAST_RESORT_SECONDS
            faulthandler.dump_traceback_later(limit, exit=True, file=sys.__stderr__ or 2)

    def _exit(self, order: Exit) -> NoReturn:
        drain_output()
        if self.watchdog.led_exit and self._mailbox is not None:
            self._mailbox.close(self.watchdog.window / 2)
            time.sleep(_SECONDS_TO_DELIVER)
        end_stopped_siblings(order.missing)
        if self._abort_ends_all and not self.watchdog.led_exit:
            time.sleep(_SECONDS_FOR_LEADERS_ABORT)  # That ends us too, with one message and not one per rank.
        # An abort that itself hangs, with the GIL held, must not keep the job alive.
        faulthandler.dump_traceback_later(SECONDS_TO_REPORT, exit=True, file=os.open(os.devnull, os.O_WRONLY))
        self._abort(order.status)
