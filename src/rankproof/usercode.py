"""Imports a function that the user has named, and says what went wrong in code of theirs."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from rankproof.errors import UsageError

_LONGEST_TEXT = 300
_MACHINERY = (os.path.join(os.path.dirname(__file__), ""), os.path.dirname(importlib.__file__), "<frozen")


def find_function(module_name: str, name: str) -> Callable[..., Any]:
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
        if getattr(sys.modules.get(path.stem), "__file__", None) == str(path):
            return sys.modules[path.stem]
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


def describe(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    line = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0]
    return line.strip().partition("\n")[0][:_LONGEST_TEXT]


def locate(error: BaseException) -> tuple[str, ...]:
    """The line that raised, in the current folder's code if any of that was running."""
    if isinstance(error, SyntaxError) and error.filename:
        return (f"at {_shorten(error.filename)}:{error.lineno}",)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_MACHINERY)]
    own = [
        frame for frame in frames if _shorten(frame.filename) != frame.filename and "-packages" not in frame.filename
    ]
    return tuple(f"at {_shorten(frame.filename)}:{frame.lineno}: {frame.line}" for frame in (own or frames)[-1:])


def _shorten(path: str) -> str:
    return path.removeprefix(os.path.join(os.getcwd(), ""))
