"""Finds a user's script, and runs it in this process as Python would."""

import io
import os
import runpy
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rankproof.errors import UsageError
from rankproof.interception.objects import objects_of


def delegate(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that the script would have made without us. Its frame marks an exception as the script's."""
    return function(*args, **kwargs)


def run_script(script: str, args: Sequence[str], *, is_module: bool) -> None:
    """Run the script as `__main__`, where its globals stay alive: gloo can hang when they are freed."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    sys.argv = [script, *args]
    if is_module:
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(script)  # type: ignore[attr-defined]
        return
    main.__file__ = os.path.abspath(script)
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    exec(compile(Path(script).read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))


def flush_files() -> None:
    """Flush every open file, in a process that will end without Python's own exit."""
    for stream in (sys.stdout, sys.stderr, *objects_of({io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom})):
        with suppress(OSError, ValueError, RuntimeError, AttributeError):
            stream.flush()


def require_script(script: str, *, is_module: bool) -> None:
    """Raise `UsageError` if there is nothing of this name to run."""
    if is_module:
        _find_module(script)
    else:
        _find_script(Path(script))


def _find_script(path: Path) -> None:
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder: name the training script, or a package with -m")
    if not os.path.exists(path):
        raise UsageError(f"there is no script {path}")
    if not os.access(path, os.R_OK):
        raise UsageError(f"cannot read {path}: permission denied")


def _find_module(name: str) -> None:
    """Looks without importing: a package's own code belongs in the ranks."""
    places: list[str] = [os.getcwd(), *sys.path]
    parts = name.split(".")
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, places) if part.isidentifier() else None
        if spec is None and depth == 0 and part.isidentifier():
            spec = find_spec(part)
        if spec is None:
            raise UsageError(f"there is no module {name!r} in this folder or on Python's path")
        # A namespace package's path looks its parent up in sys.modules, where a bare name needs none.
        places = list(spec.submodule_search_locations or ())
