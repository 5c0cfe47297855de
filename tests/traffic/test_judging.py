"""Which parameters count as replicas, and which of a job's reports stands."""

from hypothesis import given
from hypothesis import strategies as st

from rankproof.model.guard import GuardFinding, GuardReport
from rankproof.model.report import Counts
from rankproof.traffic.checks.calls import ReplicaComparison
from rankproof.traffic.explain.replicas import ReplicaHistory
from rankproof.traffic.verdict import best_of_each_job


def partings(basis, *columns):
    """A column is one parameter: `=` changed and equal, `.` unchanged, `x` different. Returns (when, which)."""
    history, comparison, found = ReplicaHistory(), ReplicaComparison(tuple("abc"[: len(columns)]), basis, False), []
    for when, row in enumerate(zip(*columns, strict=True)):
        checksums = [len(column[: when + 1].replace(".", "")) for column in columns]
        differing = {index for index, mark in enumerate(row) if mark == "x"}
        found += [(when, index) for index in history.learn(comparison, checksums, differing)]
    return found


def test_a_parameter_is_a_replica_only_after_it_has_changed_three_times_and_stayed_equal():
    assert partings("inferred", ".==x..", ".....x", ".=.==x") == [(5, 2)]


def test_a_declared_replica_counts_from_the_start():
    assert partings("declared", "x.", ".x") == [(0, 0), (1, 1)]


def test_one_that_has_parted_is_named_once_and_hides_no_other():
    assert partings("declared", "=xxxxx", "====xx") == [(1, 0), (4, 1)]


def test_one_that_has_differed_counts_again_only_after_a_long_agreement():
    assert partings("inferred", "x" + "=====x" * 9) == []
    assert partings("inferred", "x" + "=" * 30 + "x") == [(31, 0)]


def report(job, findings=0, is_final=True):
    found = (GuardFinding(kind="hang", title="a hang", summary="rank 0 never came"),) * findings
    verdict = "fail" if findings else "pass"
    return GuardReport(verdict=verdict, summary="", counts=Counts(), findings=found, group_id=job, is_final=is_final)


@given(st.permutations([report("a"), report("a", is_final=False), report("a", 1, is_final=False)]))
def test_a_finding_stands_whichever_rank_wrote_last(reports):
    best = best_of_each_job([*reports, report("b", is_final=False), report("b")])
    assert [(one.group_id, len(one.findings), one.is_final) for one in best] == [("a", 1, False), ("b", 0, True)]
