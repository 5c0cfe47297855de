"""Sweeps that launch their ranks more than once: for each algorithm, and after a crash."""

import pytest
from support.command import rankproof
from support.scripts import open_mpi
from support.shim import plant

from rankproof.collectives.evidence import Trial
from rankproof.collectives.options import Options
from rankproof.collectives.plan.algorithms import check_forced, list_algorithms
from rankproof.collectives.tokens import Replay, encode
from rankproof.model.cases import Case

SMALL = ("sweep", "--backend", "mpi", "--dtypes", "int32", "--sizes", 140, "--pace", "steady")
GATHER = "MPIR_CVAR_GATHER_INTRA_ALGORITHM"


def algorithms(result):
    return {row[0]: row[1:] for row in result.report["tables"][-1]["rows"]}


@pytest.mark.slow
def test_each_of_mpichs_algorithms_gets_a_launch_and_a_fault_in_all_is_told_once():
    result = rankproof(*SMALL, "--ops", "gather", "--algorithms", "all", env=plant("bit"))
    assert algorithms(result)["gather binomial"] == [f"{GATHER}=binomial", "0", "5"], result
    assert (result.status, len(result.findings)) == (1, 1), result
    assert "also under 2 forced algorithms" in result.stdout
    assert "--profile deep makes such calls" in result.stdout


def test_open_mpi_is_asked_for_its_algorithms_and_the_users_variable_is_kept():
    theirs = {"OMPI_MCA_coll_tuned_scatter_algorithm": "2"}
    result = rankproof(*SMALL, "--ops", "scatter", "--algorithms", "all", env=theirs, **open_mpi())
    assert (result.status, list(algorithms(result))) == (0, ["the default choice", "scatter binomial"]), result
    assert "you set OMPI_MCA_coll_tuned_scatter_algorithm=2" in result.stdout


def test_a_replay_runs_under_its_tokens_algorithm():
    token = encode(Replay("mpi", 2, (Trial(Case("gather", "int32", 35), 2),), {GATHER: "nb"}))
    result = rankproof("replay", token, env=plant("bit"))
    assert list(result.report["roster"][f"variable:{GATHER}"]) == ["nb"], result
    assert result.findings[0]["forced"] == {GATHER: "nb"}
    assert GATHER in result.findings[0]["script"]


def test_nccl_is_forced_only_where_the_algorithm_applies():
    launches = list_algorithms(Options(backend="nccl", ops=("broadcast", "gather")))
    assert [each.name for each in launches] == ["Ring Simple", "Ring LL"]
    check_forced(Options(backend="nccl", forced=launches[0].choice))


@pytest.mark.parametrize(
    ("flags", "launcher", "reason"),
    [
        (("--backend", "gloo", "--algorithms", "all"), (), "gloo has no switch"),
        (("--backend", "mpi", "--algorithms", "ring"), (), "choose from: all"),
        (("--algorithms", "all"), ("env", "RANK=0", "WORLD_SIZE=2"), "cannot join a job"),
    ],
)
def test_algorithms_that_cannot_be_forced_are_bad_usage(flags, launcher, reason):
    result = rankproof("sweep", *flags, launcher=launcher, env={"UCX_TLS": "self,sm"})
    assert result.status == 2 and reason in result.stderr, result


@pytest.mark.slow
def test_after_a_crash_the_remaining_cases_run():
    flags = ("--profile", "deep", "--ops", "all_reduce,reduce", "--reduce", "bxor", "--pace", "steady,burst")
    result = rankproof(*SMALL, *flags, env=plant("crash", op="all_reduce", rank=1))
    assert [finding["kind"] for finding in result.findings] == ["crash"], result
    (reduce,) = (cell for cell in result.report["grid"] if cell["op"] == "reduce")
    assert reduce["passed"] > 100 and not reduce["failed"]
