"""Calls a function in a process of its own, which is replaced when it crashes or hangs."""

import os
import signal
import sys
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

from rankproof.contracts.calling.outcome import IMPORT_SECONDS, CallerError, Outcome
from rankproof.contracts.calling.worker import ENTERING, IMPORTING, READY
from rankproof.contracts.contract import Args
from rankproof.errors import InternalError, UsageError, describe_internal_error
from rankproof.jobs.signals import was_interrupted
from rankproof.jobs.supervisor import Command, Ended, Message, Printed, Supervisor
from rankproof.units import GIB, rough_size

_MOST_GROWTH = 2 * GIB
_LINES_KEPT = 200
# -P keeps the user's files from standing in for modules that the worker itself needs.
_WORKER = (sys.executable, "-P", "-B", "-u", "-m", "rankproof.contracts.calling.worker")
_OWN_SECONDS = 120
"""How long the worker may take to reach the user's code. The user's timeout starts only there."""


class ProcessCaller:
    """The `Caller` of the command line, which takes the function as MODULE:FUNCTION."""

    def __init__(self, target: str) -> None:
        self._module, _, self._name = (part.strip() for part in target.rpartition(":"))
        if not (self._module and self._name):
            raise UsageError(f"{target!r} does not name a function: write MODULE:FUNCTION, such as mymodule:mean")
        self._running: ExitStack | None = None
        self._output: deque[str] = deque(maxlen=_LINES_KEPT)
        self._inbox: deque[Any] = deque()
        self.printed = False

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def call(self, args: Args, timeout: float) -> Outcome:
        if self._running is None:
            self._start()
        self._output.clear()
        outcome: Outcome = self._ask(args, timeout)
        if outcome.lost:
            self._stop()
        else:
            self.printed |= bool(self._output)
        return outcome

    def _start(self) -> None:
        with ExitStack() as stack:
            self._job = stack.enter_context(Supervisor())
            self._job.start(Command(_WORKER, os.environ, (0,)))
            self._inbox.clear()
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

    def _ask(self, question: object, timeout: float) -> Any:
        """The answer from the user's code, or an Outcome that says why there is none."""
        self._job.send(0, question)
        if (lost := self._await_message(_OWN_SECONDS)) != ENTERING:
            error = describe_internal_error(ChildProcessError(f"outside your function, the worker {lost.trouble}"))
            raise CallerError(replace(error, details=(*error.details, *lost.evidence)))
        return self._await_message(timeout)

    def _await_message(self, timeout: float) -> Any:
        """The worker's next message, or an Outcome that says why there is none. Time spent importing is allowed for."""
        job = self._job
        began = job.clock.now
        deadline, memory = began + timeout, job.memory(0)
        while True:
            if not self._inbox:
                self._poll()
            if not self._inbox:
                if job.clock.now > deadline:
                    return Outcome("hang", trouble=f"did not return within {timeout:g} s")
                if self._running and job.memory(0) - memory > _MOST_GROWTH:
                    return Outcome("hang", trouble=f"took over {rough_size(_MOST_GROWTH)} of memory without returning")
                continue
            message = self._inbox.popleft()
            if isinstance(message, Ended):
                return self._crash()
            if isinstance(message, InternalError):
                raise CallerError(message)
            if message != IMPORTING:
                return message
            deadline, memory = min(job.clock.now, began + IMPORT_SECONDS) + timeout, job.memory(0)

    def _poll(self) -> None:
        for event in self._job.poll():
            if isinstance(event, Printed):
                self._output.append(event.text)
            else:
                self._inbox.append(event.value if isinstance(event, Message) else event)

    def _crash(self) -> Outcome:
        status = self._job.exit_status(0)
        if was_interrupted(status):
            raise KeyboardInterrupt
        self._poll()
        if status is None:
            trouble = "closed the checker's connection"
        elif status < 0:
            trouble = f"crashed the interpreter ({signal.strsignal(-status)})"
        else:
            trouble = f"ended the interpreter with status {status}"
        # Of faulthandler's dump after a fatal signal, the innermost frame of the function's own thread.
        printed, _, dump = "\n".join(self._output).partition("Current thread ")
        label, lines = ("at", dump.splitlines()[1:2]) if dump else ("it printed:", printed.splitlines()[-3:])
        return Outcome("crash", trouble=trouble, evidence=tuple(f"{label} {line.strip()[:200]}" for line in lines))
