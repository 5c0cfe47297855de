"""Reads the culprit from which directed links carried wrong bytes, and says so when they do not decide."""

from collections.abc import Collection, Iterable

from rankproof.model.culprit import blame_wrong_data, find_culprit, pairs_of, undecided
from rankproof.model.hosts import Hosts
from rankproof.model.sweep import Blame, Link
from rankproof.units import plural

# If a fault struck anywhere alike, so many would all spare one pair of three less than once in 200 runs.
_ENOUGH_WRONG_CALLS = 16
_ENOUGH_PER_LINK = 4
# With this share of the pairs failing, no one part can be at fault.
_NEARLY_ALL = 0.8
_MOST_LINKS_NAMED = 4


def is_enough(links: Iterable[Link]) -> bool:
    """Whether the clean links would have failed too, had they the same fault."""
    bad = [link for link in links if link.wrong_calls]
    always = bool(bad) and all(link.wrong_calls >= max(link.calls, _ENOUGH_PER_LINK) for link in bad)
    return always or sum(link.wrong_calls for link in bad) >= _ENOUGH_WRONG_CALLS


def is_settled(links: Collection[Link]) -> bool:
    """Whether more calls are unlikely to show a further bad link."""
    wrong = [link.wrong_calls for link in links if link.wrong_calls]
    return is_enough(links) and sum(wrong) >= _ENOUGH_PER_LINK * len(wrong)


def judge(links: Collection[Link], hosts: Hosts, tried: str) -> Blame:
    """Name the link, rank, host or library that explains every failing link. At least one must have failed.

    `tried` names the calls, such as "all_reduce in pairs".
    """
    bad = sorted((link for link in links if link.wrong_calls), key=lambda link: (link.sender, link.receiver))
    edges = [(link.sender, link.receiver) for link in links]
    bad_edges = [(link.sender, link.receiver) for link in bad]
    pairs, failed = pairs_of(edges), pairs_of(bad_edges)
    clean = plural(len(pairs) - len(failed), "other pair")
    evidence = f"{tried}: {_list(bad)}; {f'{clean} had no wrong call' if failed < pairs else 'no clean pair'}"
    if not is_enough(links):
        return undecided("the fault is too rare to tell in the time allowed", evidence)
    if len(pairs) < 3:
        return undecided("too few pairs could be compared", evidence)
    if (culprit := find_culprit(bad_edges, edges, hosts)) is not None:
        return blame_wrong_data(culprit, hosts, evidence)
    if len(failed) > _NEARLY_ALL * len(pairs):
        which = "every pair" if failed == pairs else "nearly every pair"
        line = f"at fault: the library, or a setting that all ranks share, since {which} of ranks fails"
        return Blame("library", (), (line, evidence))
    if failed == {pair for pair in pairs if len({hosts.names[rank] for rank in pair}) > 1}:
        return undecided("every pair that crosses the network fails, and none within a host", evidence)
    return undecided("no one rank, host or link explains every failing pair", evidence)


def _list(bad: list[Link]) -> str:
    first = bad[0]
    rest = [f"{link.sender} -> {link.receiver} in {link.wrong_calls:,}" for link in bad[1:_MOST_LINKS_NAMED]]
    if len(bad) > _MOST_LINKS_NAMED:
        rest.append(f"and {len(bad) - _MOST_LINKS_NAMED} more")
    lead = f"{first.sender} -> {first.receiver} was wrong in {first.wrong_calls:,} of {plural(first.calls, 'call')}"
    return ", ".join([lead, *rest])
