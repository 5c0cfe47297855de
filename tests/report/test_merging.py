import json
import os
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.reports import MINIMAL, misplaced, run_report, store, sweep

from rankproof.backends.traits import Algorithm
from rankproof.collectives.ledger import Ledger
from rankproof.collectives.options import Options
from rankproof.collectives.verdict.merging import DEFAULT_CHOICE, AlgorithmRun, merge_algorithms
from rankproof.model.cases import Case
from rankproof.model.report import Counts
from rankproof.model.sweep import Cell, SweepFinding
from rankproof.report.merging import merge_runs, overview
from rankproof.report.stored import parse_report


@pytest.fixture
def merge(tmp_path_factory):
    def run(*paths):
        out = tmp_path_factory.mktemp("out") / "merged.json"
        result = run_report(*paths, "--json", out)
        result.report = json.loads(out.read_text(encoding="utf-8"))
        return result

    return run


def hang(rank):
    summary = f"this call did not return within 30 s on rank {rank}; rank 0 never arrived"
    return SweepFinding(kind="hang", summary=summary, op="all_gather", ranks=(rank,), missing=(0,), cases=1)


@given(st.lists(st.sampled_from(["pass", "fail", "inconclusive"]), min_size=1, max_size=6))
def test_the_worst_verdict_stands_and_separate_runs_add_up(verdicts):
    reports = [parse_report(MINIMAL | {"verdict": verdict}, (f"{at}.json",)) for at, verdict in enumerate(verdicts)]
    whole = overview(merge_runs(reports))
    assert whole.exit_status == (1 if "fail" in verdicts else 3 if "inconclusive" in verdicts else 0)
    assert whole.counts == Counts(3 * len(verdicts), 0, len(verdicts))


def test_each_finding_is_printed_with_its_file(tmp_path):
    store(tmp_path / "good.json", sweep())
    store(tmp_path / "bad.json", sweep(misplaced()))
    result = run_report(tmp_path)
    assert f"FAIL  {tmp_path / 'bad.json'}: all_gather" in result.stdout
    assert result.stdout.splitlines()[-1] == "FAIL: 2 reports: 1 failed, 1 passed; 1 finding"


@pytest.mark.parametrize("name", ["out.rank{}.json", "host{0}/out.rank{0}.json", "node-{}.json"])
def test_ranks_that_saw_one_hang_give_one_finding_and_count_each_case_once(tmp_path, merge, name):
    for rank in (1, 2):
        store(tmp_path / name.format(rank), sweep(hang(rank), only_rank=rank, notes=("4 planned cases did not run",)))
    result = merge(tmp_path)
    assert (result.status, result.report["counts"]) == (1, {"passed": 9, "failed": 1, "unsupported": 0})
    [finding] = result.findings
    assert finding["summary"] == "the job hung at this call on ranks 1, 2; rank 0 never arrived"
    assert finding["details"] == [f"the first to report said: {hang(1).summary}"]
    assert (finding["ranks"], finding["missing"], result.report["never_reported"]) == ([1, 2], [0], [0])
    assert result.stdout.count("did not run") == 1


def test_a_ranks_account_joins_rank_0s_report(tmp_path, merge):
    store(tmp_path / "out.json", sweep(hang(1)))
    store(tmp_path / "out.rank2.json", sweep(misplaced(), hang(2), only_rank=2))
    result = merge(tmp_path / "out.json")
    assert [(each["kind"], each["ranks"]) for each in result.findings] == [("hang", [1, 2]), ("misplaced", [2])]
    assert result.report["counts"] == {"passed": 8, "failed": 2, "unsupported": 0}


@pytest.mark.parametrize(("ranks", "status"), [((1,), 3), ((0, 2), 3), ((0, 1, 2), 0)])
def test_a_rank_that_never_reported_is_never_a_pass(tmp_path, merge, ranks, status):
    for rank in ranks:
        store(tmp_path / f"out.rank{rank}.json", sweep(only_rank=rank))
    result = merge(tmp_path / "out.json")
    assert (result.status, result.report["counts"]["passed"]) == (status, 10)
    assert ("never reported" in result.stdout.splitlines()[-1]) == bool(status)


