"""Ranks forked from one process that has imported torch, which saves each of them that import."""

import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from rankproof.gradients.records import End, Fault, frame, whole_frames

OnCut = Callable[[Callable[[], None]], None]
Body = Callable[[int, OnCut], NoReturn]
"""Given the file for its records, and a way to say what to do when it is asked to wrap up. It catches the
script's exceptions, so any that it raises is a fault of ours."""

_LONGEST_FAULT_MESSAGE = 1 << 16


class Fork:
    """One rank. It dies, with all that it started, when this process does."""

    _lines: set[socket.socket] = set()  # noqa: RUF012

    def __init__(self, path: Path, environ: Mapping[str, str], body: Body, *, quiet: bool = False) -> None:
        self._line, theirs = socket.socketpair()
        self._lines.add(self._line)
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self._records = path.open("rb", buffering=0)
        self._unread = bytearray()
        self._reaped = False
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._become_rank(environ, quiet)
                body(file, _hold(theirs))
            except BaseException as error:
                # Not by the file, since a full disk may be what went wrong.
                theirs.sendall(frame(Fault.of("the script", error)) + frame(End(how="broken", time=time.time())))
            finally:
                os._exit(1)
        theirs.close()
        os.close(file)

    def _become_rank(self, environ: Mapping[str, str], quiet: bool) -> None:
        os.setsid()
        gc.freeze()  # The census then looks only at what the script makes.
        for line in self._lines:
            line.close()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        if quiet:
            os.dup2(nothing, 2)
        os.dup2(2, 1)  # Standard output is the report's.
        # Whole lines, or the ranks' output would be shuffled.
        sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        os.environ.clear()
        os.environ.update(environ)

    def read(self) -> bytes:
        """New records. A rank that dies without a word gets its last one from here."""
        last = b""
        if not self._reaped:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
            if pid:
                self._reaped, code = True, os.waitstatus_to_exitcode(status)
                text = f"it was killed by {signal.Signals(-code).name}" if code < 0 else f"it exited with status {code}"
                last = frame(End(how="crashed" if code else "finished", text=text, time=time.time()))
                with suppress(OSError):
                    last = self._line.recv(_LONGEST_FAULT_MESSAGE, socket.MSG_DONTWAIT) or last
        # A record that its death cut short must not swallow the last one.
        self._unread += self._records.readall()
        whole = bytes(self._unread[: whole_frames(self._unread)])
        del self._unread[: len(whole)]
        return whole + last

    def cut(self) -> None:
        with suppress(OSError):
            self._line.send(b"!")

    def close(self) -> None:
        family = []
        if not self._reaped:
            with suppress(psutil.Error):
                family = psutil.Process(self._pid).children(recursive=True)
            os.kill(self._pid, signal.SIGKILL)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        if not self._reaped:
            os.waitpid(self._pid, 0)
            self._reaped = True
        self._lines.discard(self._line)
        self._line.close()
        self._records.close()


def _hold(line: socket.socket) -> OnCut:
    actions: list[Callable[[], None]] = []

    def listen() -> None:
        try:
            while line.recv(1):
                for action in actions:
                    threading.Thread(target=action, daemon=True).start()
        finally:
            os.killpg(0, signal.SIGKILL)

    threading.Thread(target=listen, name="lifeline", daemon=True).start()
    return actions.append
