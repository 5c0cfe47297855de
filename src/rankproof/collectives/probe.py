"""The one way in which the stages of a sweep make calls: with data of their own, and within a time budget.

Time is taken from the ranks' merged results and never from a clock, so that every rank takes the same decisions.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from rankproof.collectives.evidence import BatchResult, CallTimes, Failure, Gap, TimingPlan, Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.plan.profiles import in_offered_form, why_unsupported
from rankproof.collectives.plan.skew import MEAN_DELAY
from rankproof.collectives.run.runner import Runner
from rankproof.model.cases import Case
from rankproof.model.meaning import round_bytes
from rankproof.units import KIB, MIB

BATCH_SECONDS = 0.25
"""How long a batch should take. The ranks compare results after each, so this is how soon they can all stop."""
CALL_COST = 64 * KIB
"""A call's overhead, as the bytes that could be checked in the same time."""

# What comparing results takes, which a batch's own time leaves out.
_EXCHANGE_SECONDS = 0.005
# The speed that is assumed at first, and how many seconds of measurement that assumption is worth.
_ASSUMED_BYTES_PER_SECOND, _ASSUMED_SECONDS = 100 * MIB, 0.1


def round_cost(case: Case, ranks: int, bytes_per_second: float) -> int:
    """The work of one of a trial's rounds, in bytes. A wait counts as the bytes that could move meanwhile."""
    waiting = int(MEAN_DELAY * bytes_per_second) if case.is_skewed else 0
    return round_bytes(case, ranks) + (CALL_COST + waiting) * case.depth


@dataclass(frozen=True)
class Probe:
    """What came of some calls of one case."""

    case: Case
    calls: int
    failure: Failure | None
    raised: bool
    """Whether the failure is an exception, and so says nothing about the data."""
    times: CallTimes | None = None


class Prober:
    """Makes trials, runs them on all ranks, and keeps account of their time.

    The sweep and the replay use `trial` and `run`. The stages that explain a failure set `seconds_left`, and `probe`.
    """

    def __init__(self, runner: Runner, ledger: Ledger, seed: int, publish: Callable[[], None]) -> None:
        self.runner, self.publish = runner, publish
        self.ranks = runner.capabilities.size
        self.seconds_left = 0.0
        self.last_seconds = 0.0
        """How long the last probe took."""
        self.interrupted = False
        self._ledger, self._seed = ledger, seed
        self._bytes_probed, self._seconds_probed = _ASSUMED_SECONDS * _ASSUMED_BYTES_PER_SECOND, _ASSUMED_SECONDS

    def why_unsupported(self, case: Case) -> str | None:
        return why_unsupported(case, self.runner.capabilities)

    def can_run(self, case: Case) -> bool:
        return self.why_unsupported(case) is None

    def runnable(self, cases: Iterable[Case]) -> list[Case]:
        """The cases that the library supports, each in the form that it offers."""
        return list(filter(self.can_run, (in_offered_form(case, self.runner.capabilities) for case in cases)))

    def _cost(self, case: Case) -> int:
        return round_cost(case, self.ranks, self._bytes_per_second)

    @property
    def has_time(self) -> bool:
        return self.seconds_left > 0 and not self.interrupted

    @property
    def why_out_of_time(self) -> Gap:
        return Gap.INTERRUPTED if self.interrupted else Gap.NO_TIME

    def affordable_calls(self, case: Case, share: float) -> int:
        """How many calls of this case would take that share of the time left."""
        return int(share * self._bytes_left / self._cost(case))

    def can_afford(self, trials: Iterable[Trial]) -> bool:
        return not self.interrupted and self._cost_of(trials) <= self._bytes_left

    def trial(
        self,
        case: Case,
        calls: int,
        *,
        seed: int | None = None,
        explain: bool | None = None,
        timing: TimingPlan | None = None,
    ) -> Trial:
        """A trial whose calls have serial numbers, and so data, that no earlier call had."""
        trial = Trial(case, calls, self._seed if seed is None else seed, self._ledger.serial, explain, timing)
        self.reserve(trial)
        return trial

    def reserve(self, trial: Trial) -> None:
        """Keep later trials from using this one's serial numbers."""
        self._ledger.serial = max(self._ledger.serial, trial.serial + trial.calls * trial.case.depth)

    def run(self, trials: Sequence[Trial]) -> BatchResult:
        """Run one batch of the sweep's own cases, and add its time and bytes to the ledger."""
        result = self._run(trials)
        self._ledger.seconds += result.seconds
        self._ledger.explain_seconds += result.explain_seconds
        self._ledger.checked += result.checked
        return result

    def probe(self, trials: Sequence[Trial]) -> list[Probe]:
        """Run further trials, which count as no case and as time spent explaining. Refused ones are left out."""
        probes: list[Probe] = []
        self.last_seconds = 0.0
        # An exception ends a batch early, and the rest then make another.
        while trials and not self.interrupted:
            result = self._run(trials)
            ran, trials = trials[: result.done], trials[result.done :]
            for index, trial in enumerate(ran):
                if index not in result.refusals:
                    failure, raised = result.failures.get(index), index in result.errors
                    probes.append(
                        Probe(trial.case, trial.calls, failure, raised, None if raised else result.times.get(index))
                    )
            self.last_seconds += result.seconds
            self.seconds_left -= result.seconds + _EXCHANGE_SECONDS
            self._ledger.explain_seconds += result.seconds + _EXCHANGE_SECONDS
            self._bytes_probed += self._cost_of(ran)
            self._seconds_probed += max(0.0, result.seconds - result.explain_seconds)
            self.publish()
        return probes

    def probe_cases(self, cases: Iterable[Case], calls: int, *, explain: bool | None = False) -> list[Probe]:
        """`probe` with fresh data. Cases on disjoint groups run side by side."""
        return self.probe([self.trial(case, calls, explain=explain) for case in cases])

    def _run(self, trials: Sequence[Trial]) -> BatchResult:
        result = self.runner.run(trials)
        self.interrupted |= result.stop
        return result

    def _cost_of(self, trials: Iterable[Trial]) -> int:
        return sum(self._cost(trial.case) * trial.calls for trial in trials)

    @property
    def _bytes_left(self) -> float:
        return self.seconds_left * self._bytes_per_second

    @property
    def _bytes_per_second(self) -> float:
        return self._bytes_probed / self._seconds_probed
