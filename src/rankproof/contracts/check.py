"""Runs a contract's cases on a function, and works out what is wrong with it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

from rankproof.contracts.calling.outcome import Caller, Outcome, observe
from rankproof.contracts.contract import Contract, Family, Mistake
from rankproof.contracts.forms import ArrayCaller, ArrayForm, answers_rightly, at_float32, find_form, fits_float32
from rankproof.contracts.shrink import shrink, simplicity
from rankproof.contracts.trial import ContractCase, JudgedCase, run_case, same_outcome
from rankproof.errors import UsageError
from rankproof.progress import Progress

CASES_PER_FAMILY = 25
_MOST_CRASHES = 3
"""Each crash costs a new process, and the import of the user's module."""
_SHORTEST_WAIT, _WAIT_FACTOR = 0.3, 10
"""While shrinking, a call gets this many seconds, or this many times the slowest call so far."""


@dataclass(frozen=True)
class Violation:
    """One kind of failure, with the smallest input found that shows it."""

    kind: str
    smallest: JudgedCase
    cases: int
    """How many cases showed it."""
    earlier: Outcome | None = None
    """For an unstable function, what the same input gave the first time."""


@dataclass(frozen=True)
class ContractRun:
    """All that running a contract's cases on one function has shown."""

    cases: tuple[ContractCase, ...]
    trials: tuple[JudgedCase, ...]
    """Fewer than the cases, if a hang or crashes ended the run, or if the function never answers."""
    faults: tuple[Violation, ...]
    borderline: tuple[Violation, ...] = ()
    mistake: Mistake | None = None
    form: ArrayForm | None = None
    """None if the function was given Python numbers."""
    unfit: tuple[ContractCase, ...] = ()
    """Further cases, left out because the form cannot hold their numbers."""
    never_answers: bool = False
    """The function raised on every named case that has values to return, and in every form."""


def named_cases(contract: Contract) -> list[ContractCase]:
    return [ContractCase(case.check, case.args, case.expected) for case in contract.cases]


def generated_cases(contract: Contract, families: Sequence[Family], seed: int) -> Iterator[ContractCase]:
    """Each family's cases, simplest first. A family has its own generator, so adding one changes no other."""
    for family in families:
        rng = Random(f"{seed} {family.check}")
        for args in sorted((family.draw(rng) for _ in range(CASES_PER_FAMILY)), key=simplicity):
            yield ContractCase(family.check, args, contract.answer(*args), family.reordered)


def run_contract(
    contract: Contract, caller: Caller, *, strict: bool, seed: int, timeout: float, progress: Progress
) -> ContractRun:
    """Run the cases in the form that the function takes. Raises `UsageError` if it takes none that we can give."""
    runner = _CaseRunner(contract, caller, timeout, progress)
    named = named_cases(contract)
    cases = (*named, *generated_cases(contract, contract.families, seed))
    if strict:
        cases += tuple(generated_cases(contract, (*contract.borderline_families, *contract.strict_families), seed))
    doubtful = () if strict else tuple(generated_cases(contract, contract.borderline_families, seed))
    probe = runner.run(named[0])
    raised = probe.outcome.ending == "raised"
    declined = probe.outcome.ending == "returned" and probe.outcome.value is None
    if not (raised or declined):
        return runner.check(cases, doubtful, done=[probe])
    if probe.outcome.wrong_signature:
        raise UsageError(
            f"{contract.name} calls a function with ({contract.parameters}), "
            f"but this one takes {probe.outcome.wrong_signature}. Check a wrapper that supplies any other arguments"
        )
    form, tried = find_form(contract, caller, timeout, may_import=probe.outcome.is_type_error)
    # None may be a wrong answer and no refusal, so only a right one in another form counts against it.
    if form is not None and (raised or answers_rightly(contract, tried[form])):
        runner = _CaseRunner(at_float32(contract), ArrayCaller(caller, form), timeout, progress)
        run = runner.check([case for case in cases if fits_float32(case.args)], doubtful)
        return replace(run, form=form, unfit=tuple(case for case in cases if not fits_float32(case.args)))
    if declined:
        return runner.check(cases, doubtful, done=[probe])
    trials = runner.run_all(named, done=[probe])
    # A guard for empty or invalid input may return without ever touching a value.
    if any(trial.outcome.lost or (trial.outcome.ending == "returned" and trial.case.expected) for trial in trials):
        return runner.check(cases, doubtful, done=trials)
    if probe.outcome.is_type_error:
        raise _takes_no_form(contract, probe.outcome, tried)
    return ContractRun(cases, trials, (Violation("error", probe, 1),), never_answers=True)


