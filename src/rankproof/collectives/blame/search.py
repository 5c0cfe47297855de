"""The search for one cause's culprit: its own call among fewer ranks, and plain messages over single links."""

from collections.abc import Sequence
from dataclasses import replace

from rankproof.collectives.blame.judge import is_settled, judge
from rankproof.collectives.blame.links import Links, count_links, on_group, on_pair, on_pairs
from rankproof.collectives.blame.narrowing import PANEL, Group, Narrowed, choose_panel, narrow
from rankproof.collectives.diagnose.causes import Cause, pace_order, varied_axes
from rankproof.collectives.evidence import Failure
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.probe import BATCH_SECONDS, Prober
from rankproof.model.cases import ROOTED_OPS, Case
from rankproof.model.culprit import undecided
from rankproof.model.hosts import Hosts
from rankproof.model.sweep import Blame
from rankproof.units import KIB, members, name_ranks, plural

# Those in which each rank hears straight from each other one come first.
_CLEAREST_OPS = ("all_to_all", "all_gather", "all_reduce", "reduce_scatter", "send_recv", "gather", "scatter")
_FIRST_CALLS = 4
# Up to this many ranks, send_recv is tried at every distance. Beyond it, at the powers of two.
_MOST_SHIFTS = 16
# A fault that has not shown in this many times the calls that it took before is not going to.
_PATIENCE = 16
# Narrowing takes many rounds, so each gives up sooner.
_PATIENCE_IN_NARROWING = 8
# Large enough for a fault to show in every call, and small enough to be quick.
_HANDIEST_SIZE = 4 * KIB
_NO_TIME = "the time for explaining ran out (see --explain-time)"


