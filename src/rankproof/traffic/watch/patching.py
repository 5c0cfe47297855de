"""Wraps a library's functions so that the library cannot tell."""

from collections.abc import Callable
from contextlib import suppress
from functools import update_wrapper
from typing import Any


def replace_function(owner: Any, name: str, wrap: Callable[[Any], Callable[..., Any]]) -> None:
    """Put `wrap(function)` in the place of a function or a method, if this release has it."""
    if (original := getattr(owner, name, None)) is None:
        return
    wrapper = wrap(original)
    # pybind11 takes a Python method for an override. It avoids endless recursion only if the frame has the same name.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    with suppress(AttributeError):
        update_wrapper(wrapper, original, updated=())
    setattr(owner, name, wrapper)
