"""Calls a function in a process of its own, which is replaced when it crashes or hangs."""

import os
import selectors
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing import Pipe
from typing import Any, Self

import psutil

from rankproof.contracts.calling.outcome import IMPORT_SECONDS, CallerError, Outcome
from rankproof.contracts.calling.worker import ENTERING, IMPORTING, READY
from rankproof.contracts.contract import Args
from rankproof.errors import InternalError, UsageError, describe_internal_error
from rankproof.units import GIB, rough_size

_MOST_GROWTH = 2 * GIB
_KEPT_OUTPUT = 4096
_TICK = 0.05
_OWN_SECONDS = 120
"""How long the worker may take to reach the user's code. The user's timeout starts only there."""


class ProcessCaller:
    def __init__(self, target: str) -> None:
        self._module, _, self._name = (part.strip() for part in target.rpartition(":"))
        if not (self._module and self._name):
            raise UsageError(f"{target!r} does not name a function: write MODULE:FUNCTION, such as mymodule:mean")
        self._running: ExitStack | None = None
        self._output = b""
        self.printed = False

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, args: Args, timeout: float) -> Outcome:
        if self._running is None:
            self._start()
        self._output = b""
        outcome: Outcome = self._ask((args, timeout), timeout)
        if outcome.lost:
            self._stop()
        else:
            self.printed |= bool(self._output)
        return outcome

    def _start(self) -> None:
        with ExitStack() as stack:
            self._line, theirs = Pipe()
            stack.enter_context(self._line)
            with theirs:
                # -P keeps the user's files from standing in for modules that the worker itself needs.
                self._child = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-B",
                        "-u",
                        "-m",
                        "rankproof.contracts.calling.worker",
                        str(theirs.fileno()),
                    ],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )
            stack.enter_context(self._child)
            stack.callback(self._kill)
            assert self._child.stdout is not None
            self._selector = stack.enter_context(selectors.DefaultSelector())
            self._selector.register(self._child.stdout, selectors.EVENT_READ)
            self._selector.register(self._line, selectors.EVENT_READ)
            answer = self._ask((self._module, self._name, [os.getcwd(), *sys.path]), IMPORT_SECONDS)
            if isinstance(answer, UsageError):
                raise answer
            if answer != READY:
                raise UsageError("\n".join((f"cannot import {self._module}: it {answer.trouble}", *answer.evidence)))
            self._running = stack.pop_all()

    def _stop(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._child.pid, signal.SIGKILL)

    def _ask(self, question: object, timeout: float) -> Any:
        """The answer from the user's code, or an Outcome that says why there is none."""
        with suppress(ConnectionError):  # The worker has gone, which the wait will describe.
            self._line.send(question)
        if (lost := self._await_message(_OWN_SECONDS)) != ENTERING:
            error = describe_internal_error(ChildProcessError(f"outside your function, the worker {lost.trouble}"))
            raise CallerError(replace(error, details=(*error.details, *lost.evidence)))
        return self._await_message(timeout)

    def _await_message(self, timeout: float) -> Any:
        """The worker's next message, or an Outcome that says why there is none. Time spent importing is allowed for."""
        began = time.monotonic()
        deadline, memory = began + timeout, self._memory()
        while True:
            if self._read_output(_TICK):
                try:
                    message = self._line.recv()
                except (EOFError, OSError):
                    return self._crash()
                if isinstance(message, InternalError):
                    raise CallerError(message)
                if message != IMPORTING:
                    return message
                deadline, memory = min(time.monotonic(), began + IMPORT_SECONDS) + timeout, self._memory()
            elif self._child.poll() is not None:
                if not self._line.poll():  # Its last words may have come since the wait ended.
                    return self._crash()
            elif time.monotonic() > deadline:
                return Outcome("hang", trouble=f"did not return within {timeout:g} s")
            elif self._running and self._memory() - memory > _MOST_GROWTH:
                return Outcome("hang", trouble=f"took over {rough_size(_MOST_GROWTH)} of memory without returning")

    def _read_output(self, wait: float) -> bool:
        """Keeps the end of what was printed. Returns whether the worker has something to say."""
        ready = False
        for key, _ in self._selector.select(wait):
            if key.fileobj is self._line:
                ready = True
            elif printed := os.read(key.fd, 1 << 16):
                self._output = (self._output + printed)[-_KEPT_OUTPUT:]
            else:
                self._selector.unregister(key.fileobj)
        return ready

    def _memory(self) -> int:
        with suppress(psutil.Error):
            return psutil.Process(self._child.pid).memory_info().rss
        return 0

    def _crash(self) -> Outcome:
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(5)
        self._read_output(0)
        status = self._child.returncode
        if status is None:
            trouble = "closed the checker's connection"
        elif status < 0:
            trouble = f"crashed the interpreter ({signal.strsignal(-status)})"
        else:
            trouble = f"ended the interpreter with status {status}"
        # Of a fatal signal's dump, the innermost frame of the function's own thread.
        printed, _, dump = self._output.decode(errors="replace").partition("Current thread ")
        label, lines = ("at", dump.splitlines()[1:2]) if dump else ("it printed:", printed.splitlines()[-3:])
        return Outcome("crash", trouble=trouble, evidence=tuple(f"{label} {line.strip()[:200]}" for line in lines))
