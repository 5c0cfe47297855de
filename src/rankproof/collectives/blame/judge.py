"""Reads the culprit from which directed links failed, and says so when they do not decide."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from rankproof.model.sweep import Blame, Link
from rankproof.units import name_ranks, plural

# If a fault struck anywhere alike, so many would all spare one pair of three less than once in 200 runs.
_ENOUGH_WRONG_CALLS = 16
_ENOUGH_PER_LINK = 4
# With this share of the pairs failing, no one part can be at fault.
_NEARLY_ALL = 0.8
_MOST_LINKS_NAMED = 4


@dataclass(frozen=True)
class Hosts:
    """Which host each rank is on."""

    names: Sequence[str]
    """Each rank's host."""

    def name(self, rank: int) -> str:
        return f"rank {rank}" + (f" ({self.names[rank]})" if len(set(self.names)) > 1 else "")

    def ranks_on(self, host: str) -> tuple[int, ...]:
        return tuple(rank for rank, name in enumerate(self.names) if name == host)


def is_enough(links: Iterable[Link]) -> bool:
    """Whether the clean links would have failed too, had they the same fault."""
    bad = [link for link in links if link.wrong_calls]
    always = bool(bad) and all(link.wrong_calls >= max(link.calls, _ENOUGH_PER_LINK) for link in bad)
    return always or sum(link.wrong_calls for link in bad) >= _ENOUGH_WRONG_CALLS


def is_settled(links: Collection[Link]) -> bool:
    """Whether more calls are unlikely to show a further bad link."""
    wrong = [link.wrong_calls for link in links if link.wrong_calls]
    return is_enough(links) and sum(wrong) >= _ENOUGH_PER_LINK * len(wrong)


def undecided(*reasons: str) -> Blame:
    """A blame that names nobody, and says why."""
    first, *more = reasons
    return Blame("undecided", (), (f"who is at fault is not decided: {first}", *more))


def judge(links: Collection[Link], hosts: Hosts, tried: str) -> Blame:
    """Name the link, rank, host or library that explains every failing link. At least one must have failed.

    `tried` names the calls, such as "all_reduce in pairs".
    """
    bad = sorted((link for link in links if link.wrong_calls), key=lambda link: (link.sender, link.receiver))
    pairs = {frozenset((link.sender, link.receiver)) for link in links}
    failed = {frozenset((link.sender, link.receiver)) for link in bad}
    clean = plural(len(pairs) - len(failed), "other pair")
    evidence = f"{tried}: {_list(bad)}; {f'{clean} had no wrong call' if failed < pairs else 'no clean pair'}"
    if not is_enough(links):
        return undecided("the fault is too rare to tell in the time allowed", evidence)
    if len(pairs) < 3:
        return undecided("too few pairs could be compared", evidence)
    named = _name_link(bad, failed, hosts) or _name_rank(bad, failed, pairs, hosts) or _name_host(failed, pairs, hosts)
    if named is not None:
        return Blame(named.culprit, named.ranks, (*named.lines, evidence))
    if len(failed) > _NEARLY_ALL * len(pairs):
        which = "every pair" if failed == pairs else "nearly every pair"
        line = f"at fault: the library, or a setting that all ranks share, since {which} of ranks fails"
        return Blame("library", (), (line, evidence))
    if failed == {pair for pair in pairs if len({hosts.names[rank] for rank in pair}) > 1}:
        return undecided("every pair that crosses the network fails, and none within a host", evidence)
    return undecided("no one rank, host or link explains every failing pair", evidence)


def _name_link(bad: list[Link], failed: set[frozenset[int]], hosts: Hosts) -> Blame | None:
    """The link, if only one pair failed."""
    if len(failed) > 1:
        return None
    sender, receiver = hosts.name(bad[0].sender), hosts.name(bad[0].receiver)
    link = f"from {sender} to {receiver}" if len(bad) == 1 else f"between {sender} and {receiver}, both ways"
    line = f"at fault: the link {link}; check that cable and its two ports"
    return Blame("link", (bad[0].sender, bad[0].receiver), (line,))


def _name_rank(bad: list[Link], failed: set[frozenset[int]], pairs: set[frozenset[int]], hosts: Hosts) -> Blame | None:
    """The rank that is in every failing pair, if there is one."""
    for rank in frozenset.intersection(*failed):
        # A rank with a few bad partners among many good ones has bad links.
        if 2 * len(failed) <= sum(rank in pair for pair in pairs):
            return None
        if all(link.sender == rank for link in bad):
            culprit, how = "sender", "as a sender: what it sends arrives wrong, and what it receives is right"
        elif all(link.receiver == rank for link in bad):
            culprit, how = "receiver", "as a receiver: it ends with wrong data whoever sends, and its partners do not"
        else:
            culprit, how = "rank", "whose pairs fail on its own side and on its partner's"
        return Blame(culprit, (rank,), (f"at fault: {hosts.name(rank)}, {how}",))
    return None


def _name_host(failed: set[frozenset[int]], pairs: set[frozenset[int]], hosts: Hosts) -> Blame | None:
    """The host, or the link between two hosts, that every failing pair uses and some clean pair does not."""
    routes = {frozenset(hosts.names[rank] for rank in pair) for pair in failed}
    clean = {frozenset(hosts.names[rank] for rank in pair) for pair in pairs - failed}
    common = frozenset.intersection(*routes)
    if len(common) == 1 and any(common.isdisjoint(route) for route in clean):
        (host,) = common
        ranks = hosts.ranks_on(host)
        if len(frozenset.union(*failed).intersection(ranks)) > 1:
            return Blame("host", ranks, (f"at fault: the host {host}, with {name_ranks(ranks)}",))
    if len(common) == 2 and all(any(host in route and len(route) == 2 for route in clean - routes) for host in common):
        line = f"at fault: the link between the hosts {' and '.join(sorted(common))}"
        return Blame("link", min(tuple(sorted(pair)) for pair in failed), (line,))
    return None


def _list(bad: list[Link]) -> str:
    first = bad[0]
    rest = [f"{link.sender} -> {link.receiver} in {link.wrong_calls:,}" for link in bad[1:_MOST_LINKS_NAMED]]
    if len(bad) > _MOST_LINKS_NAMED:
        rest.append(f"and {len(bad) - _MOST_LINKS_NAMED} more")
    lead = f"{first.sender} -> {first.receiver} was wrong in {first.wrong_calls:,} of {plural(first.calls, 'call')}"
    return ", ".join([lead, *rest])
