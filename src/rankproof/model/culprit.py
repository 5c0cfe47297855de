"""Which one link, rank or host lies behind some bad links. The rules are the same for wrong bytes and for slowness."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from rankproof.model.hosts import Edge, Hosts
from rankproof.model.sweep import Blame
from rankproof.units import name_ranks

Pairs = set[frozenset[int]]

_BY_RANK = {
    "sender": ("sends wrong data", "as a sender: what it sends arrives wrong, and what it receives is right"),
    "receiver": (
        "receives wrong data",
        "as a receiver: it ends with wrong data whoever sends, and its partners do not",
    ),
    "rank": ("sends and receives wrong data", "whose pairs fail on its own side and on its partner's"),
}


@dataclass(frozen=True)
class Culprit:
    """The part that explains some bad links, before it is put into words. `kind` becomes `Blame.culprit`."""

    kind: str
    ranks: tuple[int, ...]
    is_one_way: bool = False
    joins_hosts: bool = False
    """Whether the link is one that several pairs of ranks share, and `ranks` are only the first of them."""

    def ends(self, hosts: Hosts) -> tuple[str, str]:
        """A link's two ends, for a headline."""
        sender, receiver = (hosts.names[rank] if self.joins_hosts else hosts.lead(rank) for rank in self.ranks)
        return sender, receiver


def undecided(*reasons: str) -> Blame:
    """A blame that names nobody, and says why."""
    first, *more = reasons
    return Blame("undecided", (), (f"who is at fault is not decided: {first}", *more))


def pairs_of(edges: Iterable[Edge]) -> Pairs:
    return {frozenset(edge) for edge in edges}


def find_culprit(bad: Collection[Edge], tested: Collection[Edge], hosts: Hosts) -> Culprit | None:
    """The smallest part that every bad link uses, if the good links clear the other parts."""
    if len(pairs_of(bad)) == 1:
        return Culprit("link", min(bad), is_one_way=len(bad) == 1)
    return _find_rank(bad, pairs_of(tested)) or _find_host(bad, pairs_of(tested), hosts)


def _find_rank(bad: Collection[Edge], pairs: Pairs) -> Culprit | None:
    """The rank that is in every bad pair, if there is one."""
    failed = pairs_of(bad)
    for rank in frozenset.intersection(*failed):
        # A rank with a few bad partners among many good ones has bad links.
        if 2 * len(failed) <= sum(rank in pair for pair in pairs):
            return None
        if all(sender == rank for sender, _ in bad):
            return Culprit("sender", (rank,))
        return Culprit("receiver" if all(receiver == rank for _, receiver in bad) else "rank", (rank,))
    return None


def _find_host(bad: Collection[Edge], pairs: Pairs, hosts: Hosts) -> Culprit | None:
    """The host, or the link between two hosts, that every bad pair uses and some clean pair does not."""
    failed = pairs_of(bad)
    routes = {frozenset(hosts.names[rank] for rank in pair) for pair in failed}
    clean = {frozenset(hosts.names[rank] for rank in pair) for pair in pairs - failed}
    common = frozenset.intersection(*routes)
    if len(common) == 1 and any(common.isdisjoint(route) for route in clean):
        (host,) = common
        ranks = hosts.ranks_on(host)
        if len(frozenset.union(*failed).intersection(ranks)) > 1:
            return Culprit("host", ranks)
    if len(common) == 2:
        is_one_way = len({hosts.names[sender] for sender, _ in bad}) == 1
        if is_one_way or all(any(host in route and len(route) == 2 for route in clean - routes) for host in common):
            return Culprit("link", min(bad), is_one_way, joins_hosts=True)
    return None


def blame_wrong_data(culprit: Culprit, hosts: Hosts, *evidence: str) -> Blame:
    """Put into words a culprit for wrong bytes."""
    headline, where = _describe(culprit, hosts)
    return hosts.blame(culprit.kind, culprit.ranks, headline, f"at fault: {where}", *evidence)


def _describe(culprit: Culprit, hosts: Hosts) -> tuple[str, str]:
    """The headline, and the longer words that follow "at fault"."""
    first = culprit.ranks[0]
    if culprit.kind in _BY_RANK:
        does, how = _BY_RANK[culprit.kind]
        return f"{hosts.lead(first)} {does}", f"{hosts.name(first)}, {how}"
    if culprit.kind == "host":
        where = f"the host {hosts.names[first]}, with {name_ranks(culprit.ranks)}"
        return f"{hosts.lead(*culprit.ranks)} has wrong data on its links", where
    sender, receiver = culprit.ends(hosts)
    headline = f"{receiver} receives wrong data from {sender}"
    if not culprit.is_one_way:
        headline = f"{sender} and {receiver} receive wrong data from each other"
    if culprit.joins_hosts:
        return headline, f"the link between the hosts {sender} and {receiver}"
    sender, receiver = map(hosts.name, culprit.ranks)
    link = f"from {sender} to {receiver}" if culprit.is_one_way else f"between {sender} and {receiver}, both ways"
    return headline, f"the link {link}; check that cable and its two ports"
