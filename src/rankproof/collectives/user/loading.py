"""Imports the user's functions on a rank, and reads from their signatures what they can be asked."""

import inspect
import os
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from rankproof.collectives.user_call import UserCall
from rankproof.errors import UsageError
from rankproof.model.cases import REDUCING_OPS, ROOTED_OPS
from rankproof.usercode import find_function

_is_importing = ContextVar("is_importing", default=False)


@dataclass(frozen=True)
class UserFunction:
    name: str
    call: Callable[..., Any]
    keywords: tuple[str, ...]
    """Those of `reduce` and `root` that it has and that its op has a use for."""


def load_function(call: UserCall) -> UserFunction:
    """Raises `UsageError` if it cannot be imported, or cannot be called with one array."""
    function = call.function or _import(call)
    try:
        # A decorator may supply arguments itself, so what it wraps says only which keywords there are.
        outer, inner = inspect.signature(function, follow_wrapped=False), inspect.signature(function)
    except (TypeError, ValueError):
        return UserFunction(call.name, function, ())  # Many functions written in C have no signature.
    keywords = tuple(name for name in keywords_of(call.op) if name in outer.parameters or name in inner.parameters)
    try:
        outer.bind(None, **dict.fromkeys(keywords))
    except TypeError as error:
        optional = "".join(f", and {name}= if it has such a parameter" for name in keywords_of(call.op))
        raise UsageError(
            f"{call.target} cannot stand for {call.op} ({error}): it is called with this rank's input{optional}"
        ) from None
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"{call.target} is a coroutine: name a plain function that awaits it and returns the output")
    return UserFunction(call.name, function, keywords)


def keywords_of(op: str) -> tuple[str, ...]:
    """What a function may be told about a call of this op."""
    uses = {"reduce": op in REDUCING_OPS, "root": op in ROOTED_OPS or op == "send_recv"}
    return tuple(name for name, is_used in uses.items() if is_used)


def refuse_sweep_in_import() -> None:
    """A script that sweeps one of its own functions is imported on each rank, and must not start again there."""
    if _is_importing.get():
        raise UsageError('it starts a sweep as it is imported: put that under `if __name__ == "__main__":`')


def _import(call: UserCall) -> Callable[..., Any]:
    wanted = dict.fromkeys((os.getcwd(), *call.search_path))
    sys.path[:0] = [folder for folder in wanted if folder not in sys.path]
    token = _is_importing.set(True)
    try:
        return find_function(call.module, call.name)
    finally:
        _is_importing.reset(token)
