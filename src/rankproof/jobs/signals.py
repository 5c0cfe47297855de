"""Turns Ctrl-C and SIGTERM into a request to stop, so that a job can end in order and report."""

import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SECONDS_TO_STOP = 3.0
"""How long interrupted ranks have to stop in order, before they are ended."""
_SECONDS_BETWEEN_SIGNALS = 0.3


@contextmanager
def catch_interrupts(*, and_quit: bool = False) -> Iterator[Callable[[], int]]:
    """Yields a function that counts the signals so far. Any thread may call it, while the main one is stuck.

    `and_quit` adds SIGQUIT, which mpiexec.gforker sends the other ranks when one has died.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: 0
        return
    reader, writer = socket.socketpair()
    signals = (*STOP_SIGNALS, signal.SIGQUIT) if and_quit else STOP_SIGNALS
    seen = bytearray()

    def count() -> int:
        with suppress(OSError):
            seen.extend(number for number in reader.recv(64) if number in signals)
        return len(seen)

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        # SIGHUP stays ignored under nohup.
        caught = [number for number in signals if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
        handlers = {number: signal.signal(number, lambda *_: None) for number in caught}
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield count
        finally:
            signal.set_wakeup_fd(wakeup)
            for number, handler in handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextmanager
def collect_signals(numbers: Iterable[signal.Signals]) -> Iterator[list[signal.Signals]]:
    """Yields a list that these signals are appended to, for a caller that passes them on. Ignored ones stay so."""
    received: list[signal.Signals] = []
    caught = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, lambda got, _: received.append(signal.Signals(got))) for number in caught}
    try:
        yield received
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def default_signals() -> AbstractContextManager[None]:
    """Let an interrupt end the process at once, round a call that may block with the GIL held."""
    return _handled_by(signal.SIG_DFL)


def raise_on_interrupt() -> AbstractContextManager[None]:
    """Let an interrupt raise `KeyboardInterrupt`, round a wait that has no loop of ours to ask."""
    return _handled_by(signal.default_int_handler)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], object] | signal.Handlers) -> Iterator[None]:
    """Replace the handlers of the interrupts that are being caught."""
    is_main = threading.current_thread() is threading.main_thread()
    caught = [number for number in STOP_SIGNALS if is_main and callable(signal.getsignal(number))]
    before = {number: signal.signal(number, handler) for number in caught}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def was_interrupted(exit_status: int | None) -> bool:
    """Whether a process with this status was ended by a request to stop, which is no fault of its own."""
    return exit_status is not None and -exit_status in STOP_SIGNALS


def interrupt_follows(interrupts: Callable[[], int]) -> bool:
    """Whether a signal has come, or comes in a moment. Ask before blaming a process for dying.

    A scheduler that cancels a job signals its processes one after another, and may reach us last.
    """
    deadline = time.monotonic() + _SECONDS_BETWEEN_SIGNALS
    while not interrupts() and time.monotonic() < deadline:
        time.sleep(0.01)
    return interrupts() > 0
