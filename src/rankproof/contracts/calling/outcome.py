"""Calls the user's function once, and reduces what came of it to plain values that can cross between processes."""

import inspect
import pickle
import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import dataclass
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, Literal, Protocol, TypeVar

from rankproof.contracts.calling.arrays import ArrayArgs, ArrayLibrary, library_of
from rankproof.contracts.contract import Args
from rankproof.errors import InternalError, RankproofError
from rankproof.usercode import describe, locate

IMPORT_SECONDS = 120
"""How long a module may take to load. A call that is importing something gets as long again."""
_MOST_ITEMS = 20_000
_DEEPEST = 8
"""A result is read only so far, since it may be an endless generator or hold itself."""
_LONGEST_TEXT = 300
_HUGE = 10**1000
"""Python refuses to print integers not far above this."""
_EXHAUSTED = object()
_T = TypeVar("_T")


@dataclass(frozen=True)
class Opaque:
    """A result that is not made of numbers and lists, kept as its text."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Outcome:
    """What came of one call. It was "not called" if the library of its arrays is not at hand."""

    ending: Literal["returned", "raised", "hang", "crash", "not called"]
    value: Any = None
    """The result; or the name of the exception's type."""
    trouble: str = ""
    """What happened instead of a result, to follow the function's name in a sentence."""
    evidence: tuple[str, ...] = ()
    changed: str | None = None
    """The arguments as the function left them, if it changed them."""
    library: ArrayLibrary | None = None
    """Whose arrays it returned, when it was given arrays."""
    is_type_error: bool = False
    """It raised TypeError or AttributeError, as Python does for an argument of the wrong type."""
    wrong_signature: str = ""
    """The function's signature, if the call failed and its arguments do not fit that."""

    @property
    def lost(self) -> bool:
        """Whether the call never came back, so that the thread or process that made it is of no more use."""
        return self.ending in ("hang", "crash")


class CallerError(RankproofError):
    """Our own code around the function failed, in the thread or process that calls it."""

    def __init__(self, error: InternalError) -> None:
        super().__init__(error.summary)
        self.error = error


class Caller(Protocol):
    """Calls one function, in a thread or in a process of its own."""

    def call(self, args: Args, timeout: float) -> Outcome:
        """Call the function once. Raises `CallerError` for any failure that is not the function's."""


class _UserCodeError(Exception):
    """Carries an exception that the user's code raised, to keep it apart from our own."""

    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error


def _call_user_code(function: Callable[..., _T], *args: object) -> _T:
    """Run user code. Only what is raised in here counts against the function.

    That includes its result's methods and iteration.
    """
    try:
        return function(*args)
    except BaseException as error:  # sys.exit() in the function is its failure, not our exit.
        raise _UserCodeError(error) from None


def observe(function: Callable[..., Any], args: Args) -> Outcome:
    """Call the function on a copy of `args`, in this thread."""
    with_arrays = isinstance(args, ArrayArgs)
    # Pickle makes a deep copy many times faster than `copy` does.
    given = args.build() if isinstance(args, ArrayArgs) else pickle.loads(pickle.dumps(args))
    if given is None:
        return Outcome("not called")
    try:
        # The text of an array is rounded and cut short, so arrays are compared as lists.
        before = repr(_as_plain(given) if with_arrays else args)
        result = _call_user_code(function, *given)
        value = _as_plain(result)
        after = _text(_as_plain(given) if with_arrays else given)
    except _UserCodeError as raised:
        error = raised.error
        return Outcome(
            "raised",
            type(error).__name__,
            f"raised {describe(error)}",
            locate(error),
            is_type_error=isinstance(error, TypeError | AttributeError),
            wrong_signature=_wrong_signature(function, args) if isinstance(error, TypeError) else "",
        )
    changed = None if after == before else after[1:-1][:_LONGEST_TEXT]
    return Outcome("returned", value, changed=changed, library=library_of(result) if with_arrays else None)


def _wrong_signature(function: Callable[..., Any], args: Args) -> str:
    """The function's own signature if it cannot take these arguments, and otherwise nothing.

    A decorator may supply arguments itself, so the function that it wraps is not consulted.
    """
    try:
        signature = _call_user_code(lambda: inspect.signature(function, follow_wrapped=False))
    except _UserCodeError:
        return ""  # Some functions written in C have none.
    try:
        signature.bind(*args)
    except TypeError as error:
        bare = [part.replace(annotation=part.empty, default=part.empty) for part in signature.parameters.values()]
        return f"{inspect.Signature(bare)}: {error}"
    return ""


def _as_plain(value: Any) -> Any:
    return _plain(value, iter(range(_MOST_ITEMS)), _DEEPEST)


def _plain(value: Any, allowance: Iterator[int], depth: int) -> Any:
    """Turn tuples, arrays, tensors and iterators into lists, and their numbers into Python's.

    `allowance` is shared by the whole result, and ends when enough items have been read.
    """
    if type(value) is float or (type(value) is int and abs(value) < _HUGE):
        return value
    if _call_user_code(hasattr, value, "tolist") and not isinstance(value, type):
        value = _call_user_code(value.tolist)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Integral) or (isinstance(value, Real) and getattr(value, "denominator", 0) == 1):
        whole = _call_user_code(int, value)
        return whole if abs(whole) < _HUGE else Opaque("<a huge integer>")
    if isinstance(value, Real | Decimal):
        return _call_user_code(float, value)
    if inspect.iscoroutine(value):
        value.close()
        return Opaque("<a coroutine: check a plain function that awaits it>")
    if not depth:
        return Opaque("...")
    if isinstance(value, Mapping):
        pairs = _plain(_call_user_code(value.items), allowance, depth)
        return Opaque(
            "{" + ", ".join(sorted(repr(pair)[1:-1].replace(", ", ": ", 1) for pair in pairs))[:_LONGEST_TEXT] + "}"
        )
    if isinstance(value, Sequence | Iterator | ItemsView | ValuesView) and not isinstance(value, str | bytes):
        items = zip(allowance, _iterate(value), strict=False)
        return [_plain(item, allowance, depth - 1) for _, item in items]
    return Opaque(_text(value)[:_LONGEST_TEXT])


def _iterate(result: Iterable[Any]) -> Iterator[Any]:
    iterator = _call_user_code(iter, result)
    while (item := _call_user_code(next, iterator, _EXHAUSTED)) is not _EXHAUSTED:
        yield item


def _text(value: Any) -> str:
    """A value's `repr`, without the addresses that differ from run to run."""
    try:
        text = _call_user_code(repr, value)
    except _UserCodeError:
        return f"<a {type(value).__name__}>"
    return re.sub(r" at 0x[0-9a-f]+", "", text)
