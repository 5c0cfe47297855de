"""Narrows a failing call from many ranks to a few, halving the group in each round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rankproof.model.hosts import Hosts

Group = tuple[int, ...]
PANEL = 8
"""The most ranks of which every pair is tried."""


@dataclass(frozen=True)
class Narrowed:
    """How far a failing call could be narrowed."""

    group: Group
    """The smallest that was seen to fail."""
    disjoint: bool
    """Whether two groups with no rank in common both failed."""


def narrow(ranks: Group, failing: Callable[[list[Group]], list[Group]]) -> Narrowed:
    """Halve the group while a half still fails. `failing` runs one round, and returns the groups that failed.

    If neither half fails, the fault needs a rank of each, and both sides are halved.
    """
    disjoint = False
    while len(ranks) > 2:
        halves = _halves(ranks)
        if not (failed := failing([half for half in halves if len(half) > 1])):
            return Narrowed(_narrow_across(halves[0], halves[1], failing), disjoint)
        ranks, disjoint = failed[0], disjoint or len(failed) > 1
    return Narrowed(ranks, disjoint)


def _narrow_across(left: Group, right: Group, failing: Callable[[list[Group]], list[Group]]) -> Group:
    while len(left) + len(right) > 2:
        sides = {a + b: (a, b) for a in _halves(left) for b in _halves(right)}
        if not (failed := failing(list(sides))):
            break
        left, right = sides[failed[0]]
    return left + right


def _halves(ranks: Group) -> list[Group]:
    middle = len(ranks) // 2
    return [half for half in (ranks[:middle], ranks[middle:]) if half]


def choose_panel(suspects: Sequence[int], hosts: Hosts) -> Group:
    """The ranks to try in pairs: the suspects, a second rank of their hosts, and ranks far away for comparison."""
    size = len(hosts.names)
    mates = [
        next((r for r in hosts.ranks_on(hosts.names[suspect]) if r != suspect), suspect) for suspect in suspects[:2]
    ]
    near = {hosts.names[rank] for rank in suspects}
    far = [rank for rank in range(size) if hosts.names[rank] not in near] or list(range(size))
    spread = [far[len(far) * part // 4] for part in range(4)]
    return tuple(sorted(list(dict.fromkeys([*suspects, *mates, *spread, *range(min(size, PANEL))]))[:PANEL]))
