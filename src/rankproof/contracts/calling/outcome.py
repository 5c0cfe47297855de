"""What came of one call, in plain values."""

import importlib
import inspect
import os
import pickle
import re
import traceback
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Literal, Protocol, TypeVar

from rankproof.contracts.contract import Args
from rankproof.errors import InternalError, RankproofError

IMPORT_SECONDS = 120
"""How long a module may take to load. A call that is importing something gets as long again."""
_MOST_ITEMS = 20_000
_DEEPEST = 8
_HUGE = 10**1000
"""Python refuses to print integers not far above this."""
_MACHINERY = (os.path.dirname(__file__), os.path.dirname(importlib.__file__), "<frozen")
_EXHAUSTED = object()
_T = TypeVar("_T")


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


class CallerError(RankproofError):
    """Our own code around the function failed, in the thread or process that calls it."""

    def __init__(self, error: InternalError) -> None:
        super().__init__(error.summary)
        self.error = error


class Caller(Protocol):
    def call(self, args: Args, timeout: float) -> Outcome:
        """Raises `CallerError` for any failure that is not the function's."""


class _UserCodeError(Exception):
    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error


def _call_user_code(function: Callable[..., _T], *args: object) -> _T:
    """Only what is raised in here counts against the function. That includes its result's methods and iteration."""
    try:
        return function(*args)
    except BaseException as error:  # sys.exit() in the function is its failure, not our exit.
        raise _UserCodeError(error) from None


def observe(function: Callable[..., Any], args: Args) -> Outcome:
    given = pickle.loads(pickle.dumps(args))  # A deep copy, many times faster than copy's.
    try:
        value = _plain(_call_user_code(function, *given), iter(range(_MOST_ITEMS)), _DEEPEST)
    except _UserCodeError as raised:
        error = raised.error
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
    if _call_user_code(hasattr, value, "tolist") and not isinstance(value, type):
        value = _call_user_code(value.tolist)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral) or (isinstance(value, Real) and getattr(value, "denominator", 0) == 1):
        whole = _call_user_code(int, value)
        return whole if abs(whole) < _HUGE else Foreign("<a huge integer>")
    if isinstance(value, Real | Decimal):
        return _call_user_code(float, value)
    if inspect.iscoroutine(value):
        value.close()
        return Foreign("<a coroutine: check a plain function that awaits it>")
    if not depth:
        return Foreign("...")
    if isinstance(value, Mapping):
        pairs = _plain(_call_user_code(value.items), allowance, depth)
        return Foreign("{" + ", ".join(sorted(repr(pair)[1:-1].replace(", ", ": ", 1) for pair in pairs))[:300] + "}")
    if isinstance(value, Sequence | Iterator | ItemsView | ValuesView) and not isinstance(value, str | bytes):
        items = zip(allowance, _iterate(value), strict=False)
        return [_plain(item, allowance, depth - 1) for _, item in items]
    return Foreign(_text(value)[:300])


def _iterate(result: Iterable[Any]) -> Iterator[Any]:
    iterator = _call_user_code(iter, result)
    while (item := _call_user_code(next, iterator, _EXHAUSTED)) is not _EXHAUSTED:
        yield item


def _text(value: Any) -> str:
    try:
        text = _call_user_code(repr, value)
    except _UserCodeError:
        return f"<a {type(value).__name__}>"
    return re.sub(r" at 0x[0-9a-f]+", "", text)
