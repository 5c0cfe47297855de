"""Healthy libraries, with real processes, pass."""

import pytest
from support.command import rankproof

import rankproof as library
from rankproof.model.cases import OPS

BACKENDS = ["mpi", "gloo", "mlx-ring"]


def check_passes(result, least):
    assert result.status == 0, result
    report = result.report
    assert (report["schema"], report["verdict"], report["findings"], report["skipped"]) == (1, "pass", [], 0)
    assert report["counts"]["passed"] >= least
    assert result.stdout.splitlines()[-1].startswith("PASS: ")


@pytest.mark.parametrize("backend", BACKENDS)
def test_quick_passes_and_counts_what_the_library_lacks(backend):
    result = rankproof("sweep", "--backend", backend, "-n", 2, "--profile", "quick")
    check_passes(result, 400)
    ran = {cell["op"] for cell in result.report["grid"] if cell["passed"]}
    assert ran == ({"all_reduce", "all_gather", "send_recv"} if backend == "mlx-ring" else set(OPS))
    assert result.report["counts"]["unsupported"] > 0
    assert "note: unsupported: " in result.stdout


@pytest.mark.parametrize("backend", ["mpi", *(pytest.param(name, marks=pytest.mark.slow) for name in BACKENDS[1:])])
@pytest.mark.slow
def test_every_dtype_passes_on_three_ranks(backend):
    flags = ("--sizes", "0,1,1680", "--seed", 9, "--pace", "steady", "--repeat", 1)
    check_passes(rankproof("sweep", "--backend", backend, "-n", 3, *flags), 100)


def test_auto_says_what_it_chose_and_needs_no_path():
    result = rankproof("sweep", "--sizes", "64", "--dtypes", "int32", env={"PATH": "/usr/bin:/bin"})
    check_passes(result, 9)
    assert result.report["backend"] == "mpi"
    assert "with the mpi back end" in result.stderr


def test_one_rank_is_inconclusive():
    result = rankproof("sweep", "-n", 1)
    assert (result.status, result.report["verdict"]) == (3, "inconclusive")


def test_a_plan_that_the_library_wholly_lacks_is_inconclusive():
    result = rankproof("sweep", "--backend", "mpi", "--dtypes", "bfloat16", "--ops", "all_gather", "--sizes", "2,4")
    assert (result.status, result.report["counts"]) == (3, {"passed": 0, "failed": 0, "unsupported": 2})


def test_the_python_call_returns_the_report_as_objects(capfd):
    report = library.sweep(
        backend="mpi",
        ranks=2,
        ops=["all_reduce"],
        dtypes="int32",
        reduce="max",
        sizes=[4, "1KiB"],
        repeat=5,
        pace="steady",
    )
    assert (report.verdict, report.counts, report.calls) == ("pass", library.Counts(2, 0, 0), 10)
    assert report.bytes_checked == 2 * 5 * (4 + 1024)
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["quick", "standard"])
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("backend", BACKENDS)
def test_both_profiles_pass_at_two_to_four_ranks(backend, ranks, profile):
    check_passes(rankproof("sweep", "--backend", backend, "-n", ranks, "--profile", profile, timeout=1800), 400)


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_quick_passes_with_twenty_seeds(backend):
    for seed in range(1, 21):
        check_passes(rankproof("sweep", "--backend", backend, "--profile", "quick", "--seed", seed), 400)
