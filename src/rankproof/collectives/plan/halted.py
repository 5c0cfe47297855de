"""Which cases to leave out after a hang or crash, each of which costs a timeout and a launch."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import fields
from itertools import combinations

from rankproof.model.cases import Case

Traits = frozenset[tuple[str, object]]

_PLAIN = Case("", "", 1)
_DATA = frozenset({"op", "dtype", "reduce"})
# After this many halts in one form, it is left out in every op.
_HALTS_ACROSS_OPS = 3


def likely_to_halt(halted: Collection[Case]) -> Callable[[Case], bool]:
    """A test for cases that have the unusual form of one that halted, or all that two such have in common."""
    patterns = set(_patterns(halted))

    def is_likely(case: Case) -> bool:
        traits = _traits(case)
        return case in halted or any(pattern <= traits and case.size >= least for pattern, least in patterns)

    return lambda case: bool(halted) and (is_likely(case) or is_likely(case.swapped()))


def _patterns(halted: Collection[Case]) -> Iterator[tuple[Traits, int]]:
    """The sets of traits to avoid, each with the smallest size that it applies to."""
    for case in halted:
        if form := _form(_traits(case)):
            yield form | {("op", case.op)}, 0
    for first, second in combinations(halted, 2):
        shared = _traits(first) & _traits(second)
        if first.op == second.op:
            yield shared, 0 if _form(shared) else min(first.size, second.size)
        elif _form(shared) and sum(1 for case in halted if shared <= _traits(case)) >= _HALTS_ACROSS_OPS:
            yield shared, 0


def _traits(case: Case) -> Traits:
    """The ways in which a case differs from the plain one."""
    named = {(field.name, getattr(case, field.name)) for field in fields(case) if field.name not in ("count", "root")}
    traits = {(name, value) for name, value in named if value != getattr(_PLAIN, name)}
    if not case.count:
        traits.add(("empty", True))
    if case.mode != "blocking":
        traits.add(("overlapped", True))
    return frozenset(traits)


def _form(traits: Traits) -> Traits:
    """The traits that concern how a call is made, and not its data."""
    return frozenset((name, value) for name, value in traits if name not in _DATA)
