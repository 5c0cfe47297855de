"""A sweep's running account. Every rank holds the same one, and a report can be drawn from it at any moment."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankproof.collectives.diagnose.causes import Cause
from rankproof.collectives.evidence import Failure, Gap, Halt, Trial
from rankproof.collectives.roster import Roster
from rankproof.model.cases import OPEN_VALUES, Case
from rankproof.model.hosts import Hosts
from rankproof.model.perf import Allowance, Baseline, Breach, PerfRow
from rankproof.model.sweep import Blame, Link
from rankproof.units import plural


@dataclass
class CaseCounter:
    """How many cases of one op and size came to each end. Unlike the report's `Counts`, it changes as they run."""

    passed: int = 0
    failed: int = 0
    unsupported: int = 0


@dataclass
class OpAccount:
    """What has been run of one op."""

    by_size: dict[int, CaseCounter] = field(default_factory=dict)
    """By the bit length of the size."""
    dtypes: set[str] = field(default_factory=set)
    reductions: set[str] = field(default_factory=set)
    sizes: set[int] = field(default_factory=set)
    calls: int = 0
    first_pass: Case | None = None
    """The first case with any data that came out right."""


@dataclass
class Ledger:
    """How far a sweep has come, and all that it has found. It is pickled, so that a job launched anew can resume."""

    roster: Roster | None = None
    planned: int = 0
    """Cases in the plan, those that the back end lacks included."""
    memory: int = 0
    """Each rank's free bytes at the first launch, by which every later launch must plan too."""
    too_large: set[Case] = field(default_factory=set)
    """The planned cases that do not fit in that."""
    position: int = 0
    """Trials that are behind us; a soak runs on past the end of the plan."""
    fraction: float = 0.0
    activity: str = "starting"
    serial: int = 0
    seconds: float = 0.0
    explain_seconds: float = 0.0
    checked: int = 0
    ops: dict[str, OpAccount] = field(default_factory=dict)
    calls_by_pace: Counter[str] = field(default_factory=Counter)
    reasons: Counter[str] = field(default_factory=Counter)
    """Why cases were unsupported."""
    failures: dict[Case, Failure] = field(default_factory=dict)
    open_results: dict[tuple[str, str | None], Failure] = field(default_factory=dict)
    """By values and reduction, one case in which the library chose otherwise than we would, as it may."""
    halts: list[Halt] = field(default_factory=list)
    causes: list[Cause] | None = None
    """Set once the plan is complete."""
    links: list[Link] = field(default_factory=list)
    links_timed: int | None = None
    """None until the links have been surveyed."""
    untimed_links: Counter[Gap] = field(default_factory=Counter)
    unsettled_links: Counter[Gap] = field(default_factory=Counter)
    """Those that lagged once, and could not be timed again."""
    visible_share: float = 0.0
    """A timed link with less than this share of a good one's bandwidth would have been found."""
    lateness_gap: Gap | None = None
    """Why the search for a rank that arrives late did not finish."""
    slow: list[Blame] = field(default_factory=list)
    rows: list[PerfRow] = field(default_factory=list)
    dropped_rows: int = 0
    """The oldest rows of an endless run, which are no longer kept."""
    baseline: Baseline | None = None
    allowance: Allowance | None = None
    breaches: list[Breach] = field(default_factory=list)
    uneven_sizes: list[int] = field(default_factory=list)
    """Those whose calls vary too much to be held against the baseline."""
    complete: bool = False
    """Whether the plan, or the duration, was run to its end."""

    @property
    def calls(self) -> int:
        return sum(account.calls for account in self.ops.values())

    @property
    def status(self) -> str:
        """A line for the progress display."""
        return self.activity + (f", {plural(len(self.failures), 'case')} failed" if self.failures else "")

    def hosts(self, ranks: int) -> Hosts:
        return Hosts.of(self.roster.facts if self.roster else {}, ranks)

    def tally(self, case: Case) -> CaseCounter:
        if case.op not in self.ops:
            self.ops[case.op] = OpAccount()
        return self.ops[case.op].by_size.setdefault(case.size.bit_length(), CaseCounter())

    def add_unsupported(self, case: Case, reason: str) -> None:
        self.tally(case).unsupported += 1
        self.reasons[reason] += 1

    def add_run(self, trial: Trial, failure: Failure | None, *, again: bool) -> None:
        """Count a trial that ran. `again` says that its case has been counted before."""
        # A mixed burst counts as the kind of call that went wrong.
        failed_as = next((case for case in (trial.case, trial.case.swapped()) if case in self.failures), None)
        case = failure.case if failure else failed_as or trial.case
        if again and failed_as is None and case != trial.case:
            self.tally(trial.case).passed -= 1
            self.tally(case).passed += 1
        tally, account = self.tally(case), self.ops[case.op]
        account.calls += trial.calls * case.depth
        self.calls_by_pace[case.pace] += trial.calls * case.depth
        account.dtypes.add(case.dtype)
        account.sizes.add(case.size)
        if account.first_pass is None and failure is None and case.count:
            account.first_pass = case
        if case.reduce:
            account.reductions.add(case.reduce)
        if not again and case not in self.failures:
            tally.passed += 1
        if failure is not None:
            self.add_failure(failure, was_passed=not again or failed_as is None)
        elif again and case in self.failures:
            self.add_failure(Failure(case, trial.seed, trial.serial, trial.calls, 0, ()), was_passed=False)

    def add_failure(self, failure: Failure, *, was_passed: bool) -> None:
        """Record a failure. `was_passed` says that its case stands counted as a pass.

        A wrong result that the libraries leave open is kept apart, for a note.
        """
        case = failure.case
        if case.values in OPEN_VALUES and all(seen.total and seen.buffer == "output" for seen in failure.observations):
            if failure.observations:
                self.open_results.setdefault((case.values, case.reduce), failure)
        elif case in self.failures:
            self.failures[case] = self.failures[case].then(failure)
        else:
            self.failures[case] = failure
            self._count_failed(case, was_passed=was_passed)

    def add_pending(self, failures: Iterable[Failure]) -> None:
        """Record the failures that single ranks saw, in a batch that a halt kept them from merging."""
        merged: dict[Case, Failure] = {}
        for failure in failures:
            if failure.case not in self.failures:
                merged[failure.case] = merged[failure.case].across_ranks(failure) if failure.case in merged else failure
        for failure in merged.values():
            self.add_failure(failure, was_passed=self.position >= self.planned)

    def add_halt(self, halt: Halt) -> None:
        """Record why the job stopped, and count the case that it stopped in as failed."""
        self.halts.append(halt)
        # Once the plan is complete, the calls are the shrinker's own and count as no case.
        if halt.trial is not None and halt.trial.case not in self.failures and not self.complete:
            self._count_failed(halt.trial.case, was_passed=self.position >= self.planned)

    def _count_failed(self, case: Case, *, was_passed: bool) -> None:
        tally = self.tally(case)
        tally.failed += 1
        if was_passed and tally.passed:
            tally.passed -= 1
