"""What came of one call, in plain values."""

import importlib
import inspect
import os
import pickle
import re
import traceback
from collections.abc import Callable, ItemsView, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Literal, Protocol

from rankproof.contracts.contract import Args

IMPORT_SECONDS = 120
"""How long a module may take to load. A call that is importing something gets as long again."""
_MOST_ITEMS = 20_000
_DEEPEST = 8
_HUGE = 10**1000
"""Python refuses to print integers not far above this."""
_MACHINERY = (os.path.dirname(__file__), os.path.dirname(importlib.__file__), "<frozen")


@dataclass(frozen=True)
class Foreign:
    """A result that is not made of numbers and lists, as text."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Outcome:
    ending: Literal["returned", "raised", "hang", "crash"]
    value: Any = None
    """The result; or the name of the exception's type."""
    trouble: str = ""
    """What happened instead of a result, to follow the function's name in a sentence."""
    evidence: tuple[str, ...] = ()
    changed: str | None = None
    """The arguments as the function left them, if it changed them."""

    @property
    def lost(self) -> bool:
        return self.ending in ("hang", "crash")


class Caller(Protocol):
    def call(self, args: Args, timeout: float) -> Outcome: ...


def observe(function: Callable[..., Any], args: Args) -> Outcome:
    given = pickle.loads(pickle.dumps(args))  # A deep copy, many times faster than copy's.
    try:
        value = _plain(function(*given), iter(range(_MOST_ITEMS)), _DEEPEST)
    except BaseException as error:  # sys.exit() in the function is its failure, not our exit.
        return Outcome("raised", type(error).__name__, f"raised {describe(error)}", locate(error))
    after = _text(given)
    return Outcome("returned", value, changed=None if after == repr(args) else after[1:-1][:300])


def describe(error: BaseException) -> str:
    line = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0]
    return line.strip().partition("\n")[0][:300]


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


def _plain(value: Any, allowance: Iterator[int], depth: int) -> Any:
    """Tuples, arrays, tensors and iterators become lists, and their numbers Python's."""
    if type(value) is float or (type(value) is int and abs(value) < _HUGE):
        return value
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral) or (isinstance(value, Real) and getattr(value, "denominator", 0) == 1):
        whole = int(value)  # type: ignore[call-overload]
        return whole if abs(whole) < _HUGE else Foreign("<a huge integer>")
    if isinstance(value, Real | Decimal):
        return float(value)
    if inspect.iscoroutine(value):
        value.close()
        return Foreign("<a coroutine: check a plain function that awaits it>")
    if not depth:
        return Foreign("...")
    if isinstance(value, Mapping):
        pairs = _plain(value.items(), allowance, depth)
        return Foreign("{" + ", ".join(sorted(repr(pair)[1:-1].replace(", ", ": ", 1) for pair in pairs))[:300] + "}")
    if isinstance(value, Sequence | Iterator | ItemsView | ValuesView) and not isinstance(value, str | bytes):
        items = zip(allowance, value, strict=False)
        return [_plain(item, allowance, depth - 1) for _, item in items]
    return Foreign(_text(value)[:300])


def _text(value: Any) -> str:
    try:
        return re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    except Exception:
        return f"<a {type(value).__name__}>"
