"""Turns Ctrl-C and SIGTERM into a request to stop, so that a job can end in order and report."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def catch_interrupts(*, and_quit: bool = False) -> Iterator[Callable[[], int]]:
    """Yields a function that counts the signals so far. Any thread may call it, while the main one is stuck.

    `and_quit` adds SIGQUIT, which mpiexec.gforker sends the other ranks when one has died.
    """
    if threading.current_thread() is not threading.main_thread():
        yield lambda: 0
        return
    reader, writer = socket.socketpair()
    signals = (*_SIGNALS, signal.SIGQUIT) if and_quit else _SIGNALS
    seen = bytearray()

    def count() -> int:
        with suppress(OSError):
            seen.extend(number for number in reader.recv(64) if number in signals)
        return len(seen)

    with reader, writer:
        reader.setblocking(False)
        writer.setblocking(False)
        # SIGHUP stays ignored under nohup.
        caught = [each for each in signals if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
        handlers = {each: signal.signal(each, lambda *_: None) for each in caught}
        wakeup = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield count
        finally:
            signal.set_wakeup_fd(wakeup)
            for each, handler in handlers.items():
                signal.signal(each, signal.SIG_DFL if handler is None else handler)
