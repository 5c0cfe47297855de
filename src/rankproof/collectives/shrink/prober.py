"""Runs the shrinker's own calls within a time budget."""

from collections.abc import Iterable

from rankproof.collectives.evidence import Failure, Trial
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.plan.profiles import why_unsupported
from rankproof.collectives.run.runner import Runner
from rankproof.model.cases import Case
from rankproof.model.meaning import buffer_counts
from rankproof.units import KIB, MIB

_CALL_COST = 64 * KIB
_FIRST_GUESS_BYTES_A_SECOND = 100 * MIB


class OutOfTimeError(Exception):
    """Raised on every rank at the same point, since time is taken from the merged outcomes."""


class Prober:
    def __init__(self, runner: Runner, ledger: Ledger, seed: int) -> None:
        self.runner = runner
        self.seconds_left = 0.0
        self.spent = 0.0
        self.interrupted = False
        self._ledger, self._seed = ledger, seed
        self._bytes_run, self._seconds_run = 0.1 * _FIRST_GUESS_BYTES_A_SECOND, 0.1

    def affordable(self, case: Case, share: float) -> int:
        """How many calls of this case would take that share of the time left."""
        return int(share * self.seconds_left * self._bytes_run / self._seconds_run / self._cost(case))

    def run(self, cases: Iterable[Case], calls: int, *, explain: bool = False) -> dict[Case, Failure | None]:
        """None for a case that passed. Those that the library cannot make are left out."""
        trials = []
        for case in dict.fromkeys(cases):
            if why_unsupported(case, self.runner.capabilities) is None:
                trials.append(Trial(case, calls, self._seed, self._ledger.serial, explain))
                self._ledger.serial += calls * case.depth
        return {trial.case: failure for trial, failure in self.run_trials(trials)}

    def run_trials(self, trials: list[Trial]) -> list[tuple[Trial, Failure | None]]:
        results: list[tuple[Trial, Failure | None]] = []
        while trials:
            cost = sum(self._cost(trial.case) * trial.calls for trial in trials)
            if self.interrupted or cost * self._seconds_run / self._bytes_run > self.seconds_left:
                raise OutOfTimeError
            outcome = self.runner.run(trials)
            ran, trials = trials[: outcome.done], trials[outcome.done :]
            results += [(trial, outcome.failures.get(i)) for i, trial in enumerate(ran) if i not in outcome.refusals]
            self.interrupted = outcome.stop
            # The exchange after each batch is not in the outcome's own time.
            seconds = outcome.seconds + 0.005
            self.seconds_left, self.spent = self.seconds_left - seconds, self.spent + seconds
            self._bytes_run += cost
            self._seconds_run += max(0.0, outcome.seconds - outcome.explain_seconds)
        return results

    def _cost(self, case: Case) -> int:
        return (
            max(buffer_counts(case, case.group_size(self.runner.capabilities.size))) * case.itemsize + _CALL_COST
        ) * case.depth
