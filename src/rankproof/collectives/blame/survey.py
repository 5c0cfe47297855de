"""Checks and times each directed link by itself, in rounds of pairs that share no rank.

A link climbs a ladder of message sizes until it is plainly busy, so a crawling one costs little time and cannot time
out. Links are compared at the same size, and only with their own kind: beside shared memory, any cable is slow.

A link that lags is only a suspect, since its round may have met a busy moment or shared a port. It is timed again
alone, in turns with a good link, and is slow only if its best time is still far behind that one's median.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median_high

from rankproof.collectives.blame.links import Links, count_links, on_pair
from rankproof.collectives.blame.rounds import choose_pairs, in_rounds
from rankproof.collectives.evidence import Failure, Gap, TimingPlan
from rankproof.collectives.probe import Probe, Prober
from rankproof.model.cases import DTYPES, ONE_WAY_API, Case
from rankproof.model.hosts import Edge, Hosts
from rankproof.model.sweep import Link
from rankproof.units import KIB, MIB

SMALL = 256
"""The bytes of a message whose time is all latency."""

_LADDER = (64 * KIB, 512 * KIB, 4 * MIB)
# Once a message's bytes take this long, they set the pace, and a larger one would only cost time.
_BUSY_SECONDS = 0.03
# A link that takes this long over a small message might time out on a large one.
_STALLED_SECONDS = 0.25
_CHECKED_CALLS, _TIMED_CALLS = 2, 5
# The rest of the time is kept for the suspects.
_SHARE_FOR_ROUNDS = 0.5
_RETIMINGS = 6
_SHARE_DIGITS = 5
# Each takes two groups, and a group about a second to set up on GPUs.
_MOST_SUSPECTS = 48
# A link is slow below this share of a good one's bandwidth. A port or a bus that steps down halves it.
_SLOW_SHARE = 0.6
# That holds where a good link's times agree within this factor, as when the wire sets the pace.
_STEADY = 1.1
# Where they do not, a CPU sets it, and healthy links differ more.
_UNSTEADY_SHARE = 1 / 3
# Between the CPUs of one host a message is a copy, whose speed hangs on caches, pages and sockets.
_SHARE_IN_MEMORY = 1 / 10
# Small messages' times scatter widely, so a delayed one must take this many times the usual.
_DELAY_FACTOR = 4
# It must also be later by these seconds, which a scheduler alone can add.
_LEAST_DELAY = 1e-3
# If a small message is late by this share of what a large one is, the bytes are not what takes the time.
_SHARE_THAT_IS_DELAY = 1 / 2
# The good link is this far down from the fastest. The median would not do: a bad host of three has most of the links.
_GOOD_QUANTILE = 1 / 4
# The calls that time a link, the best first. A broadcast may do more than send one message: MPICH's is slower from
# any root but a host's first rank, which makes a healthy link look slow in one direction.
_FORMS = (Case("broadcast", "int32", 0, api=ONE_WAY_API), Case("broadcast", "int32", 0), Case("send_recv", "int32", 0))


@dataclass(frozen=True)
class Lag:
    """A slow link's seconds for a message of `size` bytes, beside a good link's. At `SMALL`, it is a delay."""

    size: int
    seconds: float
    usual: float


def good_place(count: int) -> int:
    """Which of so many timings, the fastest first, stands for a healthy one."""
    return math.floor((count - 1) * _GOOD_QUANTILE)


def is_delayed(seconds: float, usual: float) -> bool:
    """Whether a small message or call took too long for chance."""
    return seconds > max(_DELAY_FACTOR * usual, usual + _LEAST_DELAY)


class LinkSurvey:
    """Checks and times the links within the prober's `seconds_left`. Call `time_links` or `check_links`, once."""

    def __init__(self, prober: Prober, hosts: Hosts, explain: bool | None, *, on_gpu: bool) -> None:
        self.seconds: dict[Edge, dict[int, float]] = {}
        """For each size that a link reached, its median time."""
        self.lags: dict[Edge, Lag] = {}
        self.unsettled: dict[Edge, Gap] = {}
        """Suspects that could not be timed again, and why."""
        self.untimed: Counter[Gap] = Counter()
        self.failures: list[Failure] = []
        """Wrong bytes, and calls that raised."""
        self._prober, self._hosts, self._explain = prober, hosts, explain
        self._on_gpu = on_gpu
        self._checked: Links = {}
        self._raised: set[Edge] = set()
        self._good_links: dict[tuple[bool, int], Edge] = {}
        self._calls: dict[Edge, Case] = {}
        """The call that uses each link. One call may use both directions."""

    def check_links(self, size: int) -> None:
        for cases in self._rounds(0):
            self._check(_sized(case, size) for case in cases)

    def time_links(self, largest: int) -> None:
        ladder = [SMALL, *(size for size in _LADDER if size < largest), largest - largest % DTYPES["int32"].size]
        for cases in self._rounds(self._prober.seconds_left * (1 - _SHARE_FOR_ROUNDS)):
            edges = {edge for case in cases for edge in _edges_of(case)}
            for size in ladder:
                # The check comes first, since it makes the groups, and that takes all ranks.
                self._check(_sized(case, size) for case in cases)
                cases = [case for case in cases if self._raised.isdisjoint(_edges_of(case))]
                for case, seconds in self._time(cases, size).items():
                    for edge in _edges_of(case):
                        self.seconds.setdefault(edge, {})[size] = seconds
                cases = [case for case in cases if self._climbs_on(_edges_of(case)[0], size)]
            self.untimed.update(self._why_no_time_came(edge) for edge in sorted(edges) if edge not in self.seconds)
        self._settle_suspects()

    @property
    def visible_share(self) -> float:
        """A link with less than this share of a good one's bandwidth is found, whatever its kind."""
        return min((self._slow_share(edge, is_steady=False) for edge in self.seconds), default=0.0)

    def links(self) -> Iterator[Link]:
        """Each link that was tried, with its calls and what the timing showed."""
        for edge, link in self._checked.items():
            if times := self.seconds.get(edge):
                size = max(times)
                link = replace(
                    link, bytes_per_second=round(size / times[size]), latency_us=round(times[SMALL] * 1e6, 2)
                )
                if edge not in self.unsettled:
                    link = replace(link, slow=edge in self.lags, share=round(self._share_of_usual(edge), _SHARE_DIGITS))
            yield link

    def _share_of_usual(self, edge: Edge) -> float:
        if lag := self.lags.get(edge):
            return lag.usual / lag.seconds
        size = max(self.seconds[edge])
        return self.seconds[self._good_link(edge, size)][size] / self.seconds[edge][size]

    def _rounds(self, seconds_to_spare: float) -> Iterator[list[Case]]:
        """The calls of each round that there is time for. Counts the links that get none."""
        prober, pairs = self._prober, choose_pairs(self._hosts)
        calls = {pair: cases for pair in pairs if (cases := self._calls_between(pair))}
        self._leave_out(math.comb(prober.ranks, 2) - len(pairs), Gap.NOT_PAIRED)
        self._leave_out(len(pairs) - len(calls), Gap.NO_CALL)
        for pairs in in_rounds(calls):
            if not prober.has_time or prober.seconds_left < seconds_to_spare:
                self._leave_out(len(pairs), prober.why_out_of_time)
                continue
            cases = [case for pair in pairs for case in calls[pair]]
            self._calls |= {edge: case for case in cases for edge in _edges_of(case)}
            yield cases
            prober.runner.release_groups()

    def _leave_out(self, pairs: int, gap: Gap) -> None:
        if pairs:
            self.untimed[gap] += 2 * pairs  # A link in each direction.

    def _why_no_time_came(self, *edges: Edge) -> Gap:
        if not self._raised.isdisjoint(edges):
            return Gap.RAISED
        return Gap.INTERRUPTED if self._prober.interrupted else Gap.REFUSED

    def _keep_failures(self, probes: Iterable[Probe]) -> None:
        for probe in probes:
            if probe.failure:
                self.failures.append(probe.failure)
            if probe.raised:
                self._raised.update(_edges_of(probe.case))

    def _calls_between(self, pair: Edge) -> list[Case]:
        """The first form of call that the back end has for this pair. Those that go one way come first."""
        return next(filter(None, (self._prober.runnable(on_pair(_sized(form, SMALL), pair)) for form in _FORMS)), [])

    def _check(self, cases: Iterable[Case]) -> None:
        probes = self._prober.probe_cases(cases, _CHECKED_CALLS, explain=self._explain)
        count_links(self._checked, probes, self._prober.ranks)
        self._keep_failures(probes)

    def _time(
        self, cases: Sequence[Case], size: int, calls: int = _TIMED_CALLS, *, anew: bool = False
    ) -> dict[Case, float]:
        """Each call's median time at this size. Disjoint pairs run side by side."""
        trials = [self._prober.trial(_sized(case, size), calls, timing=TimingPlan(new_buffers=anew)) for case in cases]
        probes = self._prober.probe(trials)
        self._keep_failures(probes)
        return {_sized(probe.case, SMALL): probe.times.median for probe in probes if probe.times}

    def _climbs_on(self, edge: Edge, size: int) -> bool:
        times = self.seconds.get(edge, {})
        return size in times and times[size] - times[SMALL] < _BUSY_SECONDS and times[SMALL] < _STALLED_SECONDS

    def _settle_suspects(self) -> None:
        """Time again each link that lags, the worst first."""
        suspects: list[tuple[float, Edge, Edge, int]] = []
        for edge, times in self.seconds.items():
            size = SMALL if self._has_delay(edge) else max(times)
            reference = self._good_link(edge, size)
            if self._lags(edge, size, self.seconds[reference][size]):
                suspects.append((self.seconds[reference][size] / times[size], edge, reference, size))
        for number, (_, edge, reference, size) in enumerate(sorted(suspects)):
            if number >= _MOST_SUSPECTS:
                self.unsettled[edge] = Gap.TOO_MANY
            elif not self._prober.has_time:
                self.unsettled[edge] = self._prober.why_out_of_time
            else:
                self._retime(edge, reference, size)
                self._prober.runner.release_groups()

    def _has_delay(self, edge: Edge) -> bool:
        """Whether a link is behind by its latency, and not by its bandwidth."""
        times, largest = self.seconds[edge], max(self.seconds[edge])
        usual = {size: self.seconds[self._good_link(edge, size)][size] for size in (SMALL, largest)}
        delay, excess = times[SMALL] - usual[SMALL], times[largest] - usual[largest]
        return is_delayed(times[SMALL], usual[SMALL]) and delay > _SHARE_THAT_IS_DELAY * excess

    def _good_link(self, edge: Edge, size: int) -> Edge:
        """The link to compare this one with: one of the faster of its kind that reached this size."""
        is_within = self._hosts.is_within(edge)
        if (is_within, size) not in self._good_links:
            peers = sorted(
                (times[size], peer)
                for peer, times in self.seconds.items()
                if size in times and self._hosts.is_within(peer) == is_within
            )
            _, self._good_links[is_within, size] = peers[good_place(len(peers))]
        return self._good_links[is_within, size]

    def _retime(self, suspect: Edge, reference: Edge, size: int) -> None:
        usual: list[float] = []
        best = self.seconds[suspect]
        for _ in range(_RETIMINGS):
            usual += self._time([self._calls[reference]], size, anew=True).values()
            calls = 1 if best[size] > _BUSY_SECONDS else _TIMED_CALLS  # A long call evens out chance by itself.
            again = list(self._time([self._calls[suspect]], size, calls, anew=True).values())
            if not usual or not again:
                self.unsettled[suspect] = self._why_no_time_came(suspect, reference)
                return
            best[size] = min(best[size], *again)
            if not self._lags(suspect, size, median_high(usual)):
                return
        if self._lags(suspect, size, median_high(usual), is_steady=max(usual) < _STEADY * min(usual)):
            self.lags[suspect] = Lag(size, best[size], median_high(usual))

    def _lags(self, edge: Edge, size: int, usual: float, *, is_steady: bool = True) -> bool:
        seconds = self.seconds[edge][size]
        if size == SMALL:
            return is_delayed(seconds, usual)
        return usual / seconds < self._slow_share(edge, is_steady=is_steady)

    def _slow_share(self, edge: Edge, *, is_steady: bool) -> float:
        if self._hosts.is_within(edge) and not self._on_gpu:
            return _SHARE_IN_MEMORY
        return _SLOW_SHARE if is_steady else _UNSTEADY_SHARE


def _sized(case: Case, size: int) -> Case:
    return replace(case, count=size // case.itemsize)


def _edges_of(case: Case) -> list[Edge]:
    """The links that a pair's call uses."""
    sender, receiver = case.world_rank(case.root), case.world_rank(1 - case.root)
    return [(sender, receiver)] if case.op == "broadcast" else [(sender, receiver), (receiver, sender)]
