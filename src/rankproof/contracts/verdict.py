"""Words the result of a contract run as a report."""

from itertools import groupby

from rankproof.contracts.calling.outcome import Outcome
from rankproof.contracts.check import ContractRun, Violation
from rankproof.contracts.contract import Args, Contract, Mistake
from rankproof.contracts.trial import clip
from rankproof.errors import InternalError
from rankproof.model.contract import ContractFinding, ContractReport
from rankproof.model.report import Counts, Table
from rankproof.units import plural

COLUMNS = ("check", "actual", "expected", "outcome")
_QUOTED = 400
"""The most characters of an input or a result that a finding quotes."""
ONLY_STRICT = "the rule covers this input, but many callers never have it, so only --strict fails it"


def conclude(
    contract: Contract, function: str, run: ContractRun, *, strict: bool, seed: int, printed: bool
) -> ContractReport:
    """The report of a run. `function` is the function's name, and `printed` says whether it wrote anything."""
    failed = sum(1 for trial in run.trials if trial.faults)
    not_run = len(run.cases) - len(run.trials) + len(run.unfit)
    # A known mistake explains a wrong result or an exception, and is named once.
    explained = next((fault for fault in run.faults if fault.kind in ("wrong-result", "error")), None)
    return ContractReport(
        command="contract",
        title=f"{contract.name}: {contract.rule}",
        verdict="fail" if run.faults else "pass",
        summary=_summary(contract, function, run, failed),
        counts=Counts(len(run.trials) - failed, failed, not_run),
        findings=tuple(
            _finding(contract, function, run, fault, run.mistake if fault is explained else None)
            for fault in run.faults
        ),
        warnings=tuple(_finding(contract, function, run, fault, None, ONLY_STRICT) for fault in run.borderline),
        notes=_notes(contract, run, strict=strict, printed=printed),
        tables=(_table(contract, run),),
        contract=contract.name,
        function=function,
        strict=strict,
        seed=seed,
        observations=tuple(trial.observation for trial in run.trials),
    )


def _summary(contract: Contract, function: str, run: ContractRun, failed: int) -> str:
    subject = f"{function}, given {run.form.library.noun}s," if run.form else function
    if run.never_answers:
        return f"{function} raises whether it is given numbers or arrays, so none of its arithmetic was checked"
    if not run.faults:
        return f"{subject} keeps {contract.name} on all {len(run.trials)} cases" + (
            " that were run" if run.unfit else ""
        )
    if run.faults[0].kind == "unstable":
        return f"{subject} breaks {contract.name}: it gives different results for the same input"
    mechanism = f". {run.mistake.mechanism}" if run.mistake else ""
    return f"{subject} breaks {contract.name} on {failed} of {plural(len(run.trials), 'case')}{mechanism}"


def _notes(contract: Contract, run: ContractRun, *, strict: bool, printed: bool) -> tuple[str, ...]:
    notes = []
    if run.form:
        notes.append(
            f"the function does not take Python numbers, so it was given {run.form}, and judged at that precision"
        )
    if run.unfit:
        families = "; ".join(dict.fromkeys(case.check for case in run.unfit))
        notes.append(f"{plural(len(run.unfit), 'case')} did not run, since float32 cannot hold them: {families}")
    if not_run := len(run.cases) - len(run.trials):
        reason = "kept raising" if run.never_answers else "hung or kept crashing"
        notes.append(f"{plural(not_run, 'case')} did not run, after the function {reason}")
    if printed:
        notes.append("what the function printed is not shown")
    if not run.faults and not strict:
        notes.append(f"only --strict checks: {'; '.join(family.check for family in contract.strict_families)}")
    return tuple(notes)


def conclude_own_failure(
    contract: Contract, function: str, error: InternalError, *, strict: bool, seed: int
) -> ContractReport:
    """The inconclusive report of a run that rankproof's own code stopped."""
    return ContractReport(
        command="contract",
        title=f"{contract.name}: {contract.rule}",
        verdict="inconclusive",
        summary=error.summary,
        counts=Counts(),
        notes=error.details,
        contract=contract.name,
        function=function,
        strict=strict,
        seed=seed,
        observations=(),
    )


def _table(contract: Contract, run: ContractRun) -> Table:
    """A row for each named case, and one for each generated family, which shows its smallest failure."""
    rows = [trial.row for trial in run.trials[: len(contract.cases)]]
    for check, family in groupby(run.trials[len(contract.cases) :], lambda trial: trial.case.check):
        trials = list(family)
        if failures := [trial for trial in trials if trial.faults]:
            *cells, outcome = failures[0].row
            rows.append((*cells, f"{outcome} ({len(failures)} of {len(trials)})"))
        else:
            rows.append((check, "", "", f"pass ({plural(len(trials), 'case')})"))
    return Table("", COLUMNS, tuple(rows))


def _finding(
    contract: Contract, function: str, run: ContractRun, fault: Violation, mistake: Mistake | None, *advice: str
) -> ContractFinding:
    trial = fault.smallest
    outcome, seen = trial.outcome, trial.observation
    call = _describe_call(function, trial.case.args)
    details = list(outcome.evidence)
    if fault.earlier is not None:
        summary = f"{call} {_describe_outcome(fault.earlier)} at first, but later {_describe_outcome(outcome)}."
        details.append("look for state that outlives a call: a global, a cache or a mutable default argument")
    elif trial.other_order is not None:
        other_args, other = trial.other_order
        other_call = _describe_call(function, other_args)
        summary = f"{call} {_describe_outcome(outcome)}, but {other_call} {_describe_outcome(other)}."
        details.append("add with math.fsum, or sort the values first")
    elif fault.kind == "input-changed":
        summary = f"{call} changed its input to {outcome.changed}."
        details.append("work on a copy: sorted(items) in place of items.sort(), and a new list in place of +=")
    else:
        summary = f"{call} {_describe_outcome(outcome)}; expected {clip(repr(trial.case.expected), _QUOTED)}."
    if outcome.ending == "hang":
        details.append("if it is only slow, raise --timeout")
    if run.form is not None:
        details.append(f"it was given {run.form}")
    if mistake is not None:
        details.append(f"known mistake {mistake.name}, with the same outputs on every case: {mistake.mechanism}")
    title = f"{contract.name}  {function}"
    if fault.earlier is None and not run.never_answers:
        title += f"  the smallest input, from {plural(fault.cases, 'failed case')}"
    return ContractFinding(
        kind=fault.kind,
        title=title,
        summary=summary,
        details=(*details, *advice),
        check=seen.check,
        args=seen.args,
        actual=seen.actual,
        expected=seen.expected,
        mistake=mistake.name if mistake else None,
        mechanism=mistake.mechanism if mistake else None,
    )


def _describe_call(function: str, args: Args) -> str:
    return f"{function.rpartition(':')[2]}({clip(repr(args)[1:-1], _QUOTED)})"


def _describe_outcome(outcome: Outcome) -> str:
    return f"returned {clip(repr(outcome.value), _QUOTED)}" if outcome.ending == "returned" else outcome.trouble
