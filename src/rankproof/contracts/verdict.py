"""Turns an examination into a report."""

from itertools import groupby

from rankproof.contracts.calling.outcome import Outcome
from rankproof.contracts.check import Examination, Fault
from rankproof.contracts.contract import Args, Contract, Mistake
from rankproof.contracts.trial import clip
from rankproof.errors import InternalError
from rankproof.model.contract import ContractFinding, ContractReport
from rankproof.model.report import Counts, Table
from rankproof.units import plural

COLUMNS = ("check", "actual", "expected", "outcome")
_QUOTED = 400


def conclude(
    contract: Contract, function: str, found: Examination, *, strict: bool, seed: int, printed: bool
) -> ContractReport:
    failed = sum(bool(trial.faults) for trial in found.trials)
    not_run = len(found.cases) - len(found.trials)
    notes = [f"{plural(not_run, 'case')} did not run, after the function hung or kept crashing"] * bool(not_run)
    notes += ["what the function printed is not shown"] * printed
    if not found.faults:
        summary = f"{function} keeps {contract.name} on all {len(found.trials)} cases"
        if not strict:
            notes.append(f"only --strict checks: {'; '.join(family.check for family in contract.strict_families)}")
    elif found.faults[0].kind == "unstable":
        summary = f"{function} breaks {contract.name}: it gives different results for the same input"
    else:
        summary = f"{function} breaks {contract.name} on {failed} of {plural(len(found.trials), 'case')}"
        summary += f". {found.mistake.mechanism}" if found.mistake else ""
    named = next((fault for fault in found.faults if fault.kind in ("wrong-result", "error")), None)
    advice = "the rule covers this input, but many callers never have it, so only --strict fails it"
    return ContractReport(
        command="contract",
        title=f"{contract.name}: {contract.rule}",
        verdict="fail" if found.faults else "pass",
        summary=summary,
        counts=Counts(len(found.trials) - failed, failed, not_run),
        findings=tuple(
            _finding(contract, function, fault, found.mistake if fault is named else None) for fault in found.faults
        ),
        warnings=tuple(_finding(contract, function, fault, None, advice) for fault in found.borderline),
        notes=tuple(notes),
        tables=(_table(contract, found),),
        contract=contract.name,
        function=function,
        strict=strict,
        seed=seed,
        observations=tuple(trial.observation for trial in found.trials),
    )


def conclude_own_failure(
    contract: Contract, function: str, error: InternalError, *, strict: bool, seed: int
) -> ContractReport:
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


def _table(contract: Contract, found: Examination) -> Table:
    """A row for each named case, and one for each generated family, which shows its smallest failure."""
    rows = [trial.row for trial in found.trials[: len(contract.cases)]]
    for check, family in groupby(found.trials[len(contract.cases) :], lambda trial: trial.case.check):
        trials = list(family)
        if failures := [trial for trial in trials if trial.faults]:
            *cells, outcome = failures[0].row
            rows.append((*cells, f"{outcome} ({len(failures)} of {len(trials)})"))
        else:
            rows.append((check, "", "", f"pass ({plural(len(trials), 'case')})"))
    return Table("", COLUMNS, tuple(rows))


def _finding(contract: Contract, function: str, fault: Fault, mistake: Mistake | None, *advice: str) -> ContractFinding:
    trial = fault.smallest
    outcome, seen = trial.outcome, trial.observation
    call = _call(function, trial.case.args)
    details = list(outcome.evidence)
    if fault.earlier is not None:
        summary = f"{call} {_did(fault.earlier)} at first, but later {_did(outcome)}."
        details.append("look for state that outlives a call: a global, a cache or a mutable default argument")
    elif trial.other_order is not None:
        summary = f"{call} {_did(outcome)}, but {_call(function, trial.other_order[0])} {_did(trial.other_order[1])}."
        details.append("add with math.fsum, or sort the values first")
    elif fault.kind == "input-changed":
        summary = f"{call} changed its input to {outcome.changed}."
        details.append("work on a copy: sorted(items) in place of items.sort(), and a new list in place of +=")
    else:
        summary = f"{call} {_did(outcome)}; expected {clip(repr(trial.case.expected), _QUOTED)}."
    if outcome.ending == "hang":
        details.append("if it is only slow, raise --timeout")
    if outcome.value == "TypeError" and not outcome.evidence:
        details.append(f"it is called with ({contract.parameters})")
    if mistake is not None:
        details.append(f"known mistake {mistake.name}, with the same outputs on every case: {mistake.mechanism}")
    return ContractFinding(
        kind=fault.kind,
        title=f"{contract.name}  {function}"
        + ("" if fault.earlier else f"  the smallest input, from {plural(fault.cases, 'failed case')}"),
        summary=summary,
        details=(*details, *advice),
        check=seen.check,
        args=seen.args,
        actual=seen.actual,
        expected=seen.expected,
        mistake=mistake.name if mistake else None,
        mechanism=mistake.mechanism if mistake else None,
    )


def _call(function: str, args: Args) -> str:
    return f"{function.rpartition(':')[2]}({clip(repr(args)[1:-1], _QUOTED)})"


def _did(outcome: Outcome) -> str:
    return f"returned {clip(repr(outcome.value), _QUOTED)}" if outcome.ending == "returned" else outcome.trouble
