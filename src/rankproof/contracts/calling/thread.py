"""Calls a function in this process, where a test's closures and patches are.

It runs in a thread, so that a hang can be given up on. Forking would hang torch and JAX.
"""

import ctypes
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from typing import Any

from rankproof.contracts.calling.outcome import IMPORT_SECONDS, CallerError, Outcome, observe
from rankproof.contracts.contract import Args
from rankproof.errors import describe_internal_error


class ThreadCaller:
    """A `Caller` that starts a thread for each call, and waits longer while that thread is importing modules."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def call(self, args: Args, timeout: float) -> Outcome:
        outcomes: list[Outcome] = []
        own_errors: list[Exception] = []

        def run() -> None:
            with suppress(SystemExit):
                try:
                    outcomes.append(observe(self._function, args))
                except Exception as error:
                    own_errors.append(error)

        thread = threading.Thread(target=copy_context().run, args=(run,), name="rankproof contract", daemon=True)
        last_chance, loaded = time.monotonic() + IMPORT_SECONDS, len(sys.modules)
        thread.start()
        try:
            thread.join(timeout)
            while thread.is_alive() and len(sys.modules) > loaded and time.monotonic() < last_chance:
                loaded = len(sys.modules)
                thread.join(timeout)
            if own_errors:
                raise CallerError(describe_internal_error(own_errors[0]))
            return outcomes[0] if outcomes else Outcome("hang", trouble=f"did not return within {timeout:g} s")
        finally:
            if thread.is_alive() and thread.ident is not None:
                # Python has no other way to stop a thread, and a spinning one would slow every later test.
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
