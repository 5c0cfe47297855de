"""What a contract consists of."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

Args = list[Any]
"""A call's arguments, as plain lists and numbers."""


@dataclass(frozen=True)
class NamedCase:
    """A fixed case, which every report and case record shows."""

    check: str
    args: Args
    expected: Any


@dataclass(frozen=True)
class Family:
    """A kind of generated case. `draw` makes one from a seeded generator."""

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


@dataclass(frozen=True)
class AsArray:
    """Marks a number, or a list of them, that is to reach the function as one array."""

    numbers: Any


@dataclass(frozen=True)
class ArrayLayout:
    """One way to pass a contract's values as arrays."""

    description: str
    """Says which values become arrays. `{}` stands for the kind of array."""
    mark: Callable[[Args], Args]
    """Returns the arguments with those values wrapped in `AsArray`."""
    boxed: bool = False
    """Each number goes in an array of one element, so each number of the result may come back in one."""


@dataclass(frozen=True, kw_only=True)
class Contract:
    """An aggregation rule, with all that is needed to test a function against it."""

    name: str
    parameters: str
    rule: str
    root_cause: str
    cases: tuple[NamedCase, ...]
    """The first has several values and a result, since it also shows which form of input a function takes."""
    array_layouts: tuple[ArrayLayout, ...]
    families: tuple[Family, ...]
    strict_families: tuple[Family, ...]
    borderline_families: tuple[Family, ...] = ()
    """Inputs that the rule covers but many callers never have. They warn, and bind only a strict check."""
    is_borderline: Callable[[Args], bool] = lambda args: False
    answer: Callable[..., Any]
    """The reference implementation."""
    agree: Callable[[Args, Any, Any], bool]
    """Whether a result for these arguments is the expected one, allowing for rounding."""
    tiny: Callable[[], Iterable[Args]]
    """Gives every input up to some very small size, for shrinking."""
    simpler: Callable[[Args], Iterator[Args]]
    """Gives steps towards a smaller input, the boldest first."""
    mistakes: tuple[Mistake, ...]
    """The case record's failure comes first, and its fix that does not work second."""
    repair: Callable[..., Any]
