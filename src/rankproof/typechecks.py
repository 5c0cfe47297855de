"""Checks of the Python API's arguments, so that a wrong type is a `UsageError` that names the argument."""

import os
import reprlib
from numbers import Integral
from pathlib import Path
from typing import cast

import numpy as np

from rankproof.errors import UsageError
from rankproof.progress import Progress


def brief(value: object) -> str:
    """A value's `repr`, cut short for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return f"<a huge {type(value).__name__}>"


def as_flag(value: object, name: str) -> bool:
    """A boolean, 0 or 1. Nothing else is taken by its truth, since the string "no" is true."""
    if isinstance(value, Integral | np.bool_) and value in (0, 1):
        return bool(value)
    raise UsageError(f"{name} must be True or False, not {brief(value)}")


def as_path(value: object, name: str) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or "\0" in text:
        raise UsageError(f"{name} must be a path, as a string or a pathlib.Path, not {brief(value)}")
    return Path(text)


def as_progress(value: object) -> Progress:
    """The caller's `Progress`, or a silent one for None."""
    if value is None:
        return Progress()
    if isinstance(value, type) or not callable(getattr(value, "update", None)) or not hasattr(value, "say"):
        raise UsageError(f"progress must be an instance of rankproof.progress.Progress or None, not {brief(value)}")
    return cast(Progress, value)
