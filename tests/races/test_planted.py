"""Faults of value, timing and history, planted beneath real MPICH, are caught, explained and replayed."""

import os
import subprocess
import sys

import pytest
from support.command import BIN, rankproof
from support.shim import plant

NARROW = ("--dtypes", "int32", "--reduce", "sum", "--sizes", "16,1KiB,128KiB", "--explain-time", 2)


def the_finding(fault, where, *flags):
    result = rankproof("sweep", "--backend", "mpi", "--ops", where["op"], *flags, env=plant(fault, **where))
    assert (result.status, len(result.findings)) == (1, 1), result
    return result.findings[0], result.stdout


@pytest.mark.parametrize(
    ("fault", "where", "dtype", "words"),
    [
        ("flag", {"op": "all_gather"}, "int32", "only values that were 0x80000000 changed: they became 0x00000000"),
        ("flag", {"op": "broadcast", "word": 2**32 - 1}, "uint8", "only values that were 0xFFFFFFFF changed"),
        ("flag", {"op": "all_reduce"}, "int32", "only values that were 0x80000000 changed"),
        ("flush", {"op": "all_to_all"}, "float32", "subnormals became zero"),
        ("flush", {"op": "send_recv"}, "int32", "values that read as float32 subnormals became zero"),
        ("quiet", {"op": "gather"}, "int32", "values that read as float32 NaNs had their quiet bit set"),
        ("nan-to-zero", {"op": "scatter"}, "float32", "NaNs became zero"),
    ],
)
@pytest.mark.slow_except("flag-where0", "flush-where3")
def test_a_fault_of_value_names_the_values(fault, where, dtype, words):
    finding, text = the_finding(fault, where, *NARROW, "--dtypes", dtype, "--pace", "steady")
    assert finding["kind"] == "value-changed" and words in finding["summary"], text
    assert "usual cause: " in text
    assert rankproof("replay", finding["replay"], env=plant(fault, **where)).status == 1


def test_a_floats_nan_may_change_its_payload():
    flags = (*NARROW, "--ops", "gather", "--dtypes", "float32", "--pace", "steady")
    assert rankproof("sweep", "--backend", "mpi", *flags, env=plant("quiet")).status == 0


def test_skipped_runs_of_zeros_are_unwritten():
    finding, text = the_finding("sparse", {"op": "all_gather"}, *NARROW, "--pace", "steady")
    assert finding["kind"] == "unwritten" and "runs of one value are skipped" in text, text


def test_a_burst_of_flipped_bits_is_measured():
    finding, text = the_finding("burst", {"op": "all_gather", "bits": 11}, *NARROW, "--profile", "quick")
    assert finding["kind"] == "bit-flip" and "11 flipped bits in a row" in finding["summary"], text


@pytest.mark.parametrize(
    ("where", "flags", "words"),
    [
        ({"in_burst": 1}, (), "shows only with --pace burst, where calls follow each other at once"),
        ({"after_bytes": 65536, "up_to": 2048}, (), "with --pace burst, among calls of all_gather of"),
        (
            {"after_op": "all_to_all", "up_to": 2048, "above": 512},
            ("--ops", "all_gather,all_to_all"),
            "with --pace burst, among calls of all_to_all of",
        ),
    ],
    ids=["back to back", "small after large", "after another op"],
)
@pytest.mark.slow_except("back to back")
def test_a_fault_of_history_says_which_calls_it_needs(where, flags, words):
    where = {"op": "all_gather", "rank": 1, **where}
    finding, text = the_finding("tail", where, *NARROW, *flags)
    assert (finding["kind"], finding["particulars"]["pace"]) == ("unwritten", "burst") and words in text, text
    assert rankproof("replay", finding["replay"], env=plant("tail", **where)).status == 1
    assert rankproof("replay", finding["replay"]).status == 0


@pytest.mark.slow
def test_a_wait_that_gives_up_on_a_late_rank_needs_the_skewed_pace():
    where = {"op": "all_gather", "rank": 0, "waited_ms": 19}
    finding, text = the_finding("tail", where, *NARROW, "--sizes", 256, "--explain-time", 15)
    assert "skewed" in finding["particulars"]["pace"] and "where a rank comes late" in text, text
    assert rankproof("replay", finding["replay"], env=plant("tail", **where)).status == 1


def test_pace_steady_leaves_the_bursts_out():
    flags = (*NARROW, "--ops", "all_gather", "--pace", "steady")
    result = rankproof("sweep", "--backend", "mpi", *flags, env=plant("tail", in_burst=1))
    assert (result.status, list(result.report["calls_by_pace"])) == (0, ["steady"]), result


FAULTS = {"a value": ("flag", {}), "a burst": ("tail", {"in_burst": 1})}


@pytest.mark.parametrize("name", FAULTS)
@pytest.mark.slow_except("a value")
def test_quick_and_preflight_have_a_sample_of_each(name):
    fault, where = FAULTS[name]
    the_finding(fault, {"op": "all_gather", **where}, "--profile", "quick", "--explain-time", 2)
    program = "from mpi4py import MPI; import rankproof; rankproof.preflight()"
    command = [BIN / "mpiexec.gforker", "-n", "2", sys.executable, "-c", program]
    env = os.environ | plant(fault, op="all_gather", **where)
    ran = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert "PreflightError" in ran.stderr and "all_gather" in ran.stderr, ran
