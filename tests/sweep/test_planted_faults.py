"""Faults planted beneath real MPICH are caught by the ordinary cases, explained, shrunk and replayed."""

import time

import pytest
from support.command import Running, rankproof
from support.shim import plant

from rankproof.backends.mpi.shared_memory import mapped_segments

SMALL = ["--profile", "quick", "--max-size", "64KiB"]
STEADY = ("--pace", "steady")


def sweep(fault, where, *flags, ranks=3):
    ops = ["--ops", where["op"]] if "op" in where else []
    return rankproof("sweep", "--backend", "mpi", "-n", ranks, *ops, *flags, env=plant(fault, **where))


def the_finding(result):
    assert result.status == 1, result
    assert result.report["verdict"] == "fail"
    assert len(result.findings) == 1, result
    assert result.report["counts"]["failed"] == result.findings[0]["cases"]
    return result.findings[0]


@pytest.mark.parametrize(
    ("fault", "where", "kind", "ranks", "particulars"),
    [
        ("shift", {"op": "reduce_scatter"}, "misplaced", [0, 1, 2], {}),
        ("frames", {"op": "all_gather", "rank": 2}, "misplaced", [2], {}),
        ("sent-shift", {"op": "all_reduce", "rank": 1}, "misplaced", [0, 1, 2], {"share_of": [1]}),
        ("tail", {"op": "scatter", "rank": 1}, "unwritten", [1], {"smallest_failing_bytes": 4}),
        (
            "zero",
            {"op": "broadcast", "above": 4096, "up_to": 16384},
            "zeroed",
            [0, 1, 2],
            {"largest_failing_bytes": 16384},
        ),
        ("stale", {"op": "all_reduce"}, "stale", [0, 1, 2], {"calls_ago": 1}),
        ("drop", {"op": "all_reduce", "rank": 2}, "miscounted", [0, 1, 2], {"weights": [1, 1, 0]}),
        ("twice", {"op": "reduce", "rank": 1}, "miscounted", [0, 1, 2], {"weights": [1, 2, 1]}),
        ("wrong-op", {"op": "all_reduce"}, "wrong-op", [0, 1, 2], {"actual_op": "max"}),
        ("bit", {"op": "all_to_all", "rank": 0, "unless_multiple": 2}, "bit-flip", [0], {"bit": 0, "remainders": [1]}),
        ("mantissa", {"op": "all_reduce", "bits": 13}, "precision", [0, 1, 2], {"bits": 11, "stage": "the result"}),
        ("input", {"op": "send_recv", "rank": 1}, "input-changed", [1], {}),
        ("overrun", {"op": "gather", "rank": 0, "bytes": 1}, "overrun", [0], {"buffer": "output"}),
        ("garbage", {"op": "all_gather", "bytes": 64}, "unexplained", [0, 1, 2], {}),
        ("error", {"op": "all_gather", "above": 1000}, "error", [0, 1, 2], {"smallest_failing_bytes": 1004}),
    ],
)
@pytest.mark.parametrize("pace", [STEADY, pytest.param((), marks=pytest.mark.slow)], ids=["steady", "every pace"])
@pytest.mark.slow_except("steady-shift", "steady-tail", "steady-twice", "steady-bit", "steady-mantissa")
def test_each_fault_is_one_finding_of_its_own_kind(fault, where, kind, ranks, particulars, pace):
    finding = the_finding(sweep(fault, where, *SMALL, "--dtypes", "int32,float32", "--reduce", "sum,max", *pace))
    assert (finding["kind"], finding["op"], finding["ranks"]) == (kind, where["op"], ranks)
    assert particulars.items() <= finding["particulars"].items()


def test_a_fault_just_past_a_switch_is_shrunk_to_it_and_replayed():
    where = {"op": "all_to_all", "rank": 1, "above": 32768}
    result = sweep("tail", where, *SMALL, "--dtypes", "int32", *STEADY)
    finding = the_finding(result)
    assert (finding["dtype"], finding["count"], finding["ranges"]) == ("int32", 8193, [[24578, 24579]])
    assert finding["examples"][0]["actual"] == str(0xA5A5A5A5 - 2**32)
    assert "right up to 32768 bytes, wrong from 32772: a change of algorithm lies there" in result.stdout
    again = rankproof("replay", finding["replay"], env=plant("tail", **where))
    assert (the_finding(again)["kind"], again.report["ranks"]) == ("unwritten", 3)
    assert rankproof("replay", finding["replay"]).status == 0


@pytest.mark.slow
def test_one_fault_beneath_every_op_and_dtype_is_one_finding():
    finding = the_finding(
        sweep("bit", {"rank": 1}, "--profile", "quick", "--max-size", "1KiB", "--explain-time", 5, ranks=2)
    )
    assert (finding["kind"], finding["ranks"], len(finding["ops"])) == ("bit-flip", [1], 9)
    assert finding["cases"] > 500


def test_a_rare_fault_is_given_its_rate_and_its_token_makes_enough_calls():
    where = {"op": "all_reduce", "rank": 1, "every": 300, "bit": 9}
    flags = ["--sizes", "256", "--dtypes", "int32", "--reduce", "sum", "--repeat", 400, *STEADY]
    result = sweep("bit", where, *flags, ranks=2)
    finding = the_finding(result)
    assert 200 <= finding["particulars"]["calls"] / finding["particulars"]["wrong_calls"] <= 400
    assert "intermittent" in result.stdout
    assert rankproof("replay", finding["replay"], env=plant("bit", **where)).status == 1


def test_a_lost_message_is_a_hang_that_names_its_case():
    where = {"op": "all_gather", "rank": 1, "above": 4096}
    finding = the_finding(sweep("hang", where, *SMALL, "--dtypes", "int32", "--timeout", 2, ranks=2))
    assert (finding["kind"], finding["op"], finding["dtype"], finding["count"]) == ("hang", "all_gather", "int32", 1025)
    again = rankproof("replay", finding["replay"], "--timeout", 2, env=plant("hang", **where))
    assert the_finding(again)["kind"] == "hang"


def test_a_job_that_is_cut_short_holds_no_name_in_shared_memory():
    running = Running("sweep", "--backend", "mpi", "--timeout", 3, env=plant("hang", rank=1))
    names = set()
    while running.process.poll() is None:
        names.update(*(mapped_segments(process.pid) for process in running.processes()))
        time.sleep(0.02)
    assert the_finding(running.wait())["kind"] == "hang"
    assert not any(name.exists() for name in names)
