"""`rankproof sweep --backend sim`, healthy and faulty, from 2 ranks to 4,096."""

import signal

import numpy as np
import pytest
from support.command import Running
from support.command import rankproof as command

import rankproof
from rankproof.collectives.diagnose.diagnoser import Diagnoser
from rankproof.collectives.evidence import Trial
from rankproof.collectives.payload.values import Recipe
from rankproof.collectives.sim import peers
from rankproof.collectives.sim import runner as runner
from rankproof.collectives.sim.catalog import CATALOG, read_fault
from rankproof.collectives.sim.cluster import Cluster
from rankproof.model.cases import Case
from rankproof.units import members


def run(trials, ranks, *specs):
    return runner.SimRunner(Cluster(ranks), [read_fault(spec) for spec in specs], Diagnoser(ranks, 1), 30).run(trials)


def test_a_name_alone_gives_a_finding_whose_token_replays():
    result = command("sweep", "--backend", "sim", "--fault", "misplaced")
    assert (result.status, result.report["simulated"]) == (1, True), result
    assert [finding["kind"] for finding in result.findings] == ["misplaced"]
    assert "chosen to suit the simulator: -n 4" in result.stdout
    assert command("replay", result.findings[0]["replay"], "--fault", "none").status == 0


def test_the_list_names_every_fault():
    result = command("sweep", "--fault", "list", with_json=False)
    assert set(CATALOG) <= {line.split()[0] for line in result.stdout.splitlines() if line}


@pytest.mark.parametrize("ranks", [2, 5])
def test_a_healthy_cluster_passes_every_op_and_reduction(ranks):
    report = rankproof.sweep(backend="sim", ranks=ranks, sizes=136, dtypes="int8,bfloat16,bool,complex64")
    assert report.verdict == "pass"
    assert report.bytes_checked > 0


@pytest.mark.parametrize("ranks", [3, 40])
def test_a_healthy_result_is_computed_from_the_inputs_and_not_taken_from_the_answer(ranks, monkeypatch):
    right = Recipe.result
    monkeypatch.setattr(Recipe, "result", lambda self, positions: right(self, positions) + np.int16(1))
    # A seed of its own keeps the spoiled table from other tests.
    trial = Trial(Case("all_reduce", "int16", 9, "max"), 1, seed=0xBAD5EED, explain=False)
    assert members(run([trial], ranks).failures[0].ranks) == tuple(range(ranks))


@pytest.mark.parametrize(
    "spec", ["bit-flip:rank=7", "bit-flip:sender=7", "zeroed:link=7-8", "counted-twice:rank=7", "zeroed:host=1"]
)
def test_ranks_that_share_a_computation_fail_as_they_do_when_each_is_computed(spec, monkeypatch):
    cases = [Case(op, "int32", 9, "sum") for op in ("all_reduce", "reduce_scatter")]
    cases += [Case(op, "int32", 9) for op in ("all_gather", "all_to_all", "send_recv")]
    cases += [Case(op, "int32", 9, root=root) for op in ("broadcast", "gather", "scatter") for root in (7, 8)]
    trials = [Trial(case, 1, explain=False) for case in cases]

    def failed():
        return {index: failure.ranks for index, failure in run(trials, 18, spec).failures.items()}

    each = failed()
    monkeypatch.setattr(runner, "EVERY_RANK_UP_TO", 4)
    monkeypatch.setattr(peers, "_BATCH", 50)
    assert failed() == each != {}


def test_one_bad_rank_among_4096_is_named():
    plan = {"ops": "all_gather,send_recv", "dtypes": "int32", "sizes": 140, "repeat": 1, "explain_time": 0.01}
    (finding,) = rankproof.sweep(backend="sim", ranks=4096, fault="bit-flip:rank=2777", **plan).findings
    assert (finding.kind, finding.ranks) == ("bit-flip", (2777,))


def test_a_subgroup_fails_only_if_it_holds_the_bad_link():
    groups = [(3, 1), (1, 2), (0, 3, 2), (2, 1, 3)]
    trials = [Trial(Case("all_gather", "int32", 9, group=group), 2) for group in groups]
    failures = run(trials, 4, "bit-flip:link=3-1").failures
    assert {groups[index]: members(each.ranks) for index, each in failures.items()} == {(3, 1): (1,), (2, 1, 3): (1,)}


def test_a_rare_fault_gets_calls_enough_to_strike():
    spec = "bit-flip:rank=2,bit=5,above=32KiB,op=all_reduce,every=200"
    report = rankproof.sweep(backend="sim", fault=spec, explain_time=0.01)
    assert [finding.ranks for finding in report.findings] == [(2,)]
    # Six strikes take 1,200 calls, which the plain case shares with three of special values.
    assert any("--repeat 300" in note for note in report.notes)


def test_a_fault_that_the_cases_never_reach_is_said_to_have_changed_nothing():
    report = rankproof.sweep(backend="sim", fault="mlx-3451", sizes=4)
    assert report.verdict == "pass"
    assert any("changed no byte" in note for note in report.notes)


def test_a_hang_names_the_rank_that_never_arrived_and_keeps_what_was_found_before_it():
    plan = {"ops": "all_gather", "dtypes": "int32", "sizes": "140,8000"}
    zeroed, hang = rankproof.sweep(backend="sim", fault=["hang:rank=2", "zeroed"], **plan).findings
    assert (zeroed.kind, hang.kind, hang.ranks, hang.missing) == ("zeroed", "hang", (0, 1, 3), (2,))


def test_ctrl_c_gives_the_report_so_far():
    running = Running("sweep", "--backend", "sim", "--duration", "10m")
    assert "simulating" in running.process.stderr.readline()
    running.process.send_signal(signal.SIGINT)
    result = running.wait()
    assert (result.status, result.report["verdict"]) == (3, "inconclusive"), result
    assert "interrupted" in result.report["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--profile", "deep"], ["-n", 4096], ["-n", 7, "--profile", "quick"]])
def test_a_whole_healthy_sweep_passes(flags):
    result = command("sweep", "--backend", "sim", *flags, timeout=1800)
    assert result.status == 0, result
