"""The search for one cause's culprit: its own call among fewer ranks, and plain messages over single links."""

from collections.abc import Sequence
from dataclasses import replace

from rankproof.collectives.blame.judge import Hosts, is_settled, judge, undecided
from rankproof.collectives.blame.narrowing import PANEL, Group, Narrowed, choose_panel, narrow
from rankproof.collectives.blame.prober import Links, Prober, count_links, on_group, on_pair, on_pairs
from rankproof.collectives.diagnose.causes import Cause, varied_axes
from rankproof.collectives.evidence import Failure
from rankproof.collectives.ledger import Ledger
from rankproof.model.cases import ROOTED_OPS, Case
from rankproof.model.sweep import Blame
from rankproof.units import members, name_ranks, plural

# Those in which each rank hears straight from each other one come first.
_CLEAREST_OPS = ("all_to_all", "all_gather", "all_reduce", "reduce_scatter", "send_recv", "gather", "scatter")
_FIRST_CALLS = 4
_MOST_SHIFTS = 16
# A fault that has not shown in this many times the calls that it took before is not going to.
_PATIENCE = 16
_NO_TIME = "the time for explaining ran out (see --explain-time)"


class Search:
    def __init__(self, prober: Prober, hosts: Hosts, cause: Cause, ledger: Ledger) -> None:
        self.links: Links = {}
        """The evidence behind the answer."""
        self._prober, self._hosts, self._cause = prober, hosts, cause
        self._failure, self._period = _choose_failure(cause, ledger)
        self._case = self._failure.case
        self._everyone = tuple(range(prober.size))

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
            return replace(blame, lines=(*blame.lines, *self._witnesses()))
        return self._with_rest_checked(self._with_direction(blame, panel))

    def _repeat(self, cases: Sequence[Case], period: int) -> Links:
        """Twice the calls each round, until the links that fail are known or the fault has had its chance."""
        links: Links = {}
        prober, calls, made = self._prober, _FIRST_CALLS, 0
        while cases and prober.has_time and not is_settled(links.values()):
            if made >= _PATIENCE * period and not any(link.wrong_calls for link in links.values()):
                break
            count_links(links, prober.run(cases, calls), prober.size)
            made += calls
            # Short rounds keep within the budget, and let the ranks stop together.
            calls = max(1, min(2 * calls, int(calls * min(prober.left, 1) / max(prober.last_seconds, 1e-6))))
        return links

    def _failing(self, groups: list[Group]) -> list[Group]:
        prober, cases = self._prober, [on_group(self._case, group) for group in groups]
        calls, made = 2, 0
        while groups and made < max(2, 8 * (self._period - 1)) and prober.has_time and all(map(prober.can_run, cases)):
            probes = prober.run(cases, calls)
            if failed := [group for group, probe in zip(groups, probes, strict=True) if probe.failure]:
                return failed
            made, calls = made + calls, calls * (2 if prober.last_seconds < 0.25 else 1)
        return []

    def _by_messages(self, ranks: Group) -> Blame | None:
        """send_recv, where a wrong message has one sender and one receiver. None if all arrive intact."""
        case, size = self._case, self._prober.size
        own = case.op == "send_recv"
        message = replace(case, group=None) if own else Case("send_recv", case.dtype, case.count)
        if len(ranks) < size:
            cases = on_pairs(message, ranks)
        else:
            powers = [step for bit in range(size.bit_length()) for step in (1 << bit, size - (1 << bit))]
            steps = range(1, size) if size <= _MOST_SHIFTS else [case.root + 1] * own + powers
            cases = [replace(message, root=step - 1) for step in dict.fromkeys(steps) if 0 < step < size]
        links = self._repeat(self._prober.runnable(cases), self._period)
        if not any(link.wrong_calls for link in links.values()):
            self.links = self.links or links
            return None
        self.links = links
        return judge(links.values(), self._hosts, "send_recv over single links")

    def _with_direction(self, blame: Blame, panel: Group) -> Blame:
        """A rank's output holds its own contribution too, so both of a pair may end with what one got wrong."""
        both_ways = sum(bool(link.wrong_calls) for link in self.links.values()) > 1
        if blame.culprit not in ("rank", "link") or not both_ways:
            return blame
        links, closer = self.links, self._by_messages(panel)
        if closer is not None and set(closer.ranks) == set(blame.ranks):
            return closer
        self.links = links
        return blame

    def _with_rest_checked(self, blame: Blame) -> Blame:
        """The panel is a sample, so the others must be seen to pass without the culprit."""
        rest = tuple(rank for rank in self._everyone if rank not in blame.ranks)
        if self._prober.size <= PANEL or not blame.ranks or len(rest) < 2 or not self._prober.has_time:
            return blame
        if self._failing([rest]):
            line = f"the other {plural(len(rest), 'rank')} still fail among themselves: there is a further fault"
        elif self._prober.has_time:
            line = f"the other {plural(len(rest), 'rank')} pass among themselves"
        else:
            return blame
        return replace(blame, lines=(*blame.lines, line))

    def _by_larger_groups(self, narrowed: Narrowed) -> Blame | None:
        """For a fault that no pair shows."""
        line = "at fault: the library, or a setting that all ranks share: no pair fails, but {}"
        if narrowed.disjoint:
            return Blame("library", (), (line.format("larger groups with no rank in common do"),))
        if not 3 < self._prober.size <= PANEL or self._period > 1:
            return None
        groups = [tuple(rank for rank in self._everyone if rank != left_out) for left_out in self._everyone]
        if len(self._failing(groups)) == len(groups):
            return Blame("library", (), (line.format("the others fail whichever rank is left out"),))
        return None

    def _unreproduced(self, links: Links) -> Blame:
        calls = min((link.calls for link in links.values()), default=0)
        if not calls:
            return undecided(_NO_TIME, *self._witnesses())
        if self._period > 1:
            return undecided(f"it did not recur in {plural(calls, 'call')} of each pair", *self._witnesses())
        reason = "no pair of ranks shows it; a fault that needs more ranks suggests the library's algorithm"
        return undecided(reason, *self._witnesses())

    def _without_subgroups(self) -> Blame:
        calls = min((link.calls for link in self.links.values()), default=0)
        if not calls:
            return undecided("the back end has no subgroups" if self._prober.has_time else _NO_TIME, *self._witnesses())
        reason = f"{plural(len(self.links), 'link')} each carried {plural(calls, 'message')} of this size intact"
        if self._period == 1 and self._case.op != "send_recv":
            reason += f", which suggests the library's {self._case.op} and not a cable"
        return undecided(reason, *self._witnesses())

    def _witnesses(self) -> tuple[str, ...]:
        ranks = self._cause.ranks
        if len(ranks) > 1 or self._case.op in ROOTED_OPS:
            return ()
        return (f"only {name_ranks(ranks)} saw it, so look first at that rank and the links into it",)


def _choose_failure(cause: Cause, ledger: Ledger) -> tuple[Failure, int]:
    """The case to search with, and about how many calls of it make one wrong one."""
    if always := [each for each in cause.failures if each.wrong_calls >= max(each.calls, 2)]:
        return min(always, key=_clearness), 1
    op = min(cause.failures, key=_clearness).case.op
    failures = sorted((each for each in cause.failures if each.case.op == op), key=lambda each: each.case.size)
    calls = ledger.ops[op].calls if op in ledger.ops else sum(each.calls for each in failures)
    return failures[len(failures) // 2], max(2, calls // max(1, sum(each.wrong_calls for each in failures)))


def _clearness(failure: Failure) -> tuple[int, ...]:
    case = failure.case
    op = _CLEAREST_OPS.index(case.op) if case.op in _CLEAREST_OPS else len(_CLEAREST_OPS)
    # Large enough for a fault to show in every call, and small enough to be quick.
    distance = abs(case.size.bit_length() - 13)
    return len(varied_axes(case)), op, case.reduce not in (None, "sum"), distance, -len(members(failure.ranks))
