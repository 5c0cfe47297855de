"""What a contract consists of."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

Args = list[Any]
"""A call's arguments, as plain lists and numbers."""


@dataclass(frozen=True)
class NamedCase:
    check: str
    args: Args
    expected: Any


@dataclass(frozen=True)
class Family:
    """A kind of generated case."""

    check: str
    draw: Callable[[Random], Args]
    reordered: bool = False
    """The result must also keep its bits when the first argument comes in another order."""


@dataclass(frozen=True)
class Mistake:
    """A known wrong implementation, in each of the ways that people write it."""

    name: str
    mechanism: str
    versions: tuple[Callable[..., Any], ...]


@dataclass(frozen=True, kw_only=True)
class Contract:
    name: str
    parameters: str
    rule: str
    root_cause: str
    cases: tuple[NamedCase, ...]
    families: tuple[Family, ...]
    strict_families: tuple[Family, ...]
    borderline_families: tuple[Family, ...] = ()
    """Inputs that the rule covers but many callers never have. They warn, and bind only a strict check."""
    is_borderline: Callable[[Args], bool] = lambda args: False
    answer: Callable[..., Any]
    agree: Callable[[Args, Any, Any], bool]
    """Whether a result for these arguments is the expected one, allowing for rounding."""
    tiny: Callable[[], Iterable[Args]]
    """Every input up to some very small size."""
    simpler: Callable[[Args], Iterator[Args]]
    """Steps towards a smaller input, the boldest first."""
    mistakes: tuple[Mistake, ...]
    """The case record's failure comes first, and its fix that does not work second."""
    repair: Callable[..., Any]
