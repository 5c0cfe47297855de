"""Times each link by itself, so that a slow one stands out."""

from dataclasses import replace
from itertools import combinations

from rankproof.collectives.blame.judge import Hosts
from rankproof.collectives.blame.prober import Edge, Links, Prober, add_link, count_links, on_pair
from rankproof.collectives.evidence import Failure
from rankproof.model.cases import Case
from rankproof.units import KIB, MIB

_SMALLEST, _LARGEST = 4 * KIB, 4 * MIB
_CALLS, _TIMINGS = 2, 2
# Each pair is a group, which takes about a second to set up on GPUs.
_MOST_PAIRS = 120


def survey_links(prober: Prober, hosts: Hosts, size: int, *, timed: bool, explain: bool) -> tuple[Links, list[Failure]]:
    """A rate is that of a checked transfer of about `size` bytes, so filling and checking are part of its time."""
    links: Links = {}
    failures: list[Failure] = []
    count = max(_SMALLEST, min(size, _LARGEST)) // 4
    for pair in _pairs(hosts):
        cases = on_pair(Case("broadcast", "int32", count), pair)
        if not all(map(prober.can_run, cases)):
            cases = prober.runnable(on_pair(Case("send_recv", "int32", count), pair))
        for case in cases if prober.has_time else ():
            carried: Links = {}
            seconds = []
            # The first round connects the pair and warms the buffers.
            for _ in range(1 + _TIMINGS * timed):
                probes = prober.run([case], _CALLS, explain=None if explain else False)
                count_links(carried, probes, prober.size)
                failures += [probe.failure for probe in probes if probe.failure]
                seconds.append(prober.last_seconds)
            rate = round(len(carried) * _CALLS * case.size / max(min(seconds[1:]), 1e-9)) if timed else None
            for link in carried.values():
                add_link(links, replace(link, bytes_per_second=rate))
        prober.release_groups()
    return links, failures


def _pairs(hosts: Hosts) -> list[Edge]:
    """All of them if they are few. Else neighbours, first those on different hosts."""
    size = len(hosts.names)
    if size * (size - 1) // 2 <= _MOST_PAIRS:
        return list(combinations(range(size), 2))
    neighbours = [(rank, rank + 1) for rank in range(size - 1)] + [(0, size - 1)]
    return sorted(neighbours, key=lambda pair: hosts.names[pair[0]] == hosts.names[pair[1]])[:_MOST_PAIRS]
