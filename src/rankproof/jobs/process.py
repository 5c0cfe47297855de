"""A child process, started by exec or by fork, and how to end it with everything that it started."""

import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn, Self

import psutil

from rankproof.errors import UsageError

_PAUSE = 0.005
# SIGKILL takes effect only when a process leaves the kernel, which a GPU driver can delay.
_SECONDS_TO_DIE = 5.0
_SECONDS_TO_ANSWER = 120


class Child:
    """A process in a session of its own, which keeps the terminal's Ctrl-C from it, so that we can end it in order."""

    def __init__(self, pid: int, popen: "subprocess.Popen[bytes] | None" = None) -> None:
        self.pid = pid
        self._popen = popen
        self._status: int | None = None
        self._was_killed = False

    @classmethod
    def spawn(
        cls, argv: Sequence[str], environ: Mapping[str, str], streams: Sequence[int], inherited: Sequence[int] = ()
    ) -> Self:
        """Run a program. `streams` become its descriptors 0, 1 and 2, and `inherited` keep their numbers."""
        stdin, stdout, stderr = streams
        popen = subprocess.Popen(
            argv, env=environ, stdin=stdin, stdout=stdout, stderr=stderr, pass_fds=inherited, start_new_session=True
        )
        return cls(popen.pid, popen)

    @classmethod
    def fork(cls, body: Callable[[], object], environ: Mapping[str, str], streams: Sequence[int]) -> Self:
        """Run a function in a copy of this process, which saves the child all that we have imported."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        if (pid := os.fork()) == 0:
            _run_forked(body, environ, streams)
        return cls(pid)

    def exit_status(self, wait: float = 0.0) -> int | None:
        """Its exit status, negative for a signal. None if it still runs after `wait` seconds."""
        deadline = time.monotonic() + wait
        while self._poll() is None and time.monotonic() < deadline:
            time.sleep(_PAUSE)
        return self._status

    def _poll(self) -> int | None:
        if self._popen is not None:
            self._status = self._popen.poll()
        elif self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self.exit_status() is None:
                return psutil.Process(self.pid).children(recursive=True)
        return []

    def signal_group(self, number: int) -> None:
        """Signal it, and whatever it started that has not left its process group."""
        # Once its group is empty, its id may be given to another process.
        if not self._was_killed:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        """End it and all its descendants, and reap it."""
        descendants = self.descendants()
        if self.exit_status() is None:
            os.kill(self.pid, signal.SIGKILL)  # A new fork may not lead its group yet.
        self.signal_group(signal.SIGKILL)
        self._was_killed = True
        kill_all(descendants)
        self.exit_status(_SECONDS_TO_DIE)


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Kill processes that need not be our children, and wait until they have gone."""
    processes = list(processes)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _SECONDS_TO_DIE
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(_PAUSE)


def ask_program(argv: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Run a short program for what it prints. One that hangs, as a broken MPI library may, is bad usage."""
    try:
        return subprocess.run(argv, capture_output=True, text=True, errors="replace", timeout=_SECONDS_TO_ANSWER)
    except subprocess.TimeoutExpired as error:
        raise UsageError(f"`{shlex.join(argv)}` did not end within {error.timeout:.0f} s") from error


def describe_exit(status: int) -> str:
    """What a process with this exit status did, such as "was killed by SIGSEGV"."""
    return f"was killed by {name_signal(-status)}" if status < 0 else f"exited with status {status}"


def name_signal(number: int) -> str:
    """Such as SIGKILL. The real-time signals, and some that the C library keeps for itself, have only a number."""
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _run_forked(body: Callable[[], object], environ: Mapping[str, str], streams: Sequence[int]) -> NoReturn:
    """Give the fork what exec would have: its own session, streams and variables, and Python's usual signals."""
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        for standard, descriptor in enumerate(streams):
            os.dup2(descriptor, standard)
        # Whole lines, or the ranks' output would be shuffled.
        sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        os.environ.clear()
        os.environ.update(environ)
        body()
    finally:
        os._exit(1)
