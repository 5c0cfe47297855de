"""An exception in rankproof's own code is inconclusive and asks for a report, wherever it strikes."""

import errno
import json
import os

import pytest
from support.command import ROOT, rankproof
from support.launchers import QUIET_MPI, under

from rankproof.errors import describe_internal_error

ONE_CASE = ("sweep", "--ops", "all_reduce", "--dtypes", "int32", "--reduce", "sum", "--sizes", 140)
THE_COMMAND = [None]


def bug(where, ranks, error="KeyError"):
    path = os.pathsep.join(map(str, (ROOT / "tests/support/own_bug", ROOT / "src")))
    return QUIET_MPI | {"PYTHONPATH": path, "OWN_BUG": json.dumps({"where": where, "ranks": ranks, "error": error})}


def check_owned_up(result):
    assert "a bug in rankproof" in result.stdout and "please report it" in result.stdout, result
    assert "Traceback" not in result.stderr and "FAIL" not in result.stdout, result
    assert (result.report["verdict"], result.findings) == ("inconclusive", []), result


@pytest.mark.parametrize(
    ("backend", "where", "ranks", "error"),
    [
        ("mpi", "backends.mpi.calls:Binding.call", [0, 1], "AttributeError"),
        ("mpi", "backends.mpi.calls:Binding._prepare", [1], "TypeError"),
        ("mpi", "backends.mpi.calls:datatype", [0, 1], "NotImplementedError"),
        ("mpi", "collectives.run.buffers:CallBuffers.is_right", [1], "RuntimeError"),
        ("mlx-ring", "backends.mlx.backend:_from_mlx", [0], "ValueError"),
        ("mlx-ring", "backends.mlx.backend:_view_of", [0, 1], "TypeError"),
        ("mlx-ring", "backends.mlx.backend:_view_of", [1], "RecursionError"),
        ("gloo", "backends.torch.calls:as_tensor", [1], "RuntimeError"),
    ],
)
@pytest.mark.slow_except("mpi-backends")
def test_a_bug_on_a_rank_that_we_launched_is_not_blamed_on_the_library(backend, where, ranks, error):
    result = rankproof(*ONE_CASE, "--backend", backend, env=bug(where, ranks, error))
    check_owned_up(result)
    assert result.status == 3 and f"{error}: " in result.report["summary"]


@pytest.mark.parametrize(
    ("where", "ranks"),
    [
        ("backends.mpi.calls:Binding.call", [1]),
        ("collectives.evidence:BatchResult.merge", [0]),
        ("collectives.job.joined:_usage_error", [1]),
        ("jobs.watchdog:Watchdog._is_in_trouble", [0, 1]),
    ],
)
@pytest.mark.slow_except("backends")
def test_a_bug_on_a_rank_of_a_launchers_job_is_no_crash_hang_or_error(where, ranks):
    result = rankproof(*ONE_CASE, "--duration", "20s", **under("gforker", 2, env=bug(where, ranks)))
    check_owned_up(result)
    assert result.status == 3


@pytest.mark.parametrize(
    ("arguments", "where"),
    [
        ((*ONE_CASE, "--backend", "sim"), "collectives.verdict.conclude:count_cases"),
        (("audit", ROOT / "tests"), "checkpoints.api:audit"),
        (("seal", ROOT / "tests"), "checkpoints.api:seal"),
        (("contract", "replica-mean"), "contracts.api:case_record"),
    ],
)
def test_a_bug_in_any_command_replaces_an_older_pass(arguments, where, tmp_path):
    (old := tmp_path / "old.json").write_text('{"schema": 1, "verdict": "pass"}')
    result = rankproof(*arguments, "--json", old, with_json=False, env=bug(where, THE_COMMAND))
    result.report = json.loads(old.read_text())
    check_owned_up(result)
    assert (result.status, result.report["command"]) == (3, arguments[0])
    assert result.stdout.splitlines()[-1].startswith("INCONCLUSIVE: a bug in rankproof")


def test_a_finding_outlives_a_failure_to_print_it(tmp_path):
    flags = ("sweep", "--backend", "sim", "--fault", "zeroed", *ONE_CASE[1:])
    result = rankproof(*flags, env=bug("report.terminal:_print_finding", THE_COMMAND))
    assert (result.status, result.report["verdict"], len(result.findings)) == (1, "fail", 1), result


def test_a_bug_in_reading_reports_is_inconclusive():
    result = rankproof("report", "x.json", with_json=False, env=bug("report.reading:find_files", THE_COMMAND))
    assert result.status == 3 and "please report it" in result.stdout, result


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_exhausted_machine_is_not_called_our_bug(error):
    described = describe_internal_error(error)
    assert "bug" not in described.summary and type(error).__name__ in described.summary and not described.details
