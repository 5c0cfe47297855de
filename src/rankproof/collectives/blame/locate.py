"""After a sweep: who is at fault for each cause, and how each link fares."""

from dataclasses import replace
from itertools import combinations

from rankproof.collectives.blame.judge import Hosts, undecided
from rankproof.collectives.blame.links import Edge, Links, add_link, count_links, on_pair
from rankproof.collectives.blame.search import CulpritSearch
from rankproof.collectives.diagnose.causes import Cause
from rankproof.collectives.evidence import Failure
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.probe import Prober
from rankproof.model.cases import DTYPES, Case
from rankproof.units import KIB, MIB

_MOST_SECONDS = 8.0
_SHARE_OF_EXPLAIN_TIME = 0.3
_SHARE_FOR_SURVEY = 0.2
# After a soak that passed, the survey may take this share of its duration, or these seconds if that is more.
_SHARE_OF_SOAK, _SECONDS_AFTER_SHORT_SOAK = 0.1, 2
_MOST_CAUSES = 3
# With more ranks than this, a report lists only the links that failed.
_MOST_RANKS_IN_FULL = 16
# The survey's message is as large as the sweep's largest, within these bounds.
_SMALLEST_MESSAGE, _LARGEST_MESSAGE = 4 * KIB, 4 * MIB
_CALLS_PER_ROUND, _TIMED_ROUNDS = 2, 2
# Each pair is a group, which takes about a second to set up on GPUs.
_MOST_PAIRS = 120


def survey_after_soak(prober: Prober, options: Options, ledger: Ledger) -> None:
    """Time each link after a soak that passed. Wrong bytes in the survey make the soak fail."""
    wanted = max(_SECONDS_AFTER_SHORT_SOAK, _SHARE_OF_SOAK * (options.duration or 0))
    prober.seconds_left = min(_budget(options), wanted)
    links, failures = _survey(prober, options, ledger, explain=None)
    for failure in failures:
        ledger.add_failure(failure, was_passed=False)
    ledger.links = [links[edge] for edge in sorted(links)]


def locate_faults(prober: Prober, options: Options, ledger: Ledger, causes: list[Cause]) -> None:
    """Set `blame` on the best supported causes, and add the evidence to the ledger's links."""
    budget, hosts = _budget(options), _hosts(ledger, prober.ranks)
    links: Links = {(link.sender, link.receiver): link for link in ledger.links}
    # A call that raises cannot be made among fewer ranks without putting them out of step.
    causes = [cause for cause in causes if cause.kind != "error"][:_MOST_CAUSES]
    ledger.activity = "looking for the rank or link at fault"
    prober.seconds_left = 0
    for cause in causes:
        if prober.ranks == 2:
            cause.blame = undecided("telling a rank from a link from the library takes at least 3 ranks")
            continue
        prober.seconds_left += budget * (1 - _SHARE_FOR_SURVEY) / len(causes)
        search = CulpritSearch(prober, hosts, cause, ledger)
        cause.blame = search.run()
        prober.runner.release_groups()
        for link in search.links.values():
            if link.wrong_calls or prober.ranks <= _MOST_RANKS_IN_FULL:
                add_link(links, link)
    if causes and _has_real_links(options) and not any(link.bytes_per_second for link in links.values()):
        prober.seconds_left = budget * _SHARE_FOR_SURVEY
        timed, _ = _survey(prober, options, ledger, explain=False)
        for link in timed.values():
            add_link(links, link)
    ledger.links = [links[edge] for edge in sorted(links)]


def _budget(options: Options) -> float:
    return min(_MOST_SECONDS, options.explain_time * _SHARE_OF_EXPLAIN_TIME)


def _has_real_links(options: Options) -> bool:
    return not options.simulated


def _hosts(ledger: Ledger, ranks: int) -> Hosts:
    held = ledger.roster.holders("host") if ledger.roster else {}
    names = {rank: host for host, holders in held.items() for rank in holders}
    return Hosts([names.get(rank, "") for rank in range(ranks)])


def _survey(prober: Prober, options: Options, ledger: Ledger, *, explain: bool | None) -> tuple[Links, list[Failure]]:
    """Try and time each link by itself, so that a slow one stands out.

    A bandwidth is that of a checked transfer, so filling and checking are part of its time.
    """
    ledger.activity = "timing the links"
    prober.publish()
    largest = max(size for account in ledger.ops.values() for size in (0, *account.sizes))
    count = max(_SMALLEST_MESSAGE, min(largest, _LARGEST_MESSAGE)) // DTYPES["int32"].size
    timed_rounds = _TIMED_ROUNDS if _has_real_links(options) else 0
    links: Links = {}
    failures: list[Failure] = []
    for pair in _pairs(_hosts(ledger, prober.ranks)):
        if not prober.has_time:
            break
        cases = on_pair(Case("broadcast", "int32", count), pair)
        if not all(map(prober.can_run, cases)):
            cases = prober.runnable(on_pair(Case("send_recv", "int32", count), pair))
        for case in cases:
            carried: Links = {}
            seconds = []
            # The first round connects the pair and warms the buffers.
            for _ in range(1 + timed_rounds):
                probes = prober.probe_cases([case], _CALLS_PER_ROUND, explain=explain)
                count_links(carried, probes, prober.ranks)
                failures += [probe.failure for probe in probes if probe.failure and not probe.raised]
                seconds += [prober.last_seconds for _ in probes]
            moved = len(carried) * _CALLS_PER_ROUND * case.size
            rate = round(moved / max(min(seconds[1:]), 1e-9)) if seconds[1:] else None
            for link in carried.values():
                add_link(links, replace(link, bytes_per_second=rate))
        prober.runner.release_groups()
    return links, failures


def _pairs(hosts: Hosts) -> list[Edge]:
    """The pairs to survey: all of them if they are few, or else neighbours, first those on different hosts."""
    size = len(hosts.names)
    if size * (size - 1) // 2 <= _MOST_PAIRS:
        return list(combinations(range(size), 2))
    neighbours = [(rank, rank + 1) for rank in range(size - 1)] + [(0, size - 1)]
    return sorted(neighbours, key=lambda pair: hosts.names[pair[0]] == hosts.names[pair[1]])[:_MOST_PAIRS]