def test_a_renamed_account_joins_a_failed_report_but_not_a_passed_one(tmp_path, merge):
    store(tmp_path / "healthy.json", sweep())
    store(tmp_path / "node-a.json", sweep(hang(1)))
    store(tmp_path / "node-b.json", sweep(hang(2), only_rank=2))
    assert merge(tmp_path).report["summary"] == "rank 0 stopped responding; 2 reports: 1 failed, 1 passed; 1 finding"


def test_the_report_that_rank_0_left_before_a_hang_speaks_for_no_rank(tmp_path, merge):
    store(tmp_path / "out.json", sweep(verdict="inconclusive", summary="still running"))
    store(tmp_path / "out.rank1.json", sweep(hang(1), only_rank=1))
    result = merge(tmp_path)
    assert result.report["never_reported"] == [0, 2] and "still running" not in result.stdout


def test_ranks_of_different_runs_do_not_stand_in_for_each_other(tmp_path, merge):
    for rank, seed in enumerate((0, 0, 1)):
        store(tmp_path / f"out.rank{rank}.json", sweep(only_rank=rank, seed=seed))
    assert [run["never_reported"] for run in merge(tmp_path).report["reports"]] == [[2], [0, 1]]


def test_two_runs_with_the_same_settings_stay_apart(tmp_path, merge):
    for folder in ("monday", "tuesday"):
        for rank in (1, 2):
            store(tmp_path / folder / f"out.rank{rank}.json", sweep(hang(rank), only_rank=rank))
    store(tmp_path / "healthy.json", sweep())
    assert merge(tmp_path).report["summary"] == "rank 0 stopped responding; 3 reports: 2 failed, 1 passed; 2 findings"


def test_ranks_that_failed_different_cases_have_them_all_counted(tmp_path, merge):
    for rank, op in ((1, "gather"), (2, "scatter")):
        grid = tuple(Cell(each, 4, 5 - (each == op), int(each == op), 0) for each in ("gather", "scatter"))
        store(tmp_path / f"out.rank{rank}.json", sweep(misplaced(rank, op=op), only_rank=rank, grid=grid))
    result = merge(tmp_path)
    assert [each["op"] for each in result.findings] == ["gather", "scatter"]
    assert result.report["counts"] == {"passed": 8, "failed": 2, "unsupported": 0}


def test_two_causes_that_a_rank_tells_apart_stay_two(tmp_path, merge):
    one, other = misplaced(summary="one"), misplaced(summary="other")
    store(tmp_path / "out.rank1.json", sweep(one, other, only_rank=1))
    store(tmp_path / "out.rank2.json", sweep(other, one, only_rank=2))
    findings = merge(tmp_path).findings
    assert [each["summary"] for each in findings] == ["one", "other"]
    assert not any("also" in line for each in findings for line in each["details"])


def test_each_buffer_is_drawn_as_its_own_rank_saw_it(tmp_path, merge):
    store(tmp_path / "out.rank1.json", sweep(misplaced(1, summary="bytes of rank 0"), only_rank=1))
    store(tmp_path / "out.rank2.json", sweep(misplaced(2), only_rank=2))
    [finding] = merge(tmp_path).findings
    assert [(each["rank"], each["pieces"][1]["kind"]) for each in finding["pictures"]] == [
        (1, "misplaced"),
        (2, "misplaced"),
    ]
    assert "also: rank 2, elements 50..99 hold rank 1's elements 0..49" in finding["details"]


@pytest.mark.parametrize(("age", "status"), [(60, 0), (-60, 1)])
def test_a_pass_outweighs_only_the_rank_files_from_before_it(tmp_path, age, status):
    whole = store(tmp_path / "out.json", sweep())
    account = store(tmp_path / "out.rank1.json", sweep(hang(1), only_rank=1))
    os.utime(account, (0, whole.stat().st_mtime - age))
    assert run_report(whole).status == status
    assert "delete whichever is of an earlier run" in run_report(tmp_path).stdout


