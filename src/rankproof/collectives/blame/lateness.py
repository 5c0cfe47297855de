"""Finds a rank that holds a collective up by its own delay, which no timing of links can show.

While one rank dawdles the others wait, so the call takes equally long on all of them. But a rank that enters last waits
for nobody: its time is its own. So each rank in turn is made to come last, to a call too small for bandwidth to matter.
"""

import math
from contextlib import suppress
from dataclasses import replace

from rankproof.collectives.blame.survey import good_place, is_delayed
from rankproof.collectives.evidence import CallTimes, Failure, Gap, TimingPlan
from rankproof.collectives.probe import Prober
from rankproof.model.cases import ROOTED_OPS, Case
from rankproof.model.hosts import Hosts
from rankproof.model.sweep import Blame
from rankproof.units import spans_of, spell_time

# More ranks than this come last in as many groups, and a late group is split again.
_MOST_GROUPS = 8
_CALLS, _CALLS_TO_CONFIRM = 3, 15
# Seconds. A call this long stands out from chance by itself, so one is enough to pick the suspects.
_LONG_CALL = 0.03
# Seconds. No scheduler delays a call so long, so a few such calls are proof enough.
_VERY_LONG_CALL = 0.1
# The others' head start, in calls: it must cover the delay of any of them.
_HEAD_START = 2


class _CutShortError(Exception):
    """A trial gave no times, for the reason in `LateRankSearch.gap`."""


class LateRankSearch:
    """Looks for the ranks that come late to `case`, a small call on all ranks, within the prober's `seconds_left`."""

    def __init__(self, prober: Prober, hosts: Hosts, case: Case) -> None:
        self.blames: list[Blame] = []
        self.gap: Gap | None = None
        """Why the search did not finish. Only without one does an empty `blames` mean that nobody is late."""
        self.failures: list[Failure] = []
        """The call that raised, if one did."""
        self._prober, self._hosts, self._case = prober, hosts, case

    def run(self) -> None:
        with suppress(_CutShortError):
            plain = self._time(self._case, _CALLS, TimingPlan()).median
            if is_delayed(plain, 0):
                self._search(plain)

    def _search(self, plain: float) -> None:
        """Have each group of ranks come last, and narrow down those that are slow even then."""
        case = self._case
        # A root has more to do than the others. So each rank is timed as the root, or else the root is not judged.
        moves_root = case.op in ROOTED_OPS and self._prober.can_run(replace(case, root=1))
        fixed_root = case.root if case.op in ROOTED_OPS and not moves_root else None
        calls_to_pick = 1 if plain > _LONG_CALL else _CALLS
        calls_to_confirm = _CALLS if plain > _VERY_LONG_CALL else _CALLS_TO_CONFIRM

        def time_last(ranks: range, calls: int) -> CallTimes:
            plan = TimingPlan(0, spans_of(ranks), _HEAD_START * plain)
            return self._time(replace(case, root=ranks[0]) if moves_root else case, calls, plan)

        suspects, usual = [range(self._prober.ranks)], None
        while suspects:
            ranks = suspects.pop(0)
            width = math.ceil(len(ranks) / _MOST_GROUPS)
            groups = [ranks[start : start + width] for start in range(0, len(ranks), width)]
            seconds = {group: time_last(group, calls_to_pick).median for group in groups}
            usual = usual or sorted(seconds.values())[good_place(len(groups))]
            for group in (group for group in groups if is_delayed(seconds[group], usual)):
                if len(group) > 1:
                    suspects.append(group)
                elif group[0] != fixed_root:
                    # A busy machine delays some calls of any rank, but a late rank is late for all.
                    again = time_last(group, calls_to_confirm)
                    if is_delayed(min(again.calls), usual):
                        self.blames.append(_describe(group[0], case, again.median, usual, self._hosts))

    def _time(self, case: Case, calls: int, plan: TimingPlan) -> CallTimes:
        prober = self._prober
        if not prober.has_time:
            self.gap = prober.why_out_of_time
            raise _CutShortError
        probes = prober.probe([prober.trial(case, calls, timing=plan)])
        if probes and probes[0].times:
            return probes[0].times
        self.failures += [probe.failure for probe in probes if probe.failure]
        self.gap = Gap.RAISED if self.failures else Gap.REFUSED
        raise _CutShortError


def _describe(rank: int, case: Case, seconds: float, usual: float, hosts: Hosts) -> Blame:
    return hosts.blame(
        "late",
        (rank,),
        f"{hosts.lead(rank)} arrives {spell_time(seconds - usual)} late for each call",
        f"with all others waiting, a small {case.op} takes it {spell_time(seconds)}, and others {spell_time(usual)}",
        "the delay is its own and not a link's: check its CPU's load and clock, its device, and its own code",
    )
