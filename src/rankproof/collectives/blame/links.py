"""Calls among a few ranks, and the count of what each directed link carried in them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

from rankproof.collectives.probe import Probe
from rankproof.model.cases import ROOTED_OPS, Case
from rankproof.model.hosts import Edge
from rankproof.model.meaning import has_output
from rankproof.model.sweep import Link
from rankproof.units import members

Links = dict[Edge, Link]


def on_group(case: Case, group: Sequence[int]) -> Case:
    """The same call among these ranks, from the same root if it is one of them."""
    root = case.world_rank(case.root) if case.op in ROOTED_OPS else None
    return replace(case, group=tuple(group), root=group.index(root) if root in group else 0)


def on_pair(case: Case, pair: Edge) -> list[Case]:
    """The calls that try both directions between two ranks."""
    return [replace(case, group=pair, root=root) for root in range(2 if case.op in ROOTED_OPS else 1)]


def on_pairs(case: Case, ranks: Iterable[int]) -> list[Case]:
    """The calls that try every link among these ranks."""
    return [call for pair in combinations(sorted(ranks), 2) for call in on_pair(case, pair)]


def count_links(links: Links, probes: Iterable[Probe], ranks: int) -> None:
    """Add probes to the links that they used.

    Each rank must have heard from exactly one other, as in the call of a pair or in a send_recv of all ranks.
    """
    for probe in probes:
        if probe.raised:
            continue
        case, failure = probe.case, probe.failure
        saw = set(members(failure.ranks)) if failure else set()
        step = 1 if case.group else case.root + 1
        count = case.group_size(ranks)
        for place in range(count):
            edge = case.world_rank((place - step) % count), case.world_rank(place)
            if has_output(case, place) or edge[1] in saw:
                wrong = failure.wrong_calls if failure and edge[1] in saw else 0
                add_link(links, Link(*edge, probe.calls, wrong))


def add_link(links: Links, link: Link) -> None:
    """Add a link's calls to those counted before. A newer timing replaces an older one."""
    old = links.get((link.sender, link.receiver), Link(link.sender, link.receiver, 0, 0))
    calls, wrong = old.calls + link.calls, old.wrong_calls + link.wrong_calls
    links[link.sender, link.receiver] = replace(link if link.bytes_per_second else old, calls=calls, wrong_calls=wrong)