def test_a_merge_loses_no_field_and_reads_back_the_same(tmp_path, merge):
    finding = {"kind": "gap", "summary": "a hole", "ranks": "any type", "novel": {"deep": [1]}}
    other = MINIMAL | {"command": "future", "verdict": "fail", "findings": [finding], "grid": 3.5}
    store(tmp_path / "a.json", other)
    store(tmp_path / "out.rank1.json", sweep(hang(1), only_rank=1))
    first = merge(tmp_path).report
    assert first["reports"][0] == other | {"merged_from": [str(tmp_path / "a.json")]}
    assert first["findings"][0] == finding | {"report": 0}
    merged = store(tmp_path / "merged.json", first)
    assert merge(merged).report == first
    assert merge(tmp_path).report == first


def test_a_rerun_does_not_feed_on_its_own_output(tmp_path):
    store(tmp_path / "a.json", sweep(misplaced()))
    assert run_report(tmp_path, "--json", tmp_path / "all.json").status == 1
    store(tmp_path / "a.json", sweep())
    assert run_report(tmp_path, "--json", tmp_path / "all.json").status == 0


def test_the_merge_of_many_ranks_is_as_small_as_that_of_few():
    def size(ranks):
        documents = (
            MINIMAL
            | {"verdict": "fail", "ranks": ranks, "only_rank": rank}
            | {"findings": [{"kind": "hang", "summary": hang(rank).summary}]}
            for rank in range(1, ranks)
        )
        [run] = merge_runs([parse_report(each, (f"out.rank{each['only_rank']}.json",)) for each in documents])
        return len(json.dumps(run.document))

    assert size(4096) < size(8) + 20


def test_ranks_are_merged_by_their_fields_whatever_their_words(tmp_path, merge):
    for rank in (1, 2):
        finding = replace(hang(rank), summary=f"Prozess {rank} wartet", title=f"Titel {rank}")
        store(tmp_path / f"out.rank{rank}.json", sweep(finding, only_rank=rank, title=f"Lauf von {rank}"))
    result = merge(tmp_path)
    assert result.report["title"] == "quick sweep of mpi, 3 ranks, seed 0"
    assert [finding["summary"] for finding in result.findings] == [
        "the job hung at this call on ranks 1, 2; rank 0 never arrived"
    ]


def test_unknown_fields_survive_the_merge_of_ranks(tmp_path, merge):
    for rank in (1, 2):
        document = json.loads(store(tmp_path / f"out.rank{rank}.json", sweep(hang(rank), only_rank=rank)).read_text())
        document["findings"][0] |= {f"novel{rank}": rank, "kind": "a-newer-kind"}
        store(tmp_path / f"out.rank{rank}.json", document | {f"extra{rank}": [rank]})
    result = merge(tmp_path)
    assert result.report.items() >= {"extra1": [1], "extra2": [2]}.items()
    assert result.findings[0].items() >= {"novel1": 1, "novel2": 2, "kind": "a-newer-kind"}.items()


def test_notes_of_many_single_ranks_are_counted_where_they_are_not_quoted(tmp_path, merge):
    for rank in range(1, 9):
        store(tmp_path / f"out.rank{rank}.json", sweep(only_rank=rank, ranks=9, notes=("shared", f"own {rank}")))
    notes = merge(tmp_path).report["notes"]
    assert notes[1:] == ["shared", "own 1", "own 2", "own 3", "the other ranks' own files have 5 more notes"]


@pytest.mark.parametrize(("token", "last"), [("TOKEN", ["replay: rankproof replay TOKEN"]), (None, [])])
def test_a_fault_of_the_default_algorithm_is_told_once_after_its_evidence(token, last):
    fault = misplaced(case=Case("all_gather", "int32", 100), replay=token, details=("evidence", *last))
    forced = replace(fault, forced={"ALGORITHM": "ring"})
    runs = [
        AlgorithmRun(DEFAULT_CHOICE, Ledger(), sweep(fault)),
        AlgorithmRun(Algorithm("ring", (), (), ()), Ledger(), sweep(forced, forced, replace(forced, kind="stale"))),
    ]
    report = merge_algorithms(runs, 0, Options(backend="mpi", ranks=3), [])
    assert [finding.kind for finding in report.findings] == ["misplaced", "stale"]
    assert list(report.findings[0].details) == ["evidence", "also under 1 forced algorithm (ring)", *last]
