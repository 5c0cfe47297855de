"""A contract's case record: the failure, the fix that does not work and the repair, each really run."""

import hashlib
import inspect
import json
from dataclasses import asdict

from rankproof.contracts.calling.outcome import observe
from rankproof.contracts.check import named_cases
from rankproof.contracts.contract import Contract
from rankproof.contracts.trial import JudgedCase, judge
from rankproof.contracts.verdict import COLUMNS
from rankproof.errors import describe_internal_error
from rankproof.model.contract import RECORD_FORMAT, CaseRecord, Implementation, RecordReport
from rankproof.model.report import Counts, Table


def make_record(contract: Contract) -> RecordReport:
    """Run a contract's first two mistakes and its repair on the named cases, and record their source and results."""
    failure, fix = contract.mistakes[:2]
    versions = (
        ("failure", "The failure", failure.mechanism, failure.versions[0]),
        ("unsuccessful_fix", "The fix that does not work", fix.mechanism, fix.versions[0]),
        ("repair", "The repair", None, contract.repair),
    )
    tables = [Table("", (contract.name, ""), (("rule", contract.rule), ("root cause", contract.root_cause)))]
    implementations, surprises = [], []
    for role, title, mechanism, function in versions:
        outcomes = ((case, observe(function, case.args)) for case in named_cases(contract))
        trials = [JudgedCase(case, outcome, judge(contract, case, outcome)) for case, outcome in outcomes]
        source = inspect.getsource(function)
        sha256, passed = _sha256(source), not any(trial.faults for trial in trials)
        observations = tuple(trial.observation for trial in trials)
        implementations.append(Implementation(role, mechanism, source, sha256, observations, passed))
        lines = tuple((line,) for line in source.splitlines())
        tables.append(Table(f"{title}: {mechanism}" if mechanism else title, (f"source, SHA-256 {sha256}",), lines))
        tables.append(Table("", COLUMNS, tuple(trial.row for trial in trials)))
        if passed != (role == "repair"):
            surprises.append(f"{title.lower()} {'passes every' if passed else 'fails a'} case")
    record = CaseRecord(RECORD_FORMAT, contract.name, contract.rule, contract.root_cause, tuple(implementations))
    digest = _sha256(json.dumps(asdict(record), sort_keys=True, separators=(",", ":")))
    # All three versions are our own code, so a record that does not hold is our bug.
    bug = describe_internal_error(AssertionError("; ".join(surprises))) if surprises else None
    return RecordReport(
        command="contract",
        title=f"Case record: {contract.name}",
        verdict="inconclusive" if bug else "pass",
        summary=bug.summary if bug else "the repair passes, and both wrong versions fail",
        counts=Counts(len(versions) - len(surprises), unsupported=len(surprises)),
        notes=(f"the record's digest is {digest}", *(bug.details if bug else ())),
        tables=tuple(tables),
        record=record,
        digest=digest,
    )


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
