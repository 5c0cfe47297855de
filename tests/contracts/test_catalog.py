"""The contracts against `cases.json`, which states each one's cases and what its two wrong versions return."""

import doctest
import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path

import pytest

import rankproof
from rankproof.contracts import case_record, check_contract
from rankproof.contracts.calling.outcome import observe
from rankproof.contracts.catalog import CONTRACTS
from rankproof.contracts.check import generated_cases, name_mistake, named_cases
from rankproof.contracts.record import make_record
from rankproof.contracts.trial import JudgedCase, judge

HERE = Path(__file__).parent
FACTS = json.loads((HERE / "cases.json").read_text())


@pytest.mark.parametrize("name", FACTS)
def test_the_library_passes_the_named_cases(name):
    function = getattr(rankproof, name.replace("-", "_"))
    cases = FACTS[name]["cases"]
    assert [function(*case["args"]) for case in cases] == [case["expected"] for case in cases]
    assert [asdict(case) for case in CONTRACTS[name].cases] == cases


@pytest.mark.parametrize("name", FACTS)
def test_the_library_passes_the_strict_check_and_the_repair_the_plain_one(name):
    for function, strict in ((CONTRACTS[name].answer, True), (CONTRACTS[name].repair, False)):
        report = check_contract(name, function, strict=strict, timeout=60)
        assert (report.verdict, report.warnings) == ("pass", ())


@pytest.mark.parametrize("name", FACTS)
def test_the_source_in_a_record_runs_as_printed_and_returns_what_is_listed(name):
    facts, record = FACTS[name], case_record(name).record
    assert (record.rule, record.root_cause) == (facts["rule"], facts["root_cause"])
    assert [each.role for each in record.implementations] == ["failure", "unsuccessful_fix", "repair"]
    for each in record.implementations:
        listed = facts.get(each.role, {"mechanism": None, "returns": [case["expected"] for case in facts["cases"]]})
        defined = {}
        exec(each.source, {}, defined)
        (function,) = defined.values()
        assert [function(*case["args"]) for case in facts["cases"]] == listed["returns"]
        assert [seen.actual for seen in each.observations] == listed["returns"]
        assert each.sha256 == hashlib.sha256(each.source.encode()).hexdigest()
        findings = check_contract(name, function, timeout=60).findings
        assert [finding.mechanism for finding in findings] == ([] if each.role == "repair" else [listed["mechanism"]])


def test_a_record_is_our_bug_if_its_repair_is_wrong_or_its_failure_is_right():
    contract = CONTRACTS["replica-mean"]
    first, *others = contract.mistakes
    for broken in (
        replace(contract, repair=first.versions[0]),
        replace(contract, mistakes=(replace(first, versions=(contract.repair,)), *others)),
    ):
        report = make_record(broken)
        assert (report.exit_status, report.findings) == (3, ()) and "a bug in rankproof" in report.summary
        assert report.digest != case_record("replica-mean").digest


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("name", FACTS)
def test_every_known_mistake_fails_and_is_told_from_the_others(name, seed):
    contract = CONTRACTS[name]
    cases = [*named_cases(contract), *generated_cases(contract, contract.families, seed)]
    for mistake in contract.mistakes:
        for version in mistake.versions if seed else mistake.versions[:1]:
            outcomes = ((case, observe(version, case.args)) for case in cases)
            trials = [JudgedCase(case, outcome, judge(contract, case, outcome)) for case, outcome in outcomes]
            named = name_mistake(contract, trials, len(trials))
            assert named and named.name == mistake.name, (mistake.name, mistake.versions.index(version))


def test_the_manual_lists_every_known_mistake():
    manual = (HERE.parents[1] / "docs" / "contracts.md").read_text()
    assert [each.name for one in CONTRACTS.values() for each in one.mistakes if f"`{each.name}`" not in manual] == []


def test_the_examples_in_the_manual_are_real():
    results = doctest.testfile(str(HERE.parents[1] / "docs" / "contracts.md"), module_relative=False)
    assert results.attempted and not results.failed
