"""The process that imports the user's function and calls it for `process.py`.

It sends ENTERING just before the user's code runs. A crash or a hang is the user's only between that and the answer.
"""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rankproof.contracts.calling.outcome import describe, locate, observe
from rankproof.errors import UsageError, describe_internal_error
from rankproof.jobs.lifeline import hold_lifeline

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
        function = _find(module, name)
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


def _find(module_name: str, name: str) -> Callable[..., Any]:
    """Import a module and look a function up in it. Any failure is a `UsageError` that says why."""
    try:
        module = _load(module_name)
    except BaseException as error:
        where = "".join(f" ({place})" for place in locate(error))
        if isinstance(error, ModuleNotFoundError) and not where:
            where = " in the current folder or the environment"
        raise UsageError(f"cannot import {module_name}: {describe(error)}{where}") from None
    try:
        function = reduce(getattr, name.split("."), module)
    except Exception:
        own = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise UsageError(f"{module_name} has no function {name!r}; it has: {', '.join(own[:12]) or 'none'}") from None
    if not callable(function):
        raise UsageError(f"{module_name}:{name} is not a function: its type is {type(function).__name__}")
    return function


def _load(name: str) -> ModuleType:
    """Import a module by its name or by the path of its file."""
    if name.endswith(".py") and (os.sep in name or os.path.exists(name)):
        path = Path(name).resolve()
        sys.path.insert(0, str(path.parent))
        spec = spec_from_file_location(path.stem, path)
    elif name in sys.modules and os.path.isfile(f"{name}.py"):
        # The user's file has the name of a module that we have loaded for ourselves.
        spec = PathFinder.find_spec(name, [os.getcwd()])
    else:
        return import_module(name)
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    spec.loader.exec_module(module)
    return module


if __name__ == "__main__":
    main()
