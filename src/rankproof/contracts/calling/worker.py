"""The process that imports the user's function and calls it for `process.py`.

It sends ENTERING just before the user's code runs. A crash or a hang is the user's only between that and the answer.
"""

import faulthandler
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from rankproof.contracts.calling.outcome import observe
from rankproof.errors import UsageError, describe_internal_error
from rankproof.jobs.lifeline import hold_lifeline
from rankproof.usercode import find_function

ENTERING, IMPORTING, READY = "entering", "importing", "ready"


def main() -> None:
    lifeline = hold_lifeline()
    faulthandler.enable()
    threading.Thread(target=_report_imports, args=(lifeline.send,), daemon=True).start()
    try:
        _serve(lifeline.receive, lifeline.send)
    except Exception as error:
        lifeline.send(describe_internal_error(error))


def _serve(receive: Callable[[], Any], send: Callable[[object], None]) -> None:
    """Import the function that the first message names, and then answer each further message with an `Outcome`."""
    module, name, sys.path[:] = receive()
    send(ENTERING)
    try:
        function = find_function(module, name)
    except UsageError as error:
        send(error)
        return
    send(READY)
    while True:
        args = receive()
        send(ENTERING)
        send(observe(function, args))


def _report_imports(send: Callable[[object], None]) -> None:
    """Say when time is going into imports, which the timeout does not count."""
    loaded = len(sys.modules)
    try:
        while True:
            time.sleep(0.05)
            if len(sys.modules) > loaded:
                loaded = len(sys.modules)
                send(IMPORTING)
    except Exception as error:
        send(describe_internal_error(error))


if __name__ == "__main__":
    main()
