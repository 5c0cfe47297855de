"""Runs extra calls on a crew within a time budget, and counts what each directed link carried."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from rankproof.collectives.evidence import Failure, Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.plan.profiles import in_offered_form
from rankproof.collectives.run.runner import Runner
from rankproof.model.cases import ROOTED_OPS, Case
from rankproof.model.meaning import has_output
from rankproof.model.sweep import Link
from rankproof.units import members

Edge = tuple[int, int]
"""A sender and a receiver."""
Links = dict[Edge, Link]

# What the ranks spend on comparing notes after a round, which an outcome's own time leaves out.
_SECONDS_A_ROUND = 0.005


@dataclass(frozen=True)
class Probe:
    case: Case
    calls: int
    """0 if the library would not make the call."""
    failure: Failure | None


class Prober:
    """Time is taken from merged outcomes and never from a clock, so that every rank takes the same decisions."""

    def __init__(self, runner: Runner, ledger: Ledger, seed: int, publish: Callable[[], None]) -> None:
        self.size = runner.capabilities.size
        self.left = 0.0
        self.last_seconds = 0.0
        self._runner, self._ledger, self._seed, self._publish = runner, ledger, seed, publish
        self._stopped = False

    @property
    def has_time(self) -> bool:
        return self.left > 0 and not self._stopped

    def can_run(self, case: Case) -> bool:
        return self._runner.capabilities.why_unsupported(case) is None

    def release_groups(self) -> None:
        self._runner.release_groups()

    def runnable(self, cases: Iterable[Case]) -> list[Case]:
        """Those that the library can make, each in the form that it offers."""
        return list(filter(self.can_run, (in_offered_form(case, self._runner.capabilities) for case in cases)))

    def run(self, cases: Sequence[Case], calls: int, *, explain: bool | None = False) -> list[Probe]:
        """One round. Cases on disjoint groups run side by side."""
        ledger, trials = self._ledger, []
        for case in cases:
            trials.append(Trial(case, calls, self._seed, ledger.serial, explain))
            ledger.serial += calls * case.depth
        outcome = self._runner.run(trials)
        self.last_seconds = outcome.seconds
        self.left -= outcome.seconds + _SECONDS_A_ROUND
        ledger.explain_seconds += outcome.seconds
        self._stopped |= outcome.stop
        self._publish()
        unmade = {*outcome.refusals, *outcome.errors, *range(outcome.done, len(cases))}
        return [
            Probe(case, 0, None) if index in unmade else Probe(case, calls, outcome.failures.get(index))
            for index, case in enumerate(cases)
        ]


def on_group(case: Case, group: Sequence[int]) -> Case:
    """The same call among these ranks, from the same root if it is one of them."""
    root = case.world_rank(case.root) if case.op in ROOTED_OPS else None
    return replace(case, group=tuple(group), root=group.index(root) if root in group else 0)


def on_pair(case: Case, pair: Edge) -> list[Case]:
    """The calls that try both directions between two ranks."""
    return [replace(case, group=pair, root=root) for root in range(2 if case.op in ROOTED_OPS else 1)]


def on_pairs(case: Case, ranks: Iterable[int]) -> list[Case]:
    return [each for pair in combinations(sorted(ranks), 2) for each in on_pair(case, pair)]


def count_links(links: Links, probes: Iterable[Probe], size: int) -> None:
    """Adds calls in which each rank hears from exactly one other: those of a pair, or a send_recv of all ranks."""
    for probe in probes:
        case, failure = probe.case, probe.failure
        saw = set(members(failure.ranks)) if failure else set()
        step = 1 if case.group else case.root + 1
        count = case.group_size(size)
        for place in range(count if probe.calls else 0):
            edge = case.world_rank((place - step) % count), case.world_rank(place)
            if has_output(case, place) or edge[1] in saw:
                wrong = failure.wrong_calls if failure and edge[1] in saw else 0
                add_link(links, Link(*edge, probe.calls, wrong))


def add_link(links: Links, link: Link) -> None:
    old = links.get((link.sender, link.receiver), Link(link.sender, link.receiver, 0, 0))
    calls, wrong = old.calls + link.calls, old.wrong_calls + link.wrong_calls
    rate = link.bytes_per_second or old.bytes_per_second
    links[link.sender, link.receiver] = Link(link.sender, link.receiver, calls, wrong, rate)