class CulpritSearch:
    """Finds who is at fault for one cause.

    The failing call is narrowed to a panel of a few ranks, and then made by every pair of them. If no pair fails,
    larger groups are tried, and then plain messages.
    """

    def __init__(self, prober: Prober, hosts: Hosts, cause: Cause, ledger: Ledger) -> None:
        self.links: Links = {}
        """The evidence behind the answer."""
        self._prober, self._hosts, self._cause = prober, hosts, cause
        self._failure, self._period = _choose_failure(cause, ledger)
        self._case = self._failure.case
        self._everyone = tuple(range(prober.ranks))

    def run(self) -> Blame:
        if not all(map(self._prober.can_run, on_pair(self._case, (0, 1)))) or self._case.op == "send_recv":
            return self._by_messages(self._everyone) or self._without_subgroups()
        narrowed, panel = Narrowed(self._everyone, False), self._everyone
        if len(panel) > PANEL:
            narrowed = narrow(self._case.group or panel, self._failing)
            panel = choose_panel(narrowed.group[:PANEL], self._hosts)
        links = self._repeat(on_pairs(self._case, panel), self._period)
        if not any(link.wrong_calls for link in links.values()):
            self.links = links
            return self._by_larger_groups(narrowed) or self._by_messages(self._everyone) or self._unreproduced(links)
        blame = judge(links.values(), self._hosts, f"{self._case.op} in pairs")
        self.links = links
        if blame.culprit == "undecided":
            return replace(blame, lines=(*blame.lines, *self._lone_observer()))
        return self._with_rest_checked(self._with_direction(blame, panel))

    def _repeat(self, cases: Sequence[Case], period: int) -> Links:
        """Double the calls each round, until the links that fail are known or the fault has had its chance."""
        links: Links = {}
        prober, calls, made = self._prober, _FIRST_CALLS, 0
        while cases and prober.has_time and not is_settled(links.values()):
            if made >= _PATIENCE * period and not any(link.wrong_calls for link in links.values()):
                break
            count_links(links, prober.probe_cases(cases, calls), prober.ranks)
            made += calls
            # Short rounds keep within the budget, and let the ranks stop together.
            calls = max(1, min(2 * calls, int(calls * min(prober.seconds_left, 1) / max(prober.last_seconds, 1e-6))))
        return links

    def _failing(self, groups: list[Group]) -> list[Group]:
        """The groups in which the call fails, from the first round in which any does."""
        prober, cases = self._prober, [on_group(self._case, group) for group in groups]
        calls, made = 2, 0
        while (
            groups
            and made < max(2, _PATIENCE_IN_NARROWING * (self._period - 1))
            and prober.has_time
            and all(map(prober.can_run, cases))
        ):
            probes = prober.probe_cases(cases, calls)
            wrong = {probe.case for probe in probes if probe.failure and not probe.raised}
            if failed := [group for group, case in zip(groups, cases, strict=True) if case in wrong]:
                return failed
            made += calls
            if prober.last_seconds < BATCH_SECONDS:
                calls *= 2
        return []

    def _by_messages(self, ranks: Group) -> Blame | None:
        """Judge by send_recv, where a wrong message has one sender and one receiver. None if all arrive intact."""
        case, size = self._case, self._prober.ranks
        own = case.op == "send_recv"
        message = replace(case, group=None) if own else Case("send_recv", case.dtype, case.count)
        if len(ranks) < size:
            cases = on_pairs(message, ranks)
        else:
            powers = [step for bit in range(size.bit_length()) for step in (1 << bit, size - (1 << bit))]
            own_step = [case.root + 1] if own else []
            steps = range(1, size) if size <= _MOST_SHIFTS else own_step + powers
            cases = [replace(message, root=step - 1) for step in dict.fromkeys(steps) if 0 < step < size]
        links = self._repeat(self._prober.runnable(cases), self._period)
        if not any(link.wrong_calls for link in links.values()):
            self.links = self.links or links
            return None
        self.links = links
        return judge(links.values(), self._hosts, "send_recv over single links")

    def _with_direction(self, blame: Blame, panel: Group) -> Blame:
        """Tell the sender from the receiver by messages, where both ranks of a pair ended with wrong data.

        A rank's output holds its own contribution too, so one bad sender can spoil both.
        """
        both_ways = len([link for link in self.links.values() if link.wrong_calls]) > 1
        if blame.culprit not in ("rank", "link") or not both_ways:
            return blame
        links, closer = self.links, self._by_messages(panel)
        if closer is not None and set(closer.ranks) == set(blame.ranks):
            return closer
        self.links = links
        return blame

    def _with_rest_checked(self, blame: Blame) -> Blame:
        """Add whether the other ranks pass without the culprit, since the panel was only a sample."""
        rest = tuple(rank for rank in self._everyone if rank not in blame.ranks)
        if self._prober.ranks <= PANEL or not blame.ranks or len(rest) < 2 or not self._prober.has_time:
            return blame
        if self._failing([rest]):
            line = f"the other {plural(len(rest), 'rank')} still fail among themselves: there is a further fault"
        elif self._prober.has_time:
            line = f"the other {plural(len(rest), 'rank')} pass among themselves"
        else:
            return blame
        return replace(blame, lines=(*blame.lines, line))

    def _by_larger_groups(self, narrowed: Narrowed) -> Blame | None:
        """Blame the library for a fault that no pair shows, if no one rank is needed for it."""
        line = "at fault: the library, or a setting that all ranks share: no pair fails, but {}"
        if narrowed.disjoint:
            return Blame("library", (), (line.format("larger groups with no rank in common do"),))
        if not 3 < self._prober.ranks <= PANEL or self._period > 1:
            return None
        groups = [tuple(rank for rank in self._everyone if rank != left_out) for left_out in self._everyone]
        if len(self._failing(groups)) == len(groups):
            return Blame("library", (), (line.format("the others fail whichever rank is left out"),))
        return None

    def _unreproduced(self, links: Links) -> Blame:
        """Say why nothing is decided, when no pair failed."""
        calls = min((link.calls for link in links.values()), default=0)
        if not calls:
            return undecided(_NO_TIME, *self._lone_observer())
        if self._period > 1:
            return undecided(f"it did not recur in {plural(calls, 'call')} of each pair", *self._lone_observer())
        reason = "no pair of ranks shows it; a fault that needs more ranks suggests the library's algorithm"
        return undecided(reason, *self._lone_observer())

    def _without_subgroups(self) -> Blame:
        """Say why nothing is decided, when only messages could be tried and none failed."""
        calls = min((link.calls for link in self.links.values()), default=0)
        if not calls:
            return undecided(
                "the back end has no subgroups" if self._prober.has_time else _NO_TIME, *self._lone_observer()
            )
        reason = f"{plural(len(self.links), 'link')} each carried {plural(calls, 'message')} of this size intact"
        if self._period == 1 and self._case.op != "send_recv":
            reason += f", which suggests the {self._case.op} itself and not a cable"
        return undecided(reason, *self._lone_observer())

    def _lone_observer(self) -> tuple[str, ...]:
        """A hint, if a single rank saw the fault."""
        ranks = self._cause.ranks
        if len(ranks) > 1 or self._case.op in ROOTED_OPS:
            return ()
        return (f"only {name_ranks(ranks)} saw it, so look first at that rank and the links into it",)


def _choose_failure(cause: Cause, ledger: Ledger) -> tuple[Failure, int]:
    """The case to search with, and about how many calls of it make one wrong one."""
    if always := [failure for failure in cause.failures if failure.wrong_calls >= max(failure.calls, 2)]:
        return min(always, key=_clearness), 1
    op = min(cause.failures, key=_clearness).case.op
    failures = sorted(
        (failure for failure in cause.failures if failure.case.op == op), key=lambda failure: failure.case.size
    )
    calls = ledger.ops[op].calls if op in ledger.ops else sum(failure.calls for failure in failures)
    return failures[len(failures) // 2], max(2, calls // max(1, sum(failure.wrong_calls for failure in failures)))


def _clearness(failure: Failure) -> tuple[int, ...]:
    """A sort key that puts first the failure whose case is best to search with."""
    case = failure.case
    op = _CLEAREST_OPS.index(case.op) if case.op in _CLEAREST_OPS else len(_CLEAREST_OPS)
    distance = abs(case.size.bit_length() - _HANDIEST_SIZE.bit_length())
    return (
        len(varied_axes(case)) + pace_order(case),
        op,
        case.reduce not in (None, "sum"),
        distance,
        -len(members(failure.ranks)),
    )
