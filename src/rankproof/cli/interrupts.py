"""Ctrl-C, SIGTERM and SIGHUP, from the start of a command to its exit.

A signal is always noted. While the work runs it also raises `KeyboardInterrupt`, once, so that the work unwinds and
cleans up. Before that, the outputs are not known yet; after it, the verdict is being written, and must come out whole.

A job that can stop in order puts its own handlers over these while it runs: see `jobs/signals.py`.
"""

import atexit
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from rankproof.model.report import EXIT_STATUS

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# How long a command may go on after a signal, as when it waits on a pipe that nobody reads. Slurm kills after 30 s.
_GRACE_SECONDS = 20


class CommandInterrupts:
    """The state of this process's handlers."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._is_raising = False
        self._status = EXIT_STATUS["inconclusive"]
        self._previous: dict[int, Any] = {}

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Catch the signals during the block, which is the whole command."""
        self.received, self._status = None, EXIT_STATUS["inconclusive"]
        if threading.current_thread() is threading.main_thread():
            for number in _SIGNALS:
                # SIGHUP stays ignored under nohup.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._receive)
        try:
            yield
        finally:
            if self._previous:
                atexit.register(_ignore_signals)  # Python takes a moment to exit, and the status must survive that.
            self._release()

    def _release(self) -> None:
        """Give the signals back to the handlers that they had before."""
        if signal.SIGALRM in self._previous:
            signal.alarm(0)
        while self._previous:
            number, handler = self._previous.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def raising(self) -> Iterator[None]:
        """Let a signal end the block, even one that came before it."""
        try:
            self._is_raising = True
            self.raise_if_received()
            yield
        finally:
            self._is_raising = False

    def raise_if_received(self) -> None:
        """Raise for a signal whose exception was lost, as one is when it strikes in a destructor."""
        if self.received and self._is_raising and threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt

    def settle(self, status: int) -> None:
        """Note that the verdict is final, so that no later signal changes it."""
        self._is_raising, self._status = False, status

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if self.received:
            return  # A second signal must not break off the cleaning up.
        self.received = signal.Signals(number)
        self._previous[signal.SIGALRM] = signal.signal(signal.SIGALRM, lambda *_: os._exit(self._status))
        signal.alarm(_GRACE_SECONDS)
        self.raise_if_received()


def _ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


INTERRUPTS = CommandInterrupts()
