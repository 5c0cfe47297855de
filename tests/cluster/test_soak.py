import time

import pytest
from support.command import Running, rankproof
from support.launchers import QUIET_MPI, under
from support.shim import plant

SUMS = ("--ops", "all_reduce", "--dtypes", "int32,float32", "--reduce", "sum", "--sizes", "256,4KiB", "--repeat", 50)


def test_a_soak_on_3_mpi_ranks_finds_1_bad_call_in_1000_and_names_only_its_rank():
    fault = plant("bit", op="all_reduce", rank=1, every=1000)
    # The first case alone makes 1,000 calls, however slow the machine.
    soak = ("--repeat", 1000, "--duration", "2s", "--explain-time", 10)
    result = rankproof("sweep", "--backend", "mpi", "-n", 3, *SUMS, *soak, env=QUIET_MPI | fault)
    (finding,) = result.findings
    assert (result.status, finding["kind"], finding["ranks"]) == (1, "bit-flip", [1]), result
    # A busy machine may leave too few calls to decide, but never names another.
    assert finding["blame"]["ranks"] == [1] or "only rank 1 saw it" in result.stdout, result


def test_a_clean_soak_states_its_bound_and_times_every_link():
    result = rankproof("sweep", *SUMS, "--duration", "1s", **under("gforker", 3))
    report = result.report
    assert result.status == 0 and report["seconds"] >= 1, result
    planned = rankproof("sweep", "--backend", "mpi", "-n", 3, *SUMS, "--dry-run").report["plan"]
    assert report["counts"]["passed"] + report["skipped"] == sum(row["cases"] for row in planned)
    assert f"rarer than 1 in {report['calls'] // 3:,} calls" in result.stdout
    assert len(report["links"]) == 6
    assert all(link["bytes_per_second"] > 0 and not link["wrong_calls"] for link in report["links"])


def test_wrong_bytes_in_the_survey_of_the_links_fail_a_soak():
    fault = plant("bit", op="receive", rank=1)
    result = rankproof("sweep", "--backend", "mpi", *SUMS, "--duration", "0.2s", env=QUIET_MPI | fault)
    assert (result.status, result.findings[0]["op"]) == (1, "broadcast"), result


def test_the_verdict_survives_a_fault_in_every_collective_on_every_dtype():
    flags = ("--sizes", "64,4KiB", "--dtypes", "uint8,int32", "--explain-time", 2)
    result = rankproof("sweep", *flags, **under("gforker", 3, env=plant("garbage")))
    assert (result.status, result.report["counts"]["passed"], result.report["only_rank"]) == (1, 0, None), result


@pytest.mark.slow
def test_memory_stays_flat_in_a_soak():
    running = Running("sweep", "--backend", "mpi", *SUMS, "--duration", "50s", env=QUIET_MPI)
    totals = []
    for _ in range(16):
        time.sleep(3)
        totals.append(sum(process.memory_info().rss for process in running.processes()))
    assert running.wait().report["verdict"] == "pass"
    assert max(totals[len(totals) // 2 :]) < 1.15 * max(totals[: len(totals) // 2])