def _takes_no_form(contract: Contract, plain: Outcome, tried: dict[ArrayForm, Outcome]) -> UsageError:
    outcomes = {"Python numbers": plain}
    for form, outcome in tried.items():
        outcomes.setdefault(f"{form.library.noun}s", outcome)
    lines = [
        f"  given {kind}, it {outcome.trouble}" + "".join(f" ({place})" for place in outcome.evidence)
        for kind, outcome in outcomes.items()
    ]
    heading = (
        f"the function takes its values in no form that {contract.name} can give, so nothing was checked. "
        f"If it wants another, check a wrapper that converts ({contract.parameters})"
    )
    return UsageError("\n".join((heading, *lines)))


def name_mistake(contract: Contract, trials: Sequence[JudgedCase], plain: int) -> Mistake | None:
    """The known mistake that gives the same outputs on every case but the strict ones, which come after `plain`."""
    compared = trials[:plain]
    if any({"wrong-result", "error"} & set(trial.faults) for trial in compared):
        for mistake in contract.mistakes:
            for version in mistake.versions:
                pairs = ((trial, observe(version, trial.case.args)) for trial in compared)
                if all(same_outcome(contract, trial.case.args, trial.outcome, known) for trial, known in pairs):
                    return mistake
    return None


class _CaseRunner:
    """Runs one function's cases, and keeps track of how slow it is."""

    def __init__(self, contract: Contract, caller: Caller, timeout: float, progress: Progress) -> None:
        self._contract, self._caller, self._timeout, self._progress = contract, caller, timeout, progress
        self._slowest = 0.0

    def run(self, case: ContractCase) -> JudgedCase:
        began = time.monotonic()
        trial = run_case(self._contract, self._caller, case, self._timeout)
        if not trial.outcome.lost:
            self._slowest = max(self._slowest, time.monotonic() - began)
        return trial

    def check(
        self, cases: Sequence[ContractCase], doubtful: Sequence[ContractCase], done: Sequence[JudgedCase] = ()
    ) -> ContractRun:
        """Run the cases, and shrink and name what fails. If nothing does, try the `doubtful` ones, which only warn."""
        contract, cases = self._contract, tuple(cases)
        trials = self.run_all(cases, done)
        intact = not any(trial.outcome.lost for trial in trials)
        if intact and (unstable := self.run_again(trials[: len(contract.cases)])):
            # Shrinking and naming both take the result to depend on the input alone.
            return ContractRun(cases, trials, (unstable,))
        if faults := self.find_faults(trials):
            plain = len(contract.cases) + CASES_PER_FAMILY * len(contract.families)
            return ContractRun(cases, trials, faults, mistake=name_mistake(contract, trials, plain) if intact else None)
        return ContractRun(cases, trials, (), self.find_faults(self.run_all(doubtful)))

    def run_all(self, cases: Sequence[ContractCase], done: Sequence[JudgedCase] = ()) -> tuple[JudgedCase, ...]:
        """Run the cases after the first few, which are `done`, until one hangs or several have crashed."""
        trials: list[JudgedCase] = []
        crashes = 0
        for number, case in enumerate(cases):
            self._progress.update(case.check, number, len(cases))
            trial = done[number] if number < len(done) else self.run(case)
            trials.append(trial)
            if "crash" in trial.faults:
                crashes += 1
            if "hang" in trial.faults or crashes >= _MOST_CRASHES:
                break
        return tuple(trials)

    def run_again(self, trials: Sequence[JudgedCase]) -> Violation | None:
        """Repeat some cases, to find a function that keeps state between calls."""
        for first in trials:
            again = self.run(first.case)
            alike = same_outcome(self._contract, first.case.args, again.outcome, first.outcome)
            if not alike and (again.faults or first.faults):
                return Violation("unstable", again, 1, first.outcome)
        return None

    def find_faults(self, trials: Sequence[JudgedCase]) -> tuple[Violation, ...]:
        """One violation for each kind of failure among the trials, shrunk from its simplest case."""
        faults = []
        for kind in dict.fromkeys(kind for trial in trials for kind in trial.faults):
            showing = [trial for trial in trials if kind in trial.faults]
            start = min(showing, key=lambda trial: simplicity(trial.case.args))
            faults.append(Violation(kind, self._shrink(start, kind), len(showing)))
        return tuple(faults)

    def _shrink(self, start: JudgedCase, kind: str) -> JudgedCase:
        hurried = min(self._timeout, max(_SHORTEST_WAIT, _WAIT_FACTOR * self._slowest))
        smallest = shrink(
            self._contract, start, kind, lambda case: run_case(self._contract, self._caller, case, hurried)
        )
        if kind == "hang" and smallest is not start and hurried < self._timeout:
            smallest = self.run(smallest.case)  # Only the full wait shows a hang.
        return smallest if kind in smallest.faults else start
