"""Which cases to leave out after a hang or crash, each of which costs a timeout and a launch."""

from collections.abc import Callable, Collection
from dataclasses import fields
from itertools import combinations

from rankproof.cases import Case

_PLAIN = Case("", "", 1)


def likely_to_halt(halted: Collection[Case]) -> Callable[[Case], bool]:
    """Once two cases have halted the job, so will any that has all they have in common."""
    traits = [_traits(case) for case in halted]
    shared = {first & second for first, second in combinations(traits, 2)}
    # Cases of different ops, or with nothing else in common, have different causes, until many say otherwise.
    patterns = [each for each in shared if _is_telling(each, sum(each <= trait for trait in traits))]
    return lambda case: case in halted or (bool(patterns) and any(map(_traits(case).issuperset, patterns)))


def _traits(case: Case) -> frozenset[tuple[str, object]]:
    named = {(field.name, getattr(case, field.name)) for field in fields(case) if field.name not in ("count", "root")}
    traits = {(name, value) for name, value in named if value != getattr(_PLAIN, name)}
    traits |= {("empty", True)} if not case.count else set()
    traits |= {("overlapped", True)} if case.mode != "blocking" else set()
    return frozenset(traits)


def _is_telling(shared: frozenset[tuple[str, object]], halts: int) -> bool:
    names = {name for name, _ in shared}
    return ("op" in names and (len(names) > 1 or halts > 3)) or (halts > 3 and bool(names - {"dtype", "reduce"}))
