"""Runs a contract's cases on a function, and works out what is wrong with it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from random import Random

from rankproof.contracts.calling.outcome import Caller, Outcome, observe
from rankproof.contracts.contract import Contract, Family, Mistake
from rankproof.contracts.shrink import shrink, simplicity
from rankproof.contracts.trial import Case, Trial, run_case, same_outcome
from rankproof.progress import Progress

CASES_A_FAMILY = 25
_MOST_CRASHES = 3


@dataclass(frozen=True)
class Fault:
    kind: str
    smallest: Trial
    cases: int
    """How many cases showed it."""
    earlier: Outcome | None = None
    """For an unstable function, what the same input gave the first time."""


@dataclass(frozen=True)
class Examination:
    cases: tuple[Case, ...]
    trials: tuple[Trial, ...]
    """Fewer than the cases, if a hang or crashes ended the run."""
    faults: tuple[Fault, ...]
    borderline: tuple[Fault, ...] = ()
    mistake: Mistake | None = None


def named_cases(contract: Contract) -> list[Case]:
    return [Case(case.check, case.args, case.expected) for case in contract.cases]


def generated_cases(contract: Contract, families: Sequence[Family], seed: int) -> Iterator[Case]:
    for family in families:
        rng = Random(f"{seed} {family.check}")
        for args in sorted((family.draw(rng) for _ in range(CASES_A_FAMILY)), key=simplicity):
            yield Case(family.check, args, contract.answer(*args), family.reordered)


def examine(
    contract: Contract, caller: Caller, *, strict: bool, seed: int, timeout: float, progress: Progress
) -> Examination:
    runner = _Runner(contract, caller, timeout, progress)
    plain = named_cases(contract) + list(generated_cases(contract, contract.families, seed))
    extra = (*contract.borderline_families, *contract.strict_families) if strict else ()
    cases = (*plain, *generated_cases(contract, extra, seed))
    trials = runner.run_all(cases)
    intact = not any(trial.outcome.lost for trial in trials)
    if intact and (unstable := runner.run_again(trials[: len(contract.cases)])):
        # Shrinking and naming both take the result to depend on the input alone.
        return Examination(cases, trials, (unstable,))
    if faults := runner.find_faults(trials):
        mistake = name_mistake(contract, trials, len(plain)) if intact else None
        return Examination(cases, trials, faults, mistake=mistake)
    doubtful = () if strict else tuple(generated_cases(contract, contract.borderline_families, seed))
    return Examination(cases, trials, (), runner.find_faults(runner.run_all(doubtful)))


def name_mistake(contract: Contract, trials: Sequence[Trial], plain: int) -> Mistake | None:
    """The known mistake that gives the same outputs on every case but the strict ones, which come after `plain`."""
    compared = trials[:plain]
    if any({"wrong-result", "error"} & set(trial.faults) for trial in compared):
        for mistake in contract.mistakes:
            for version in mistake.versions:
                pairs = ((trial, observe(version, trial.case.args)) for trial in compared)
                if all(same_outcome(contract, trial.case.args, trial.outcome, known) for trial, known in pairs):
                    return mistake
    return None


class _Runner:
    def __init__(self, contract: Contract, caller: Caller, timeout: float, progress: Progress) -> None:
        self._contract, self._caller, self._timeout, self._progress = contract, caller, timeout, progress
        self._slowest = 0.0

    def run(self, case: Case) -> Trial:
        began = time.monotonic()
        trial = run_case(self._contract, self._caller, case, self._timeout)
        if not trial.outcome.lost:
            self._slowest = max(self._slowest, time.monotonic() - began)
        return trial

    def run_all(self, cases: Sequence[Case]) -> tuple[Trial, ...]:
        trials: list[Trial] = []
        crashes = 0
        for case in cases:
            self._progress.update(case.check, len(trials), len(cases))
            trials.append(self.run(case))
            crashes += "crash" in trials[-1].faults
            if "hang" in trials[-1].faults or crashes >= _MOST_CRASHES:
                break
        return tuple(trials)

    def run_again(self, trials: Sequence[Trial]) -> Fault | None:
        """Finds a function that keeps state between calls."""
        for first in trials:
            again = self.run(first.case)
            alike = same_outcome(self._contract, first.case.args, again.outcome, first.outcome)
            if not alike and (again.faults or first.faults):
                return Fault("unstable", again, 1, first.outcome)
        return None

    def find_faults(self, trials: Sequence[Trial]) -> tuple[Fault, ...]:
        faults = []
        for kind in dict.fromkeys(kind for trial in trials for kind in trial.faults):
            showing = [trial for trial in trials if kind in trial.faults]
            start = min(showing, key=lambda trial: simplicity(trial.case.args))
            faults.append(Fault(kind, self._shrink(start, kind), len(showing)))
        return tuple(faults)

    def _shrink(self, start: Trial, kind: str) -> Trial:
        hurried = min(self._timeout, max(0.3, 10 * self._slowest))
        smallest = shrink(
            self._contract, start, kind, lambda case: run_case(self._contract, self._caller, case, hurried)
        )
        if kind == "hang" and smallest is not start and hurried < self._timeout:
            smallest = self.run(smallest.case)  # Only the full wait shows a hang.
        return smallest if kind in smallest.faults else start
