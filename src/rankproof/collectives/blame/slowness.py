"""Names the hosts, ranks and links behind a survey's slow links."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from statistics import median

from rankproof.collectives.blame.survey import SMALL, Lag, LinkSurvey
from rankproof.model.culprit import Culprit, find_culprit, undecided
from rankproof.model.hosts import Edge, Hosts
from rankproof.model.sweep import Blame
from rankproof.text import some
from rankproof.units import exact_size, plural, spell_rate, spell_time

# More bad cables than this at once are likelier to be a tier of the network.
_MOST_SEPARATE_LINKS = 2
_DOES = {
    "sender": "sends slowly",
    "receiver": "receives slowly",
    "rank": "sends and receives slowly",
    "host": "has slow links",
}
_CHECK_LINK = "check that cable, its two ports and the route between them"
_CHECK_PORT = "check its network card and cable, the speed of its port, and what else uses them"
_CHECK_RANK = "check its device, its bus and the cores that it is bound to"
_CHECK_DELAY = "the bytes are not what takes the time: look for a busy CPU, or for queueing on the way"


def blame_slow_links(survey: LinkSurvey, hosts: Hosts, late: Sequence[Blame] = ()) -> list[Blame]:
    """One blame for each culprit. `late` are those of ranks that arrive late, which delays all their links."""
    late_ranks = {rank for blame in late for rank in blame.ranks}
    narrow = {edge: lag for edge, lag in survey.lags.items() if lag.size != SMALL}
    delayed = {edge: lag for edge, lag in survey.lags.items() if lag.size == SMALL and late_ranks.isdisjoint(edge)}
    judged = [edge for edge in survey.seconds if edge not in survey.unsettled]
    blames = [*blame_lags(narrow, judged, hosts), *late, *blame_lags(delayed, judged, hosts)]
    return sorted(blames, key=lambda blame: not blame.ranks)


def blame_lags(lags: Mapping[Edge, Lag], judged: Collection[Edge], hosts: Hosts) -> Iterator[Blame]:
    """Blame the links that lag in one way, among all that were judged."""
    kinds = {hosts.is_within(edge) for edge in lags}
    tested = [edge for edge in judged if hosts.is_within(edge) in kinds]
    unexplained = set(lags)
    for edges in _by_likely_culprit(set(lags), tested, hosts):
        if edges & unexplained and (culprit := find_culprit(edges, tested, hosts)) is not None:
            unexplained -= edges
            yield _describe(culprit, {edge: lags[edge] for edge in sorted(edges)}, len(judged), hosts)
    if unexplained:
        evidence = _evidence({edge: lags[edge] for edge in sorted(unexplained)}, len(judged))
        yield undecided(
            "no one rank, host or link explains the slow links, which may be a tier of the network", evidence
        )


def _by_likely_culprit(slow: set[Edge], tested: Sequence[Edge], hosts: Hosts) -> Iterator[set[Edge]]:
    """All slow links; then those of each host or rank that has no good link in or out; then the rest by route."""
    if not slow:
        return
    yield slow
    rest, ranks = set(slow), sorted({rank for edge in slow for rank in edge})
    for part in (*(set(hosts.ranks_on(host)) for host in hosts.of_ranks(ranks)), *({rank} for rank in ranks)):
        sides = ({edge for edge in tested if edge[side] in part and edge[1 - side] not in part} for side in (0, 1))
        edges = {edge for side in sides if len(side) > 1 and side <= slow for edge in side}
        if edges & rest:
            rest -= edges
            yield edges
    routes: dict[frozenset[object], set[Edge]] = {}
    for edge in sorted(rest):
        routes.setdefault(frozenset(edge if hosts.is_within(edge) else hosts.of_ranks(edge)), set()).add(edge)
    if len(routes) <= _MOST_SEPARATE_LINKS:
        yield from routes.values()


def _describe(culprit: Culprit, lags: Mapping[Edge, Lag], judged: int, hosts: Hosts) -> Blame:
    typical = sorted(lags.values(), key=lambda lag: lag.usual / lag.seconds)[len(lags) // 2]
    is_delay, is_within = typical.size == SMALL, all(map(hosts.is_within, lags))
    if culprit.kind == "link":
        route = "from {} to {}" if culprit.is_one_way else "between {} and {}"
        headline = f"the link {route.format(*culprit.ends(hosts))} is slow"
        advice = "check the bus between those two ranks' devices or cores" if is_within else _CHECK_LINK
    else:
        headline = f"{hosts.lead(*culprit.ranks)} {_DOES[culprit.kind]}"
        advice = _CHECK_RANK if is_within else _CHECK_PORT
    if is_delay:
        headline, advice = f"{headline}: {spell_time(typical.seconds - typical.usual)} of delay", _CHECK_DELAY
    else:
        headline += f": {100 * typical.usual / typical.seconds:.2g}% of the usual bandwidth"
    return hosts.blame(culprit.kind, culprit.ranks, headline, _evidence(lags, judged), advice)


def _evidence(lags: Mapping[Edge, Lag], judged: int) -> str:
    listed = some(
        [f"{sender} -> {receiver} {_figure(lag.size, lag.seconds)}" for (sender, receiver), lag in lags.items()]
    )
    size = max(lag.size for lag in lags.values())
    usual = _figure(size, median(lag.usual for lag in lags.values() if lag.size == size))
    return f"{len(lags):,} of {plural(judged, 'link')} lag at {exact_size(size)}: {listed}; a good one {usual}"


def _figure(size: int, seconds: float) -> str:
    return f"takes {spell_time(seconds)}" if size == SMALL else f"carries {spell_rate(size / seconds)}"
