"""The matrix of directed links, with each one's bandwidth, so that a wrong or a slow one stands out."""

from collections.abc import Mapping, Sequence
from statistics import median_high
from xml.etree.ElementTree import Element

from rankproof.model.sweep import Link
from rankproof.report.markup import tag
from rankproof.units import Spans, plural, spell_rate

_MOST_RANKS = 24
# The rule of the releases whose reports give a link's rate and no verdict.
_SLOW_SHARE_OF_MEDIAN = 0.5


def draw_links(links: Sequence[Link], hosts: Mapping[str, Spans]) -> Element:
    host_of = {rank: host for host, spans in hosts.items() for start, stop in spans for rank in range(start, stop)}
    speeds = _relative_speeds(links, host_of)
    by_pair = {(link.sender, link.receiver): link for link in sorted(links, key=lambda link: link.wrong_calls)}
    worst_first = sorted(links, key=lambda link: (not link.wrong_calls, not link.slow, speeds.get(link, 1)))
    everyone = list(dict.fromkeys(rank for link in worst_first for rank in (link.sender, link.receiver)))
    ranks = sorted(everyone[:_MOST_RANKS])
    fastest = max(link.bytes_per_second or 0 for link in links)

    def name(rank: int, word: str, scope: str) -> Element:
        host = tag("small", host_of[rank]) if len(hosts) > 1 and rank in host_of else None
        return tag("th", f"{word} {rank}", host, scope=scope)

    def cell(sender: int, receiver: int) -> Element:
        if (link := by_pair.get((sender, receiver))) is None:
            return tag("td.self") if sender == receiver else tag("td.untested", title="not tested")
        return _cell(link, speeds.get(link, 1), fastest)

    head = tag("thead", tag("tr", tag("td.self"), (name(rank, "to", "col") for rank in ranks)))
    rows = (tag("tr", name(sender, "from", "row"), (cell(sender, rank) for rank in ranks)) for sender in ranks)
    wrong = sum(bool(link.wrong_calls) for link in links)
    slow = sum(_is_slow(link, speed) for link, speed in speeds.items())
    cut = f" The {len(ranks)} ranks with the worst links are drawn, of {len(everyone):,}."
    return tag(
        "div",
        tag(
            "p",
            f"{plural(len(links), 'link')} tested: {wrong:,} wrong, {slow:,} slow.",
            cut if len(ranks) < len(everyone) else None,
        ),
        tag("div.scrolls", tag("table.links", head, tag("tbody", rows))),
        tag(
            "p.legend",
            tag("span", tag("i.key.pass", "✓"), "right"),
            tag("span", tag("i.key.fail", "✕"), "wrong calls"),
            tag("span", tag("i.key.slow", "▼"), "far behind the others of its kind (within or between hosts)"),
            tag("span", tag("i.key.inconclusive", "?"), "lagged once, and was not timed again")
            if any(map(_is_unjudged, links))
            else None,
            tag("span", tag("i.key.untested"), "not tested"),
        ),
    )


def _is_slow(link: Link, speed: float) -> bool:
    """The survey's own verdict. A report from before the survey has no latencies, and is judged by the median."""
    if link.slow is None and link.latency_us is None:
        return speed < _SLOW_SHARE_OF_MEDIAN
    return bool(link.slow)


def _is_unjudged(link: Link) -> bool:
    return link.slow is None and link.latency_us is not None


def _how_slow(link: Link, speed: float) -> str:
    if link.share is not None:
        return f"slow: {100 * link.share:.2g}% of the usual"
    # A report that judged its links may list only the slow ones, so their median says nothing.
    return "slow" if link.slow else f"slow: {speed:.0%} of median"


def _relative_speeds(links: Sequence[Link], host_of: Mapping[int, str]) -> dict[Link, float]:
    """Compare each link with its own kind, within or between hosts: beside shared memory, any cable is slow."""
    kinds: dict[bool, dict[Link, float]] = {}
    for link in links:
        if link.bytes_per_second and link.bytes_per_second > 0:
            local = host_of.get(link.sender) == host_of.get(link.receiver)
            kinds.setdefault(local, {})[link] = link.bytes_per_second
    speeds: dict[Link, float] = {}
    for kind in kinds.values():
        usual = median_high(kind.values())
        speeds |= {link: speed / usual for link, speed in kind.items()}
    return speeds


def _cell(link: Link, speed: float, fastest: float) -> Element:
    bandwidth = spell_rate(link.bytes_per_second) if link.bytes_per_second else ""
    if link.wrong_calls:
        state, first, second = "fail", f"✕ {link.wrong_calls:,} of {link.calls:,} wrong", bandwidth
    elif _is_slow(link, speed):
        state, first, second = "slow", f"▼ {bandwidth}", _how_slow(link, speed)
    elif _is_unjudged(link):
        state, first, second = "inconclusive", f"? {bandwidth}", "not judged"
    else:
        state, first, second = "pass", f"✓ {bandwidth or 'right'}", ""
    share = (link.bytes_per_second or 0) / fastest if fastest > 0 else 0
    return tag(
        f"td.{state}",
        first,
        tag("small", second) if second else None,
        tag("i.meter", style=f"--width:{share:.1%}") if bandwidth else None,
        title=f"rank {link.sender} to rank {link.receiver}: {link.wrong_calls:,} of {plural(link.calls, 'call')} wrong",
    )
