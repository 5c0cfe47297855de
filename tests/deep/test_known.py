from dataclasses import fields, replace

import pytest
from support.command import ROOT

from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.known import known_bugs, mark_known
from rankproof.model.cases import Case
from rankproof.model.report import Counts
from rankproof.model.sweep import Library, SweepFinding, SweepReport

COLUMN = Case("all_reduce", "int32", 35, "sum", input_layout="column")
PLAIN = Case("all_reduce", "int32", 35, "sum")


def judge(*cases, version="2.13.0+cpu", kind="overrun", allow=False, also_failed=(), first=()):
    findings = [SweepFinding(kind=kind, summary="", case=case, ops=(case.op,), details=("replay",)) for case in cases]
    report = SweepReport(
        verdict="fail",
        summary="",
        counts=Counts(),
        findings=tuple(findings),
        backend="gloo",
        ranks=2,
        profile="deep",
        seed=0,
        libraries=(*first, Library("torch gloo", version)),
    )
    ledger = Ledger(failures=dict.fromkeys((*cases, *also_failed)))
    return mark_known(report, Options(allow_known=allow), "pass", ledger)


def test_a_known_bug_says_so_and_still_fails():
    report = judge(COLUMN)
    assert report.verdict == "fail"
    assert report.findings[0].known == "https://github.com/pytorch/pytorch/issues/192920"
    assert any(line.startswith("work-around:") for line in report.findings[0].details)


def test_a_bug_may_belong_to_any_library_of_the_stack_as_nccls_would():
    assert judge(COLUMN, first=[Library("a wrapper", "9.9")]).findings[0].known


def test_allow_known_lets_it_pass_and_lists_it():
    report = judge(COLUMN, allow=True)
    assert (report.verdict, report.findings, [each.case for each in report.warnings]) == ("pass", (), [COLUMN])


@pytest.mark.parametrize(
    "report",
    [
        lambda: judge(PLAIN, allow=True),
        lambda: judge(COLUMN, allow=True, kind="crash"),
        lambda: judge(COLUMN, allow=True, version="2.15.0"),
        lambda: judge(COLUMN, allow=True, also_failed=[PLAIN]),
        lambda: judge(COLUMN, replace(PLAIN, op="reduce"), allow=True),
    ],
    ids=["another trigger", "a crash", "a newer release", "a stranger among its cases", "a second finding"],
)
def test_allow_known_excuses_nothing_else(report):
    assert (report().verdict, len(report().findings)) == ("fail", 1)


@pytest.mark.parametrize("bug", known_bugs(), ids=lambda bug: bug.name)
def test_each_bug_is_documented_and_its_trigger_names_real_fields(bug):
    assert set(bug.trigger) <= {"layout", *(each.name for each in fields(Case))}
    page = (ROOT / "docs" / "known-bugs.md").read_text()
    assert f"`{bug.name}`" in page
    assert bug.upstream is None or bug.upstream in page
